"""Whether a pending job can ever start. Pure.

A job that is cancelled loses its place in the queue, so any doubt goes to waiting. These reasons
look final and are not:

- `InvalidAccount` and `InvalidQOS`. sbatch refuses a wrong one. They show while slurmdbd is away,
  and with no slurmdbd at all until the backfill scheduler starts the job.
- `PartitionNodeLimit` and `PartitionConfig`, which also show while too few of the nodes are up.
- Any reason of a job that may go to several partitions: it speaks of the last that was tried.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from nodestage.clusters.slurm.queue import Component, Partition, SlurmJob
from nodestage.system.units import format_seconds

_OF_PARTITION = re.compile(r"Partition(TimeLimit|NodeLimit|Config)")
# A limit on one job, which no other job's end can lift.
_FINAL = re.compile(r"(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+")
# Final unless the scheduler's next passes put another in its place.
_FINAL_IF_LASTING = re.compile(
    r"PartitionTimeLimit|BadConstraints|MaxMemPerLimit|(Account|QOS)NotAllowed"
)


def partitions_in_doubt(job: SlurmJob) -> list[str]:
    """Name the partitions whose limits `why_never` needs."""
    doubted = (each for each in job.components if _OF_PARTITION.fullmatch(each.reason))
    return sorted({name for each in doubted for name in each.partitions})


def why_never(job: SlurmJob, partitions: Mapping[str, Partition], has_lasted: bool) -> str | None:
    """Return why the job will never start, or None if it may.

    `has_lasted` says that its reasons have stayed the same over several passes of the scheduler.
    """
    if job.state_word != "PENDING":
        return None
    reasons = (_why_never(each, partitions, has_lasted) for each in job.components)
    return next(filter(None, reasons), None)


def _why_never(job: Component, partitions: Mapping[str, Partition], has_lasted: bool) -> str | None:
    if job.reason == "DependencyNeverSatisfied":
        return job.reason
    if _OF_PARTITION.fullmatch(job.reason):
        misfits = [_misfit(job, name, partitions.get(name)) for name in job.partitions]
        if all(misfits):
            return f"{job.reason}: {'; '.join(misfits)}"
    final = _FINAL.fullmatch(job.reason) or (has_lasted and _FINAL_IF_LASTING.fullmatch(job.reason))
    return job.reason if final and len(job.partitions) == 1 else None


def _misfit(job: Component, name: str, partition: Partition | None) -> str:
    if partition is None:
        return ""
    if job.nodes > partition.most_nodes:
        return f"partition {name} gives a job at most {partition.most_nodes:.0f} node(s)"
    if job.nodes < partition.least_nodes:
        return f"partition {name} takes no job of under {partition.least_nodes} nodes"
    if job.limit_s and job.limit_s > partition.limit_s:
        return f"partition {name} gives a job at most {format_seconds(partition.limit_s)}"
    return ""
