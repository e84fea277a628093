# DLIO reading a staged dataset under mpirun. The nodes need dlio-benchmark, from
# its repository: the package of 2.0.0 works only if all hosts have the same number of ranks.
# First make the data, with the same workload settings:
#   dlio_benchmark ++workload.workflow.generate_data=True ++workload.workflow.train=False \
#     ++workload.dataset.data_folder=examples/dlio/runs/data ++workload.dataset.format=npz \
#     ++workload.dataset.num_files_train=216 ++workload.dataset.num_files_eval=0 \
#     ++workload.dataset.num_subfolders_train=0 ++workload.dataset.num_subfolders_eval=0
name: dlio
cluster:
  nodes: a:5,b:4
datasets:
  data:
    source: runs/data
train:
  launcher: mpi
  device: cpu
  command:
    - dlio_benchmark
    - ++workload.workflow.generate_data=False
    - ++workload.workflow.evaluation=False
    - ++workload.dataset.data_folder={data}
    - ++workload.dataset.format=npz
    - ++workload.dataset.num_files_train=216  # whole batches of 4 for every rank
    - ++workload.dataset.num_files_eval=0
    - ++workload.dataset.num_subfolders_train=0
    - ++workload.dataset.num_subfolders_eval=0
    - ++workload.train.epochs=2
    - ++workload.train.computation_time=0.05
    - ++workload.output.folder={checkpoints}/results
output: runs/dlio
