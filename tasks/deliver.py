"""Delivering the checkpoints and logs that earlier attempts had to leave on the nodes."""

from __future__ import annotations

from nodestage.errors import TransientError
from nodestage.protocol import steps
from nodestage.protocol.replies import Delivery
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run, say


@io_task("deliver {node}")
def deliver_node(run: Run, node: str, insist: bool) -> Delivery:
    outcome = run.ask(node, steps.Deliver())
    if insist and outcome.outage:
        raise TransientError(f"{node}: {outcome.outage}")
    return outcome


def deliver_what_was_left(run: Run, *, insist: bool) -> list[str]:
    """Returns the checkpoints' URLs. With `insist`, an outage is a failure and not a warning."""
    left = any(probe.undelivered for probe in run.result.probes.values())
    if not left or run.allocation.adopted_training:  # whose first flow has seen to it
        return []
    outcomes = last = run.on_each_node(deliver_node, insist, together=False)
    delivered = {url for each in outcomes.values() for url in each.delivered}
    # The nodes that were done early have yet to see that the rest has arrived.
    if len(outcomes) > 1 and any(each.kept and not each.outage for each in last.values()):
        last = run.on_each_node(deliver_node, insist, together=False)
        delivered |= {url for each in last.values() for url in each.delivered}
    for url in sorted(delivered):
        say(f"delivered a checkpoint that was left on the nodes: {url}")
    for node, each in last.items():
        for path, why in each.kept.items():
            say(f"{node}: {path} is not delivered, and is kept: {why}", warning=True)
    return sorted(delivered)
