# A cluster file: name it in a job with `cluster: path/to/ssh.yaml`.
kind: ssh
nodes: gpu01:5,gpu02:4
scratch: /mnt/nvme
python: ~/venvs/torch/bin/python
