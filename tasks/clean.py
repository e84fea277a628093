"""Removing this run's files and leases, and what dead runs left."""

from __future__ import annotations

from nodestage.control.plan import Plan
from nodestage.control.release import release_dead
from nodestage.protocol import steps
from nodestage.protocol.cache import Swept
from nodestage.system.units import format_size
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run, say


@io_task("clean {node}")
def clean_node(run: Run, node: str, drop: bool) -> None:
    run.ask(node, steps.Clean(drop))


@io_task("release dead allocations")
def release_dead_allocations(plan: Plan) -> list[str]:
    released = release_dead(plan.cluster)
    for name in released:
        say(f"released the dead allocation {name}")
    return released


@io_task("sweep {node}")
def sweep_node(run: Run, node: str) -> Swept:
    swept = run.ask(node, steps.Sweep())
    freed = format_size(swept.freed_bytes)
    say(
        f"{node}: removed {len(swept.dead_runs)} dead run(s); "
        f"evicted {len(swept.evicted)} cached dataset(s), {freed}"
    )
    for path in swept.undelivered:
        say(f"{node}: {path} may be a checkpoint's only copy, and is kept", warning=True)
    return swept
