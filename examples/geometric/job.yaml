# A PyTorch Geometric script on a staged graph. The nodes need torch_geometric.
# First: python examples/geometric/prepare.py examples/geometric/runs/graph
name: geometric
cluster:
  nodes: a:2,b:1
datasets:
  graph:
    source: runs/graph
train:
  code: .
  code_exclude: [runs]
  command: [python, train.py, --graph, "{graph}", --save-to, "{checkpoints}"]
  device: cpu
output: runs/geometric
