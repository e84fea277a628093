cluster:
  nodes: a:1
  gpus: false
  scratch: scratch
  allow_filesystems: any
datasets:
  folder: {source: /tmp/nodestage-sample/source, immutable: true}
  archive: {source: /tmp/nodestage-sample/source.tar, immutable: true}
train:
  code: code
  command: [python, run.py]
output: output
