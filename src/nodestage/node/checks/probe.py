"""The probe step, which checks that a node is fit for the job."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import shutil
import sys
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.node.checks.gpu_checks import check_gpus
from nodestage.node.context import Context
from nodestage.protocol.checks import NodeProbe, ScratchDisk
from nodestage.protocol.job import Node, ResolvedJob, Training
from nodestage.system.cgroups import usable_cpus
from nodestage.system.disks import check_disk, disk_of
from nodestage.system.parallel import answer_of
from nodestage.system.processes import search_path


def probe(context: Context) -> NodeProbe:
    """Describe the node's disk, CPUs and GPUs, or refuse it. Writes nothing."""
    job = context.job
    disk = probe_disk(job, context.node)
    gpus = 0
    if job.training:
        check_programs(job.training)
        gpus = len(check_gpus(context).gpus) if job.training.device == "cuda" else 0
    return NodeProbe(**vars(disk), cpus=usable_cpus(), gpus=gpus, python=platform.python_version())


def probe_disk(job: ResolvedJob, node: Node) -> ScratchDisk:
    return answer_of(f"scratch {node.scratch}", job.timing.call_s, lambda: _look_at_disk(job, node))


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


def _importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False
