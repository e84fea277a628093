# The same script on nodes with different numbers of ranks.
name: lightning-uneven
cluster:
  nodes: a:2,b:1
train:
  code: .
  command: [sh, as-own-node.sh, python, train.py, --root-dir, "{checkpoints}",
            [--ckpt-path, "{resume}"], --num-nodes, "{cluster.ranks}", --devices, 1]
  checkpoint_pattern: lightning_logs/*/checkpoints/*.ckpt
  device: cpu
output: runs/uneven
