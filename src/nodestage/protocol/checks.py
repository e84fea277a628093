"""What nodes find when they check themselves, at the start of a run or for `nodestage doctor`."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    check: str
    ok: bool
    detail: str
    may_pass: bool = False  # it failed for a reason that may not last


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
    cpus: int
    gpus: int
    python: str
    checks: list[Check] = field(default_factory=list)
    undelivered: bool | None = None  # an earlier attempt may have left checkpoints here
