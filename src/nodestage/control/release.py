"""Ending allocations that another process started: those that are dead, and cancelled ones."""

from __future__ import annotations

import contextlib
import time

from nodestage.clusters import Backend, Handle
from nodestage.control.agent_client import AgentClient
from nodestage.control.allocation import tell_all
from nodestage.errors import NodeLost, Unreachable
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.steps import GetStatus, Stop
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_parallel


def release_dead(cluster: Backend, timing: Timing) -> list[str]:
    """Release every allocation of which no agent is left or can still start, and name them."""
    dead = []
    for handle in cluster.list():
        status = cluster.status(handle)
        if status.gone and {*status.gone, *status.waiting} == set(handle.nodes):
            dead.append(handle)
    # A flow that follows one must first see how it ended, or it would take this for a cancel.
    if dead:
        time.sleep(timing.presence_s)
        dead = [handle for handle in cluster.list() if handle in dead]
    for handle in dead:
        cluster.release(handle)
    return [handle.run for handle in dead]


def cancel(cluster: Backend, name: str, timing: Timing) -> bool:
    """Ask a job's live allocations for a checkpoint, and wait for them to end. False if none."""
    with contextlib.closing(cluster):
        ours = [handle for handle in cluster.list() if handle.name.startswith(name)]
        return any([_cancel(cluster, handle, timing) for handle in ours])  # noqa: C419


def _cancel(cluster: Backend, handle: Handle, timing: Timing) -> bool:
    status = cluster.status(handle)
    live = [slot for slot in handle.nodes if slot not in status.gone]
    started = [] if status.waiting else live
    agents = [AgentClient(cluster, handle, slot, "cancel", timing) for slot in started]
    tell_all(agents, Stop(StopKind.CANCEL, [status.hosts.get(slot, slot) for slot in status.gone]))
    limit = Deadline(timing.outage_s)

    def is_lost_while_stopping(agent: AgentClient) -> bool:
        try:
            limit.wait_for(lambda: not agent.ask(GetStatus()).live)
        except NodeLost as error:
            return not isinstance(error, Unreachable)
        return False

    lost = in_parallel(is_lost_while_stopping, agents)
    cluster.mark_lost(handle, [slot for slot, gone in zip(started, lost, strict=True) if gone])
    cluster.release(handle)
    return bool(live)
