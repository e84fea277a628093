"""What nodes find when they check themselves, at the start of a run or for `nodestage doctor`."""

from __future__ import annotations

from dataclasses import dataclass, field

_MOST_NAMED = 4


@dataclass(frozen=True)
class Check:
    """The outcome of one check, which `check` names."""

    check: str
    ok: bool
    detail: str
    may_pass: bool = False  # it failed for a reason that may not last
    warning: bool = False  # it passed, but the job may be slow or fail later
    fatal: bool = False  # it failed, and the ranks are certain to fail too

    @classmethod
    def caution(cls, check: str, detail: str) -> Check:
        return cls(check, True, detail, warning=True)

    @classmethod
    def refusal(cls, check: str, detail: str) -> Check:
        return cls(check, False, detail, fatal=True)


def warnings_of(checks: dict[str, list[Check]]) -> list[str]:
    """Return a line for each check that some nodes did not pass cleanly, in the first's words."""
    troubled: dict[tuple[str, int], dict[str, str]] = {}
    for node, found in checks.items():
        for check in found:
            if check.warning or not check.ok:
                nth = sum(name == check.check and node in at for (name, _), at in troubled.items())
                troubled.setdefault((check.check, nth), {})[node] = check.detail
    lines = []
    for details in troubled.values():
        first, *others = details
        more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
        also = f" (also {', '.join(others[:_MOST_NAMED])}{more})" if others else ""
        lines.append(f"{first}{also}: {details[first]}")
    return lines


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
