"""Waiting for the last checkpoints to be uploaded, and for the attempt's recorded result."""

from __future__ import annotations

from collections.abc import Sequence

from prefect import allow_failure
from prefect.futures import PrefectFuture

from nodestage.control.lifecycle import attempt_error
from nodestage.errors import NodestageError
from nodestage.protocol.steps import AwaitResult
from nodestage.tasks.gang import Gang, GangNode
from nodestage.tasks.log import say
from nodestage.tasks.policy import io_task


@io_task("checkpoint {node}")
def checkpoint_node(node: GangNode) -> GangNode:
    node.gang.node_results[node.name] = result = node.ask(AwaitResult(node.gang.record.attempt))
    node.gang.record.save_s = result.save_s
    node.gang.result.add_attempt(result)
    for path in result.undelivered:
        say(f"{node}: a checkpoint that did not reach `output` is kept in {path}", warning=True)
    return node


def checkpoint_nodes(gang: Gang, trained: Sequence[PrefectFuture[GangNode]]) -> None:
    """Follow each node's `train` task with its `checkpoint` task. Raise unless all went well.

    That is also done after a failure, since what was saved before it must still be uploaded.
    """
    failure = None
    try:
        gang.all_or_none(trained)
    except NodestageError as error:
        failure = error
    before = dict(zip(gang.nodes, trained, strict=True))
    try:
        gang.all_or_none(
            [checkpoint_node.submit(n, wait_for=[allow_failure(before[n])]) for n in gang.reachable]
        )
    except NodestageError as error:
        raise failure or error from None
    if ending := attempt_error(gang.node_results, gang.allocation.nodes, failure):
        raise ending
