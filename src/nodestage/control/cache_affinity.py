"""Preferring the hosts that have a job's data cached, when the job gives a count of nodes."""

from __future__ import annotations

from nodestage.control.allocation import Allocation
from nodestage.control.plan import Plan, plan_upkeep
from nodestage.errors import NodestageError
from nodestage.protocol.steps import Probe, Stage
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_parallel

_MOST_ASKED = 64


def prefer_warm_nodes(plan: Plan) -> Plan:
    """Rank the hosts by how much of the data they hold. One that does not answer is left out."""
    hosts = plan.cluster.candidates()[:_MOST_ASKED]
    if len(hosts) <= len(plan.request.slots) or plan.is_allocated():
        return plan
    cached = in_parallel(lambda host: _cached_bytes(plan, host), hosts)
    ranked = sorted(zip(hosts, cached, strict=True), key=lambda pair: -pair[1])
    prefer = tuple(host for host, size_bytes in ranked if size_bytes >= 0)
    warm = sum(size_bytes > 0 for size_bytes in cached)
    return plan.preferring(prefer, prefer[:warm])


def _cached_bytes(plan: Plan, host: str) -> int:
    agent = Allocation(plan_upkeep(plan.job.on_nodes([host]), "survey"))
    start_limit = Deadline(agent.timing.call_s)

    def give_up_in_time(reason: str) -> None:
        if start_limit.expired:
            raise NodestageError(reason)

    try:
        agent.open(give_up_in_time)
        (node,) = agent.nodes
        agent.ask(node, Probe())
        copies = [agent.ask(node, Stage(name, cached_only=True)) for name in plan.job.datasets]
        return sum(copy.bytes for copy in copies if copy)
    except NodestageError:
        return -1
    finally:
        agent.release()
