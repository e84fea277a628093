# DeepSpeed on two nodes. The script finds its own checkpoint in the folder. Needs deepspeed.
name: deepspeed
cluster:
  nodes: a:1,b:1
train:
  code: .
  command: [python, train.py, --save-dir, "{checkpoints}"]
  env: {DS_ACCELERATOR: cpu}
  device: cpu
  restarts: 2
output: runs/deepspeed
