# A Horovod script under mpirun, on uneven nodes. The nodes need Horovod, torch and Pillow.
# Add `--set cluster=path/to/cluster.yaml` to run it anywhere else.
name: horovod
cluster:
  nodes: a:2,b:1
datasets:
  images:
    source: ../../src/nodestage/demo/fashion-mnist-sample.tar.xz
train:
  code: .
  launcher: mpi
  command: [python, train.py, --data, "{images}/train", --save-to, "{checkpoints}", --resume, "{resume}"]
  device: cpu
  keep_checkpoints: 1
output: runs/horovod
