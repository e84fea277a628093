"""Reading what `squeue` and `scontrol` print into types. Pure. Nothing here needs accounting."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass

from nodestage.spec.hostlists import expand, split_list
from nodestage.system.units import parse_slurm_time

SQUEUE_FORMAT = "%i|%j|%T|%L|%N|%r"
_QUEUED = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
# The queue's reasons for which a job will never start.
_HOPELESS = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)"
    r"|DependencyNeverSatisfied|(QOS|Assoc)Max\w*PerJob\w*|QOSMin\w+|(Account|QOS)NotAllowed"
)


class JobState(enum.Enum):
    """Slurm's job states, as far as they differ for us."""

    QUEUED = enum.auto()
    RUNNING = enum.auto()
    SUSPENDED = enum.auto()
    COMPLETING = enum.auto()
    CANCELLED = enum.auto()
    PREEMPTED = enum.auto()
    TIMEOUT = enum.auto()
    FAILED = enum.auto()
    OTHER = enum.auto()  # such as COMPLETED or NODE_FAIL

    @classmethod
    def of(cls, word: str) -> JobState:
        return cls.QUEUED if word in _QUEUED else cls.__members__.get(word, cls.OTHER)


@dataclass(frozen=True)
class SlurmJob:
    """A job, with the parts of a heterogeneous one taken together."""

    id: str
    state: JobState
    state_word: str  # Slurm's own, for messages
    reason: str
    hopeless: bool  # it is queued for a reason that waiting will not resolve
    hosts: list[str]
    left_s: float | None


def read_squeue(text: str, name: str | None) -> SlurmJob | None:
    """Parse `squeue`'s rows in SQUEUE_FORMAT. Returns None if there is no such job.

    If `name` is given, rows of another name are ignored, because Slurm uses ids again.
    """
    rows = [row for line in text.splitlines() if len(row := line.strip().split("|")) >= 6]
    rows = sorted((row for row in rows if name in (None, row[1])), key=lambda row: row[0])
    if not rows:
        return None
    reasons = [row[-1] for row in rows if row[-1] != "None"]
    times = [parse_slurm_time(row[-3]) for row in rows if row[-3][:1].isdigit()]
    word, hopeless = rows[0][-4], list(filter(_HOPELESS.fullmatch, reasons))
    return SlurmJob(
        id=rows[0][0].partition("+")[0],
        state=JobState.of(word),
        state_word=word,
        reason=next(iter([*hopeless, *reasons]), ""),
        hopeless=word == "PENDING" and bool(hopeless),
        hosts=[host for row in rows for host in _hosts(row[-2])],
        left_s=min(times, default=None),
    )


def _hosts(text: str) -> list[str]:
    return [host for pattern in split_list(text) for host in expand(pattern)]


@dataclass(frozen=True)
class Grant:
    """One node of an allocation."""

    node: str
    gpus: int
    group: int | None  # the part of a heterogeneous job


def is_running(text: str) -> bool:
    """Whether `scontrol show job` shows a job that holds its nodes."""
    return bool(re.search(r"JobState=(RUNNING|CONFIGURING)", text))


def read_grants(text: str) -> list[Grant]:
    """Parse the nodes and their GPUs out of `scontrol -d show job`."""
    grants: dict[str, Grant] = {}
    group = None
    for line in text.splitlines():
        if offset := re.search(r"\bHetJobOffset=(\d+)", line) if line.startswith("JobId") else None:
            group = int(offset[1])
        elif detail := re.match(r"\s+Nodes=(\S+) CPU_IDs=.*?GRES=(.*)", line):
            counts = re.findall(r"(?:^|,)gpu(?::[^:(,]+)*:(\d+)(?=[(,]|$)", detail[2].strip())
            for node in _hosts(detail[1]):
                grants.setdefault(node, Grant(node, sum(map(int, counts)), group))
    return list(grants.values())
