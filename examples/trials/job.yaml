# One trial of a search. Each learning rate has an output of its own.
name: line
datasets:
  points: points.csv
train:
  code: .
  params: {lr: 0.01}
  command: [python, fit.py, "{points}/points.csv", "{checkpoints}", "{params.lr}"]
output: runs/lr-{params.lr}
