"""For a count of nodes: asking the possible hosts what they have cached, to prefer the warm."""

from __future__ import annotations

import time

from nodestage.control.allocation import Allocation
from nodestage.control.plan import Plan, plan_upkeep
from nodestage.errors import NodestageError
from nodestage.system.parallel import in_parallel

_MOST_ASKED = 64
_START_S = 45.0


def prefer_warm_nodes(plan: Plan) -> Plan:
    """A host that is slow to answer, or fails to, comes last, which also passes over a dead one."""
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
    deadline = time.monotonic() + _START_S

    def give_up_in_time(reason: str) -> None:
        if time.monotonic() > deadline:
            raise NodestageError(reason)

    try:
        agent.open(give_up_in_time)
        (node,) = agent.nodes
        agent.call(node, "probe")
        copies = [agent.call(node, "stage", dataset=n, cached_only=True) for n in plan.job.datasets]
        return sum(copy["bytes"] for copy in copies if copy)
    except NodestageError:
        return -1
    finally:
        agent.release()
