"""Taking `output` for an attempt, and following each node's ranks."""

from __future__ import annotations

from nodestage import wire
from nodestage.errors import AttemptFailed, NodestageError
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run


@io_task("inspect output")
def inspect_output(run: Run) -> wire.Json | None:
    """The job's result if it is finished. Refuses a changed model or command before any copying."""
    finished: wire.Json | None = run.call(run.lead, "inspect")
    return finished


@io_task("claim output")
def claim_output(run: Run) -> wire.Json:
    """Where the nodes meet and what they resume from; or, under `finished`, the job's result."""
    datasets = run.report.datasets[run.lead]
    rendezvous: wire.Json = run.call(
        run.lead, "begin", place=run.allocation.place, datasets=datasets
    )
    run.report.checkpoint = rendezvous.get("checkpoint")
    return rendezvous


@io_task("train {node}")
def train_node(run: Run, node: str, rendezvous: wire.Json) -> None:
    if failures := run.call(node, "train", rendezvous=rendezvous)["failures"]:
        raise AttemptFailed(f"{node}: {failures[0]}")


def train_nodes(run: Run, rendezvous: wire.Json) -> NodestageError | None:
    """Returns a failure rather than raising it: what was saved before it must still be drained."""
    run.training_began = True
    try:
        run.on_each_node(train_node, rendezvous)
    except NodestageError as error:
        return error
    return None
