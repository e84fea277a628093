"""The probe step: is this node fit for the job?"""

from __future__ import annotations

import dataclasses
import importlib.util
import math
import os
import platform
import sys
from pathlib import Path

from nodestage import wire
from nodestage.errors import NodestageError
from nodestage.gpus import visible_gpus
from nodestage.node.disks import check_disk, find_disk

_TRAINER_NEEDS = {"torch": "torch", "torchvision": "torchvision", "nvidia.dali": "DALI"}


def probe(job: wire.Job, node: wire.Node) -> wire.Json:
    """Report the node's disk, CPUs and GPUs, or refuse it. Writes nothing."""
    path = Path(node.scratch).resolve()
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    disk = find_disk(nearest, Path("/proc/self/mountinfo").read_text(errors="surrogateescape"))
    check_disk(node.scratch, disk, job.allow_filesystems, job.require_nvme)
    if not nearest.is_dir() or (nearest != path and not job.create_scratch):
        raise NodestageError(
            f"scratch {node.scratch} is not a folder. Mount the disk there, "
            "or correct `cluster.scratch`."
        )
    gpus = _check_training(job.training, node) if job.training else 0
    usage = os.statvfs(nearest)
    return {
        "scratch": node.scratch,
        **dataclasses.asdict(disk),
        "free_bytes": usage.f_bavail * usage.f_frsize,
        "total_bytes": usage.f_blocks * usage.f_frsize,
        "free_inodes": usage.f_favail if usage.f_files else None,
        "cpus": usable_cpus(),
        "gpus": gpus,
        "python": platform.python_version(),
    }


def _check_training(training: wire.Training, node: wire.Node) -> int:
    missing = [name for module, name in _TRAINER_NEEDS.items() if not _importable(module)]
    if training.recipe is not None and missing:
        raise NodestageError(
            f"the built-in trainer needs {', '.join(missing)}, which {sys.executable} lacks. "
            "Install nodestage's `trainer` extra (pip install '.[trainer]' in its checkout), "
            "or point `cluster.python` at a Python that has them."
        )
    if training.device != "cuda":
        return 0
    gpus = visible_gpus()
    if gpus < node.ranks:
        raise NodestageError(
            f"its {node.ranks} rank(s) need one GPU each, and {gpus} are visible "
            f"(CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', 'unset')}). "
            "Check the driver, lower the ranks in `cluster.nodes`, or set `train.device: cpu`."
        )
    return gpus


def _importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def usable_cpus() -> int:
    """The CPUs that this process may use, after affinity and any container quota."""
    cpus = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(cpus, math.ceil(quota / period))
    return cpus
