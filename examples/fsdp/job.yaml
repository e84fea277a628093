# FSDP2 on two nodes, each of which saves its own shard. Needs only torch.
name: fsdp
cluster:
  nodes: a:1,b:1
train:
  code: .
  # Without --async-save, training waits for each save.
  command: [python, train.py, --save-dir, "{checkpoints}", [--resume, "{resume}"], --async-save]
  device: cpu
  restarts: 2
  keep_checkpoints: 2
output: runs/fsdp
