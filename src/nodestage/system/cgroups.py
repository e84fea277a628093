"""The limits that a container or a scheduler has put on this process."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path


def own_folders(controller: str, root: Path = Path("/")) -> list[Path]:
    """List this process's control groups and all above them, in both versions of cgroups.

    A limit may be on any of them: Slurm puts a job's some levels above its tasks.
    """
    mount = root / "sys/fs/cgroup"
    folders = [mount, mount / controller]  # as a container sees its own
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                top = mount / controller if controllers else mount
                folders += [top / each for each in (own, *own.parents)]
    return list(dict.fromkeys(folders))


def cpu_quota(root: Path = Path("/")) -> float:
    """How many CPUs' worth of time this process may use. It is infinite if there is no quota."""
    quotas = [math.inf]
    for folder in own_folders("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def usable_cpus() -> int:
    """The CPUs that this process may use, after affinity and any quota."""
    return math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota()))


def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the container's or the job's limit. It bounds the page cache."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in own_folders("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def oom_kills() -> int:
    """How many processes of this control group the kernel has killed for lack of memory."""
    files = ["memory.events", "memory/memory.oom_control"]  # as a container sees its own
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.oom_control" if controllers else "memory.events"
                files.insert(0, f"{controllers}{path}/{name}".lstrip("/"))
    for file in files:
        with contextlib.suppress(OSError):
            if found := re.search(r"oom_kill (\d+)", Path("/sys/fs/cgroup", file).read_text()):
                return int(found[1])
    return 0
