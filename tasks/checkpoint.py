"""Waiting for the last checkpoints to drain, and for the attempt's recorded result."""

from __future__ import annotations

from nodestage.errors import AttemptFailed, NodestageError, Stopped
from nodestage.protocol import steps
from nodestage.protocol.attempt import NodeResult
from nodestage.protocol.endings import AttemptStatus
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run, say


@io_task("checkpoint {node}")
def checkpoint_node(run: Run, node: str) -> NodeResult:
    result = run.ask(node, steps.AwaitResult())
    run.result.add_attempt(result)
    for path in result.undelivered:
        say(f"{node}: a checkpoint that did not reach `output` is kept in {path}", warning=True)
    return result


def drain_checkpoints(run: Run, failure: NodestageError | None) -> None:
    """Raises unless the attempt is on record as completed."""
    try:
        results = run.on_each_node(checkpoint_node)
    except NodestageError as error:
        raise failure or error from None
    # The lead saw every node, and so knows which rank's failure came first.
    result = results.get(run.lead)
    status = result.status if result else None
    some_lost = len(results) < len(run.allocation.nodes)
    if failure and not isinstance(failure, AttemptFailed):
        raise failure
    if failure and some_lost and status in (None, AttemptStatus.FAILED):
        raise failure
    if status is AttemptStatus.CANCELLED:
        raise Stopped("The job was cancelled.")
    if status is not AttemptStatus.COMPLETED:
        kept = [f"{node}:{path}" for node, each in results.items() for path in each.undelivered]
        note = f" The unsaved checkpoints are kept in {', '.join(kept)}." if kept else ""
        assert result and result.error
        raise result.error.to_error(suffix=note)
