# A cluster file: name it in a job with `cluster: path/to/kubernetes.yaml`.
kind: kubernetes
namespace: training
image: nvcr.io/nvidia/pytorch:25.06-py3
nodes: node1:2,node2:1,node3:1
claim_class: nodestage-local    # as `nodestage volumes` makes them
cpus_per_rank: 8
memory_per_rank: 32GiB
