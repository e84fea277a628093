"""`nodestage init`: a commented job file to start from."""

from __future__ import annotations

import shlex
from argparse import Namespace
from pathlib import Path

from nodestage.cli.text import Outcome
from nodestage.errors import JobError, explain

_CLUSTERS = {
    "local": """\
  nodes: 1                        # this machine, with one rank for each GPU
  # scratch: /mnt/nvme            # the fast disk; default /var/tmp/nodestage-UID
""",
    "ssh": """\
  nodes: gpu01:4,gpu02:4          # EDIT: host:GPUs; `ssh HOST true` must need no password
  scratch: /mnt/nvme              # EDIT: each node's own disk
  # python: ~/venv/bin/python     # one with torch, torchvision and DALI; default python3
  # ssh_options: -J bastion
""",
    "slurm": """\
  nodes: 2                        # EDIT: a count, or name:GPUs such as gpu01:4,gpu02:3
  ranks_per_node: 4               # one GPU each
  cpus_per_rank: 8
  time: "4:00:00"                 # a longer job saves, and goes on in a new allocation
  scratch: /local                 # EDIT: each node's own disk
  # partition: gpu
  # account: my-project
  # upkeep: {gpus: 1}             # for `stage` and `sweep`, where every job must have a GPU
  # login: login.example.org      # submit through ssh; default: from this machine
  # setup: [module load python, source ~/venv/bin/activate]
""",
    "kubernetes": """\
  nodes: 2                        # EDIT: a count, or name:GPUs such as node1:4,node2:3
  ranks_per_node: 4               # one GPU each
  cpus_per_rank: 8
  memory_per_rank: 32GiB
  image: nvcr.io/nvidia/pytorch:25.06-py3     # any with torch, torchvision and DALI
  # namespace: training           # default: the kubeconfig's
  # claim_class: nodestage-local  # disks that keep the cache; `nodestage volumes` makes them
  # admission: kueue              # start all pods together, with `queue`
""",
}
KINDS = tuple(_CLUSTERS)

_JOB = """\
# Change the lines marked EDIT, then `nodestage doctor FILE` and `nodestage run FILE`.
# For completion in an editor, run `nodestage schema > job.schema.json` and make this line 1:
#   "# yaml-language-server: $schema=job.schema.json"

cluster:
  kind: {kind}
{cluster}\
  # cache_limit: 500GiB           # the most that cached datasets may take on a node

datasets:
  images:
    source: {source:21} # EDIT: a folder, file or archive; a path or a URL
    # storage_options:
    #   key: ${{S3_KEY}}            # a variable, or ${{prefect.blocks.secret.NAME}}
    # placement: partition        # a share on each node, in place of a whole copy
    # placement: stream           # or train while the data arrives; it need not fit

train:
  model: resnet50                 # a torchvision name, timm:NAME or module:factory
  image_size: 224
  epochs: 30
  batch_size: 256                 # over all ranks
  restarts: 1                     # after a failure, from the newest checkpoint
  # To run your own script, put these in place of the first four:
  # code: .
  # command: [python, train.py, --data, "{{images}}", --save-to, "{{checkpoints}}"]

output: {output:25} # EDIT: checkpoints, logs and the report; it names the job
"""


def starter_job(kind: str) -> str:
    place = "" if kind == "local" else "s3://bucket/"
    paths = {"source": f"{place}data.tar", "output": f"{place}runs/first"}
    return _JOB.format(kind=kind, cluster=_CLUSTERS[kind], **paths)


def init(args: Namespace) -> Outcome:
    path = Path(args.job)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(starter_job(args.kind))
    except FileExistsError as error:
        raise JobError(f"{error.filename} exists, and is left as it is. Name another.") from None
    except OSError as error:
        raise explain(error, f"Cannot write {path}") from error
    check = shlex.join(["nodestage", "doctor", args.job])
    message = f"Wrote {path}. Change the lines marked EDIT, then check it with `{check}`."
    return {"status": "completed", "job": str(path.absolute())}, message
