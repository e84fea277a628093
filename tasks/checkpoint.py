"""Waiting for the last checkpoints to drain, and for the attempt's recorded result."""

from __future__ import annotations

from nodestage.errors import AttemptFailed, NodestageError, Stopped
from nodestage.protocol.codec import Json, decode
from nodestage.protocol.endings import ErrorRecord
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run, say


@io_task("checkpoint {node}")
def checkpoint_node(run: Run, node: str) -> Json:
    result: Json = run.call(node, "checkpoint")
    run.report.take_result(result)
    for path in result["undelivered"]:
        say(f"{node}: a checkpoint that did not reach `output` is kept in {path}", warning=True)
    return result


def drain_checkpoints(run: Run, failure: NodestageError | None) -> None:
    """Raises unless the attempt is on record as completed."""
    try:
        results = run.on_each_node(checkpoint_node)
    except NodestageError as error:
        raise failure or error from None
    # The lead saw every node, and so knows which rank's failure came first.
    result = results.get(run.lead, {"status": None})
    some_lost = len(results) < len(run.allocation.nodes)
    if failure and not isinstance(failure, AttemptFailed):
        raise failure
    if failure and some_lost and result["status"] in (None, "failed"):
        raise failure
    if result["status"] == "cancelled":
        raise Stopped("The job was cancelled.")
    if result["status"] != "completed":
        kept = [f"{node}:{path}" for node, each in results.items() for path in each["undelivered"]]
        note = f" The unsaved checkpoints are kept in {', '.join(kept)}." if kept else ""
        raise decode(ErrorRecord, result["error"]).to_error(suffix=note)
