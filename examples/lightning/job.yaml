# Lightning on two nodes, with its logs and checkpoints in one folder. Needs lightning.
name: lightning
cluster:
  nodes: a:1,b:1
train:
  code: .
  command: [python, train.py, --root-dir, "{checkpoints}", [--ckpt-path, "{resume}"],
            --num-nodes, "{cluster.nodes}", --devices, "{node.ranks}"]
  checkpoint_pattern: lightning_logs/*/checkpoints/*.ckpt
  device: cpu
  restarts: 2
output: runs/lightning
