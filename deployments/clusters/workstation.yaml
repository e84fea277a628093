# A cluster file: name it in a job with `cluster: path/to/workstation.yaml`.
kind: local
nodes: 1                # one rank per GPU
scratch: /mnt/nvme
require_nvme: true
cache_limit: 500GiB
