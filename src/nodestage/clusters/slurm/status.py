"""An allocation's status, from its own folder and the queue's entry. Pure.

The folder decides: `srun` on a node that died can exit 0, and a finished job soon leaves the queue.
"""

from __future__ import annotations

from nodestage.clusters.base import Handle, Status
from nodestage.clusters.slurm.queue import QUEUED, Queued
from nodestage.clusters.transport.host_state import (
    SUBMITTING_S,
    exit_records,
    is_beating,
    last_words,
)
from nodestage.protocol.codec import Json
from nodestage.protocol.endings import Ending
from nodestage.spec.cluster import Cluster

_LONGEST_SAVE_S = 300.0
_INTERRUPTED = {
    "PREEMPTED": "was preempted",
    "SUSPENDED": "was suspended",
    "TIMEOUT": "reached its time limit",
}


def status_of(
    spec: Cluster, handle: Handle, seen: Json | None, job: Queued | None, running_s: float
) -> Status:
    """`running_s` is how long the job has been seen to be out of the queue."""
    if seen is None:
        why = "its allocation was released"
        return Status(
            dict.fromkeys(handle.nodes, why), ending=Ending.CANCELLED, why="The job was cancelled."
        )
    if job is None and not seen["launch"] and seen["age_s"] < SUBMITTING_S:
        return Status({}, dict.fromkeys(handle.nodes, "another run is submitting this job"))
    if job and job.hopeless:
        why = f"Slurm will never start job {job.id} ({job.reason}). Change what the job asks for."
        return Status(dict.fromkeys(handle.nodes, why))
    if job and job.state in QUEUED and seen["log"] is None:
        why = f"Slurm job {job.id} is {job.state.lower()} ({job.reason or 'just submitted'})"
        return Status({}, dict.fromkeys(handle.nodes, why))

    gone, waiting = {}, {}
    for name, node in seen["nodes"].items():
        if node["exit"]:
            gone[name] = last_words(node)
        elif (not job or job.state not in ("RUNNING", *QUEUED)) and not is_beating(node):
            gone[name] = _ended(seen, job)
        elif node["journal_bytes"] is None and running_s > spec.start_timeout:
            gone[name] = f"it did not start in time. Raise `cluster.start_timeout`. {node['log']}"
        elif node["journal_bytes"] is None or (job and job.state in QUEUED):
            waiting[name] = "starting the agents"
    exits = exit_records(seen["nodes"])
    if job is None:
        return Status(gone, waiting, exits=exits)
    counted = handle.nodes[0].startswith("slot-") and len(job.hosts) == len(handle.nodes)
    hosts = dict(zip(handle.nodes, job.hosts, strict=True)) if counted else {}
    if job.state == "CANCELLED":
        return Status(gone, waiting, hosts, Ending.CANCELLED, f"Slurm job {job.id} was cancelled.")
    if job.state in _INTERRUPTED:
        why = f"Slurm job {job.id} {_INTERRUPTED[job.state]}."
        return Status(gone, waiting, hosts, Ending.INTERRUPTED, why)
    return Status(gone, waiting, hosts, usable_s=_usable_s(spec, job), exits=exits)


def _usable_s(spec: Cluster, job: Queued) -> float | None:
    if job.left_s is None:
        return None
    usual_s = min((spec.time or job.left_s) / 4, _LONGEST_SAVE_S)
    return job.left_s - (usual_s if spec.save_before is None else spec.save_before)


def _ended(seen: Json, job: Queued | None) -> str:
    what = f"Slurm job {job.id} ended as {job.state}" if job else "its Slurm job has ended"
    if seen["log"] is None and job and job.state == "FAILED":
        return f"{what}, and wrote nothing. Check that the nodes see `cluster.shared`."
    return f"{what}. {(seen['log'] or '').strip()}".strip()
