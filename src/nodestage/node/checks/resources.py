"""Whether a node's CPUs and its scratch are what the job expects. It does no IO."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from nodestage.protocol.checks import Check, ScratchDisk
from nodestage.system.disks import is_allowed
from nodestage.system.units import format_size

_LEAST_CPUS_FOR_A_GPU = 2


@dataclass(frozen=True)
class CpuFacts:
    bound_to: int
    quota: float = math.inf
    asked_per_rank: int | None = None
    granted: int | None = None  # what the scheduler says that the node has given


def judge_cpus(cpus: CpuFacts, ranks: int, on_gpus: bool) -> Check:
    usable = math.ceil(min(cpus.bound_to, cpus.quota))
    found = f"{usable} CPU(s) for {ranks} rank(s)"
    asked = (cpus.asked_per_rank or 0) * ranks
    # Binding to one thread of each core halves what Slurm counts, and costs little.
    if usable < asked or 2 * usable < (cpus.granted or 0):
        promised = f"asked for {asked}" if usable < asked else f"was granted {cpus.granted}"
        if cpus.quota < cpus.bound_to:
            remedy = "A CPU quota holds it back: check the container's or the user's limit."
        else:
            remedy = (
                "It is bound to fewer: look for --cpu-bind, --hint, SLURM_CPU_BIND or taskset in "
                "the job's settings and your profile."
            )
        return Check.caution("cpus", f"only {found}, though the job {promised}. {remedy}")
    if usable < ranks * (_LEAST_CPUS_FOR_A_GPU if on_gpus else 1):
        effect = "the GPUs may wait for their data" if on_gpus else "the ranks must take turns"
        return Check.caution(
            "cpus",
            f"only {found}, so {effect}. On Slurm or Kubernetes, ask for more with "
            "`cluster.cpus_per_rank`; elsewhere, use fewer ranks.",
        )
    return Check("cpus", True, found)


def scratch_in_memory(disk: ScratchDisk, allowed: list[str], memory_bytes: int) -> Check | None:
    """Return a warning if scratch is memory, unless the job allows its file system."""
    on_ram_disk = any(re.fullmatch(r"z?ram\d+", each) for each in disk.backing)
    in_memory = disk.filesystem in ("tmpfs", "ramfs") or on_ram_disk
    if not in_memory or is_allowed(disk.filesystem, allowed):
        return None
    return Check.caution(
        "scratch",
        f"scratch {disk.scratch} is in memory ({disk.device if on_ram_disk else disk.filesystem}). "
        f"Datasets and checkpoints there take from the {format_size(memory_bytes)} that the ranks "
        "have, which may get them killed. Point `cluster.scratch` at a disk, or accept this with "
        f"`cluster.allow_filesystems: [{disk.filesystem}]`.",
    )
