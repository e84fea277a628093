# A cluster file: name it in a job with `cluster: path/to/slurm.yaml`.
kind: slurm
nodes: 4
ranks_per_node: 4
partition: gpu
time: 4:00:00                   # a longer job goes on in a new allocation
cpus_per_rank: 8
scratch: /local
setup:
  - module load python
  - source ~/venvs/torch/bin/activate
