# A tiny language model on Parquet shards that do not fit in the nodes' caches.
# First write the shards: python examples/language-model/prepare.py
name: language-model
cluster:
  nodes: a:2,b:1
  cache_limit: 1MB      # for the sake of the example; the shards take about 4 MB
datasets:
  text:
    source: runs/corpus
    placement: stream
train:
  code: .
  command: [python, train.py, --save-to, "{checkpoints}", [--resume, "{resume}"]]
  device: cpu
  keep_checkpoints: 1
output: runs/language-model
