"""What nodes find when they check themselves, at the start of a run or for `nodestage doctor`."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    """The outcome of one check, which `check` names."""

    check: str
    ok: bool
    detail: str
    may_pass: bool = False  # it failed for a reason that may not last


@dataclass(frozen=True)
class AllReduceFigures:
    """What rank 0 measured in `doctor`'s all-reduce."""

    backend: str
    bytes: int  # 0 over plain sockets, which send a single number
    seconds: float


@dataclass(frozen=True)
class ScratchDisk:
    scratch: str
    mount: str
    filesystem: str
    device: str
    backing: list[str]
    nvme: bool
    free_bytes: int
    total_bytes: int
    free_inodes: int | None
    per_job: bool  # the scheduler made it for this one allocation


@dataclass(frozen=True)
class NodeProbe(ScratchDisk):
    """A node's scratch disk, CPUs and GPUs, with the checks that open a run."""

    cpus: int
    gpus: int
    python: str
    checks: list[Check] = field(default_factory=list)
    undelivered: bool | None = None  # an earlier attempt may have left checkpoints here
