"""The probe step, which checks that a node is fit for the job."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.checks import NodeProbe, ScratchDisk
from nodestage.protocol.job import Node, ResolvedJob, Training
from nodestage.protocol.mailbox import HOST_GPUS_FILE
from nodestage.protocol.timing import Timing
from nodestage.system.cgroups import usable_cpus
from nodestage.system.disks import check_disk, disk_of
from nodestage.system.gpus import visible_gpus
from nodestage.system.parallel import within
from nodestage.system.processes import search_path

T = TypeVar("T")


def probe(job: ResolvedJob, node: Node, mailbox: Path) -> NodeProbe:
    """Describe the node's disk, CPUs and GPUs, or refuse it. Writes nothing."""
    disk = probe_disk(job, node)
    gpus = 0
    if job.training:
        check_programs(job.training)
        gpus = check_gpus(node, mailbox, job.timing) if job.training.device == "cuda" else 0
    return NodeProbe(**vars(disk), cpus=usable_cpus(), gpus=gpus, python=platform.python_version())


def _answer_of(what: str, limit_s: float, ask: Callable[[], T]) -> T:
    """Call `ask` under a time limit. A time-out is final: a retry would hang another thread."""
    try:
        return within(limit_s, ask, what)
    except TransientError:
        raise NodestageError(
            f"{what} has not answered for {limit_s:.0f} s. Have the node repaired, or use another."
        ) from None


def probe_disk(job: ResolvedJob, node: Node) -> ScratchDisk:
    return _answer_of(
        f"scratch {node.scratch}", job.timing.call_s, lambda: _look_at_disk(job, node)
    )


def _look_at_disk(job: ResolvedJob, node: Node) -> ScratchDisk:
    path = Path(node.scratch).resolve()
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    disk = disk_of(nearest)
    check_disk(node.scratch, disk, job.allow_filesystems, job.require_nvme)
    # An unmounted disk leaves its mount point missing or on the root file system.
    disk_is_there = disk.mount != "/" and disk.filesystem != "tmpfs"
    may_create = job.create_scratch or disk_is_there or bool(nearest.stat().st_mode & 0o1000)
    if not nearest.is_dir() or (nearest != path and not may_create):
        raise NodestageError(
            f"scratch {node.scratch} is not a folder. Mount the disk there, "
            "or correct `cluster.scratch`."
        )
    usage = os.statvfs(nearest)
    return ScratchDisk(
        scratch=node.scratch,
        mount=disk.mount,
        filesystem=disk.filesystem,
        device=disk.device,
        backing=disk.backing,
        nvme=disk.nvme,
        free_bytes=usage.f_bavail * usage.f_frsize,
        total_bytes=usage.f_blocks * usage.f_frsize,
        free_inodes=usage.f_favail if usage.f_files else None,
        per_job=_is_per_job(f"{path}/{disk.root}"),
    )


def _is_per_job(path: str) -> bool:
    """Whether the scheduler made this folder for one allocation.

    Sites put the job's id in the name of such a folder, which they may mount over /tmp.
    """
    job_id = os.environ.get("SLURM_JOB_ID", "")
    return bool(job_id) and job_id in re.split(r"[/._-]", path)


def check_programs(training: Training) -> None:
    """Raise if a package or a program that the ranks need is missing."""
    if (needs := training.program.requirements) and not training.requirements:
        missing = [name for module, name in needs.modules.items() if not _importable(module)]
        if missing:
            raise NodestageError(
                f"{needs.needed_by} needs {', '.join(missing)}, which {sys.executable} lacks. "
                f"{needs.remedy}"
            )
    if training.launcher == "mpi" and not shutil.which("mpirun", path=search_path()):
        raise NodestageError(
            "`launcher: mpi` needs mpirun, which is not on this node's PATH. "
            "Load it in `cluster.setup`, or use an image that has it."
        )


def check_gpus(node: Node, mailbox: Path, timing: Timing) -> int:
    """Return the number of visible GPUs. Raises if the node's ranks need more."""
    gpus = _answer_of("the GPU driver", timing.gpu_driver_s, visible_gpus)
    listing = mailbox / HOST_GPUS_FILE
    outside = len(re.findall(r"(?m)^GPU \d", listing.read_text())) if listing.exists() else 0
    if outside and not gpus:
        raise NodestageError(
            f"{outside} GPU(s) are visible outside the container, and none in it. Check that "
            "Apptainer's --nv finds the driver's libraries, that a pyxis image sets "
            "NVIDIA_VISIBLE_DEVICES, and that the image does not empty CUDA_VISIBLE_DEVICES."
        )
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
