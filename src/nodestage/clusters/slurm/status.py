"""An allocation's status, from its own folder and from what `squeue` says. Pure.

The folder decides: `srun` on a node that died can exit 0, and a finished job soon leaves the queue.
"""

from __future__ import annotations

from dataclasses import replace

from nodestage.clusters.base import Handle, Status
from nodestage.clusters.slurm.queue import JobState, SlurmJob
from nodestage.clusters.transport.answers import RunFolder, exit_records
from nodestage.protocol.endings import Ending
from nodestage.spec.cluster import SLOT_PREFIX, Cluster

_ENDINGS = {
    JobState.CANCELLED: (Ending.CANCELLED, "was cancelled"),
    JobState.PREEMPTED: (Ending.INTERRUPTED, "was preempted"),
    JobState.SUSPENDED: (Ending.INTERRUPTED, "was suspended"),
    JobState.TIMEOUT: (Ending.INTERRUPTED, "reached its time limit"),
}


def status_of(
    spec: Cluster, handle: Handle, run: RunFolder | None, job: SlurmJob | None, running_s: float
) -> Status:
    """Work out the status. `running_s` is how long the job has been seen out of the queue."""
    if run is None:
        gone = dict.fromkeys(handle.nodes, "its allocation was released")
        return Status(gone, ending=Ending.CANCELLED, why="The job was cancelled.")
    if job is None and run.is_being_submitted(spec.timing):
        return Status({}, dict.fromkeys(handle.nodes, "another run is submitting this job"))
    if job and job.hopeless:
        why = f"Slurm will never start job {job.id} ({job.reason}). Change what the job asks for."
        return Status(dict.fromkeys(handle.nodes, why))
    if job and job.state is JobState.QUEUED and run.log is None:
        why = f"Slurm job {job.id} is {job.state_word.lower()} ({job.reason or 'just submitted'})"
        return Status({}, dict.fromkeys(handle.nodes, why))

    status = _status_of_agents(spec, run, job, running_s)
    if job is None:
        return status
    if handle.nodes[0].startswith(SLOT_PREFIX) and len(job.hosts) == len(handle.nodes):
        status = replace(status, hosts=dict(zip(handle.nodes, job.hosts, strict=True)))
    if job.state in _ENDINGS:
        ending, what = _ENDINGS[job.state]
        return replace(status, ending=ending, why=f"Slurm job {job.id} {what}.")
    return replace(status, usable_s=_usable_s(spec, job), left_s=job.left_s)


def _status_of_agents(
    spec: Cluster, run: RunFolder, job: SlurmJob | None, running_s: float
) -> Status:
    gone, waiting, timing = {}, {}, spec.timing
    state = job.state if job else None
    for node, agent in run.agents.items():
        if agent.has_exited:
            gone[node] = agent.exit_message()
        elif state not in (JobState.RUNNING, JobState.QUEUED) and not agent.is_alive(timing):
            gone[node] = _describe_end(run, job)
        elif not agent.has_started and running_s > spec.start_timeout:
            gone[node] = f"it did not start in time. Raise `cluster.start_timeout`. {agent.log}"
        elif not agent.has_started or state is JobState.QUEUED:
            waiting[node] = "starting the agents"
    return Status(gone, waiting, exits=exit_records(run.agents))


def _usable_s(spec: Cluster, job: SlurmJob) -> float | None:
    """How long the agents may work before they must save, if the job has a time limit."""
    if job.left_s is None:
        return None
    usual_s = min((spec.time or job.left_s) / 4, spec.timing.exit_s)
    return job.left_s - (usual_s if spec.save_before is None else spec.save_before)


def _describe_end(run: RunFolder, job: SlurmJob | None) -> str:
    what = f"Slurm job {job.id} ended as {job.state_word}" if job else "its Slurm job has ended"
    if run.log is None and job and job.state is JobState.FAILED:
        return f"{what}, and wrote nothing. Check that the nodes see `cluster.shared`."
    return f"{what}. {(run.log or '').strip()}".strip()
