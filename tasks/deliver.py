"""Delivering the checkpoints and logs that earlier attempts had to leave on the nodes."""

from __future__ import annotations

from nodestage.control.lifecycle import TrainingState
from nodestage.errors import TransientError
from nodestage.protocol.replies import Delivery
from nodestage.protocol.steps import Deliver
from nodestage.tasks.gang import GangNode, results_of
from nodestage.tasks.log import say
from nodestage.tasks.policy import io_task


@io_task("deliver {node}")
def deliver_node(node: GangNode, insist: bool, replicas: bool) -> tuple[GangNode, Delivery]:
    delivery = node.ask(Deliver(replicas))
    if insist and delivery.outage:
        raise TransientError(f"{node}: {delivery.outage}")
    return node, delivery


def deliver_what_was_left(nodes: list[GangNode], *, insist: bool) -> list[str]:
    """Deliver, if any node's probe found something, and return the checkpoints' URLs.

    With `insist`, an outage of `output` is a failure and not a warning.
    """
    gang = nodes[0].gang
    left = any(probe.undelivered for probe in gang.result.probes.values())
    if not left or gang.training is TrainingState.ADOPTED:  # whose first flow has seen to it
        return []
    return deliver(nodes, insist=insist)


def deliver(nodes: list[GangNode], *, insist: bool) -> list[str]:
    """Have each node upload its own files, and then its replicas of those that are still missing.

    After each round, the nodes that were done early have yet to see that the rest has arrived.
    """
    train = nodes[0].gang.plan.job.train
    more_rounds = (len(nodes) > 1) + bool(train and train.checkpoint_replicas > 1)
    last = results_of(deliver_node.map(nodes, insist, False))
    delivered = {url for _, each in last for url in each.delivered}
    for _ in range(more_rounds):
        if any(each.kept and not each.outage for _, each in last):
            last = results_of(deliver_node.map([node for node, _ in last], insist, True))
            delivered.update(url for _, each in last for url in each.delivered)
    for url in sorted(delivered):
        say(f"delivered a checkpoint that was left on the nodes: {url}")
    for node, delivery in last:
        for path, why in delivery.kept.items():
            say(f"{node}: {path} is not delivered, and is kept: {why}", warning=True)
    return sorted(delivered)
