# Accelerate on two nodes. The script finds its own checkpoint in the folder. Needs accelerate.
name: accelerate
cluster:
  nodes: a:1,b:1
train:
  code: .
  command: [python, train.py, --project-dir, "{checkpoints}", --cpu]
  checkpoint_pattern: checkpoints/checkpoint_*
  device: cpu
  restarts: 2
output: runs/accelerate
