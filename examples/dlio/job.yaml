# DLIO reading a staged dataset under mpirun. The nodes need dlio-benchmark.
# First make the data, with the same workload settings:
#   dlio_benchmark ++workload.workflow.generate_data=True ++workload.workflow.train=False \
#     ++workload.dataset.data_folder=examples/dlio/runs/data ++workload.dataset.format=npz \
#     ++workload.dataset.num_files_train=72 ++workload.dataset.num_files_eval=0 \
#     ++workload.dataset.num_subfolders_train=0 ++workload.dataset.num_subfolders_eval=0
name: dlio
cluster:
  nodes: a:2,b:2        # DLIO 2.0.0 hangs unless all hosts have the same number of ranks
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
    - ++workload.dataset.num_files_train=72
    - ++workload.dataset.num_files_eval=0
    - ++workload.dataset.num_subfolders_train=0
    - ++workload.dataset.num_subfolders_eval=0
    - ++workload.train.epochs=2
    - ++workload.train.computation_time=0.05
    - ++workload.output.folder={checkpoints}/results
output: runs/dlio
