"""An allocation's status, from its own folder and from what `squeue` says. Pure.

The folder decides: `srun` on a node that died can exit 0, and a finished job soon leaves the queue.
"""

from __future__ import annotations

from dataclasses import replace

from nodestage.clusters.base import Handle, Status
from nodestage.clusters.slurm.queue import JobState, SlurmJob
from nodestage.clusters.transport.answers import RunFolder, exit_records
from nodestage.protocol.endings import Ending
from nodestage.protocol.timing import Timing
from nodestage.spec.cluster import SLOT_PREFIX, Cluster
from nodestage.system.units import format_seconds

_ENDINGS = {
    JobState.CANCELLED: (Ending.CANCELLED, "was cancelled"),
    JobState.PREEMPTED: (Ending.INTERRUPTED, "was preempted"),
    JobState.SUSPENDED: (Ending.INTERRUPTED, "was suspended"),
    JobState.TIMEOUT: (Ending.INTERRUPTED, "reached its time limit"),
}


def status_of(
    spec: Cluster,
    timing: Timing,
    handle: Handle,
    run: RunFolder | None,
    job: SlurmJob | None,
    running_s: float,
) -> Status:
    """Work out the status. `running_s` is how long the job has been seen out of the queue."""
    if run is None:
        gone = dict.fromkeys(handle.nodes, "its allocation was released")
        return Status(gone, ending=Ending.CANCELLED, why="The job was cancelled.")
    if job is None and run.is_being_submitted(timing):
        return Status({}, dict.fromkeys(handle.nodes, "another run is submitting this job"))
    if job and job.state is JobState.QUEUED and run.log is None:
        why = f"Slurm job {job.id} is {job.state_word.lower()} ({job.reason or 'just submitted'})"
        if run.launch and run.launch.preferred:
            why += (
                f". For up to {format_seconds(spec.warm_wait)} (`cluster.warm_wait`) it holds out "
                f"for the nodes that have its data: {_some(run.launch.preferred)}"
            )
        return Status({}, dict.fromkeys(handle.nodes, why))

    status = _status_of_agents(spec, timing, run, job, running_s)
    if job is None:
        return status
    if run.hosts:
        status = replace(status, hosts=run.hosts)
    elif handle.nodes[0].startswith(SLOT_PREFIX) and len(job.hosts) == len(handle.nodes):
        status = replace(status, hosts=dict(zip(handle.nodes, job.hosts, strict=True)))
    if job.state in _ENDINGS:
        ending, what = _ENDINGS[job.state]
        return replace(status, ending=ending, why=f"Slurm job {job.id} {what}.")
    return replace(status, usable_s=_usable_s(spec, job), left_s=job.left_s)


def _status_of_agents(
    spec: Cluster, timing: Timing, run: RunFolder, job: SlurmJob | None, running_s: float
) -> Status:
    gone, waiting, failed = {}, {}, _failed_nodes(run, job, timing)
    state = job.state if job else None
    for node, agent in run.agents.items():
        if agent.has_exited:
            gone[node] = agent.exit_message()
        elif state not in (JobState.RUNNING, JobState.QUEUED) and not agent.is_alive(timing):
            gone[node] = _describe_end(run, job)
        elif node in failed:
            gone[node] = "Slurm counts it as failed, and has taken it out of the job"
        elif agent.is_late(running_s, spec.start_timeout, timing):
            gone[node] = f"it did not start in time. Raise `cluster.start_timeout`. {agent.log}"
        elif not agent.has_started or state is JobState.QUEUED:
            waiting[node] = agent.start_note
    return Status(gone, waiting, exits=exit_records(run.agents))


def _failed_nodes(run: RunFolder, job: SlurmJob | None, timing: Timing) -> set[str]:
    """Name the nodes that a running job has lost. `srun` goes on without them, and says nothing.

    Such a node may still write to the shared disk, if that is on another network.
    """
    held = set(job.hosts) if job and job.state is JobState.RUNNING else set()
    ours = set(run.hosts.values())
    if held.isdisjoint(ours):  # the job file may name the nodes by aliases
        return set()
    missing = {node for node, host in run.hosts.items() if host not in held}
    if held < ours or (run.launch and run.launch.borrowed):  # none of the names is an alias
        return missing
    return missing - {node for node, agent in run.agents.items() if agent.is_alive(timing)}


def _some(hosts: list[str]) -> str:
    return ", ".join(hosts[:4]) + (f" and {len(hosts) - 4} more" if hosts[4:] else "")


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
