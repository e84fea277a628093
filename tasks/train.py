"""Taking `output` for an attempt, and following each node's ranks."""

from __future__ import annotations

import time

from nodestage.errors import AttemptFailed, NodestageError, Unreachable
from nodestage.protocol.codec import Json
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run, say

# How long training is trusted to go on while no node can be reached.
_BLIND_S = 600.0


@io_task("inspect output")
def inspect_output(run: Run) -> bool:
    """Whether the job is finished. Refuses a changed model or command before any copying."""
    return _take_if_finished(run, run.call(run.lead, "inspect_output"))


def _take_if_finished(run: Run, result: Json | None) -> bool:
    if result:
        say("this job is finished; nothing is trained again")
        run.report.take_result(result)
        run.leg.attempt = result["attempt"]
    return bool(result)


@io_task("claim output")
def claim_output(run: Run) -> Json | None:
    """Where the nodes meet and what they resume from, unless the job is finished after all."""
    datasets = run.report.datasets[run.lead]
    rendezvous: Json = run.call(
        run.lead, "claim_output", place=run.allocation.place, datasets=datasets
    )
    run.leg.attempt = rendezvous.get("attempt")
    run.report.checkpoint = rendezvous.get("checkpoint")
    return None if _take_if_finished(run, rendezvous.get("finished")) else rendezvous


@io_task("train {node}")
def train_node(run: Run, node: str, rendezvous: Json) -> None:
    """The nodes know best whether one of them is lost, so a broken connection is waited out."""
    while True:
        try:
            failures = run.call(node, "train", rendezvous=rendezvous)["failures"]
            break
        except Unreachable as error:
            if run.ranks_ended or time.monotonic() - run.allocation.reached_at > _BLIND_S:
                raise
            say(f"{error}\nTraining may be going on; trying again.", warning=True)
    run.ranks_ended = True
    if failures:
        raise AttemptFailed(f"{node}: {failures[0]}")


def train_nodes(run: Run, rendezvous: Json) -> NodestageError | None:
    """Returns a failure rather than raising it: what was saved before it must still be drained."""
    run.training_began, run.allocation.adopted_training = True, False
    try:
        run.on_each_node(train_node, rendezvous)
    except NodestageError as error:
        return error
    return None
