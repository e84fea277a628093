"""Reading what `squeue` and `scontrol` print. Pure. Nothing here needs accounting."""

from __future__ import annotations

import re
from dataclasses import dataclass

from nodestage.spec.hostlists import expand, split_list
from nodestage.system.units import parse_slurm_time

SQUEUE_FORMAT = "%i|%j|%T|%L|%N|%r"
QUEUED = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
# Reasons for waiting that no wait will mend.
_HOPELESS = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)"
    r"|DependencyNeverSatisfied|(QOS|Assoc)Max\w*PerJob\w*|QOSMin\w+|(Account|QOS)NotAllowed"
)


@dataclass(frozen=True)
class Queued:
    """A job, with the parts of a heterogeneous one taken together."""

    id: str
    state: str
    reason: str
    hosts: list[str]
    left_s: float | None

    @property
    def hopeless(self) -> bool:
        return self.state == "PENDING" and bool(_HOPELESS.fullmatch(self.reason))


def read_squeue(text: str, name: str | None) -> Queued | None:
    """With a name, a job of another name is not ours: ids are used again."""
    rows = [row for line in text.splitlines() if len(row := line.strip().split("|")) >= 6]
    rows = sorted((row for row in rows if name in (None, row[1])), key=lambda row: row[0])
    if not rows:
        return None
    reasons = [row[-1] for row in rows if row[-1] != "None"]
    times = [parse_slurm_time(row[-3]) for row in rows if row[-3][:1].isdigit()]
    return Queued(
        id=rows[0][0].partition("+")[0],
        state=rows[0][-4],
        reason=next(iter([*filter(_HOPELESS.fullmatch, reasons), *reasons]), ""),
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


def read_grants(text: str) -> list[Grant]:
    """From `scontrol -d show job`."""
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
