"""A node's RDMA ports, and what a process needs in order to use them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import resource
from dataclasses import dataclass
from pathlib import Path

_CAP_IPC_LOCK = 14
_VERBS = "libibverbs.so.1"


@dataclass(frozen=True)
class Rdma:
    # Those that are up, each with its link layer: InfiniBand, Ethernet, or Unknown as for EFA.
    ports: dict[str, str]
    may_open: bool  # a container sees its host's ports even if it was given none of the devices
    has_verbs: bool


def find_rdma(library_path: str = "", root: Path = Path("/")) -> Rdma:
    """`library_path` is the LD_LIBRARY_PATH of the processes that would use it."""
    ports = {}
    for port in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        with contextlib.suppress(OSError):
            if (port / "state").read_text().split() == ["4:", "ACTIVE"]:
                ports[f"{port.parents[1].name}:{port.name}"] = (
                    (port / "link_layer").read_text().strip()
                )
    may_open = any(map(_opens, root.glob("dev/infiniband/uverbs*")))
    return Rdma(ports, may_open, bool(ports) and _has_verbs(library_path))


def _opens(device: Path) -> bool:
    """Try it, as a control group may forbid what the file's mode allows."""
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError:
        return False
    return True


def _has_verbs(library_path: str) -> bool:
    if any(os.path.exists(f"{folder}/{_VERBS}") for folder in library_path.split(":")):
        return True
    try:
        ctypes.CDLL(_VERBS)
    except OSError:
        return False
    return True


def raise_memlock() -> None:
    """Lift the soft limit on locked memory to the hard one, for this process and its children.

    Slurm hands the login host's soft limit to a job, and RDMA counts its buffers against that.
    """
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def lockable_bytes(process: Path = Path("/proc/self")) -> int | None:
    """How much memory a process may lock after `raise_memlock`, or None for any amount."""
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    with contextlib.suppress(OSError):
        found = re.search(r"CapEff:\s*(\w+)", (process / "status").read_text(errors="replace"))
        # The root of a user namespace, as under enroot, has the capability and gains nothing by it.
        on_host = (process / "uid_map").read_text().split() == ["0", "0", "4294967295"]
        if found and int(found[1], 16) >> _CAP_IPC_LOCK & 1 and on_host:
            return None
    return None if hard == resource.RLIM_INFINITY else hard
