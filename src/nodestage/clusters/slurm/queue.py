"""Reading what `squeue`, `sinfo` and `scontrol` print. Pure. Nothing here needs accounting."""

from __future__ import annotations

import enum
import math
import re
from dataclasses import dataclass

from nodestage.spec.hostlists import expand, split_list
from nodestage.system.units import parse_slurm_time

SQUEUE_FORMAT = "%i|%j|%P|%D|%l|%T|%L|%N|%r"
PARTITIONS_FORMAT = "%R|%s|%l|%D"
NODES_FORMAT = "%N|%t"
_QUEUED = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")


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
class Component:
    """What a job, or one part of a heterogeneous job, asks for, and why it waits."""

    partitions: list[str]  # any of them will do
    nodes: int
    limit_s: float | None
    reason: str


@dataclass(frozen=True)
class SlurmJob:
    """A job, with the parts of a heterogeneous one taken together."""

    id: str
    state: JobState
    state_word: str  # Slurm's own, for messages
    components: list[Component]
    hosts: list[str]
    left_s: float | None

    @property
    def reason(self) -> str:
        return next((each.reason for each in self.components if each.reason != "None"), "")


def read_squeue(text: str, name: str | None) -> SlurmJob | None:
    """Parse `squeue`'s rows in SQUEUE_FORMAT. Returns None if there is no such job.

    If `name` is given, rows of another name are ignored, because Slurm uses ids again.
    """
    rows = [row for line in text.splitlines() if len(row := line.strip().split("|")) >= 9]
    rows = sorted((row for row in rows if name in (None, row[1])), key=lambda row: row[0])
    if not rows:
        return None
    times = [left_s for row in rows if (left_s := _seconds(row[-3])) is not None]
    return SlurmJob(
        id=rows[0][0].partition("+")[0],
        state=JobState.of(rows[0][-4]),
        state_word=rows[0][-4],
        components=[
            Component(row[-7].split(","), _count(row[-6]), _seconds(row[-5]), row[-1])
            for row in rows
        ],
        hosts=[host for row in rows for host in _hosts(row[-2])],
        left_s=min(times, default=None),
    )


def _seconds(text: str) -> float | None:
    return parse_slurm_time(text) if text[:1].isdigit() else None


def _count(text: str) -> int:
    """Parse a number of nodes. Slurm shortens 2048 to 2K."""
    found = re.match(r"(\d+)(K?)", text)
    return int(found[1]) * (1024 if found[2] else 1) if found else 0


@dataclass(frozen=True)
class Partition:
    """The jobs that a partition takes."""

    least_nodes: int
    most_nodes: float  # its limit, or else all that it has
    limit_s: float


def read_partitions(text: str) -> dict[str, Partition]:
    """Parse `sinfo`'s rows in PARTITIONS_FORMAT."""
    rows = [row for line in text.splitlines() if len(row := line.strip().split("|")) == 4]
    partitions = {}
    for name, size, limit, _ in rows:
        least, _, most = size.partition("-")
        has = sum(_count(row[3]) for row in rows if row[0] == name)
        most_nodes = min(_count(most or least) or math.inf, has)
        partitions[name] = Partition(_count(least), most_nodes, _seconds(limit) or math.inf)
    return partitions


def read_working_nodes(text: str) -> set[str]:
    """Name the nodes, of `sinfo`'s rows in NODES_FORMAT, that take jobs now or when free."""
    return set(re.findall(r"(?m)^(\S+)\|(?:idle|mix|alloc|comp|plnd)[-+#]?$", text))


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
