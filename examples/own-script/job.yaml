# A plain PyTorch DDP script in the trainer's place, on the demo's images.
name: own-script
cluster:
  nodes: a:1,b:1
datasets:
  images:
    source: ../../src/nodestage/demo/fashion-mnist-sample.tar.xz
train:
  code: .
  command: [python, train.py, --data, "{images}/train", --save-to, "{checkpoints}", --resume, "{resume}"]
  device: cpu
  keep_checkpoints: 1
output: runs/own-script
