"""Removing this run's files and leases, and what dead runs left."""

from __future__ import annotations

from nodestage.control.plan import Plan
from nodestage.control.release import release_dead
from nodestage.protocol import steps
from nodestage.protocol.cache import Swept
from nodestage.system.units import format_size
from nodestage.tasks.gang import GangNode
from nodestage.tasks.log import say
from nodestage.tasks.policy import io_task


@io_task("clean {node}")
def clean_node(node: GangNode, drop: bool) -> GangNode:
    node.ask(steps.Clean(drop))
    return node


@io_task("release dead allocations")
def release_dead_allocations(plan: Plan) -> list[str]:
    released = release_dead(plan.cluster, plan.request.job.timing)
    for name in released:
        say(f"released the dead allocation {name}")
    return released


@io_task("sweep {node}")
def sweep_node(node: GangNode) -> tuple[GangNode, Swept]:
    swept = node.ask(steps.Sweep())
    freed = format_size(swept.freed_bytes)
    say(
        f"{node}: removed {len(swept.dead_runs)} dead run(s); "
        f"evicted {len(swept.evicted)} cached dataset(s), {freed}"
    )
    for path in swept.undelivered:
        say(f"{node}: {path} may be a checkpoint's only copy, and is kept", warning=True)
    return node, swept
