"""The limits that a container or a scheduler has put on this process."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path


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


def memory_bytes() -> int:
    """The machine's memory, or the container's limit. It bounds the page cache."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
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
