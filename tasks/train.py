"""Taking `output` for an attempt, and following each node's ranks."""

from __future__ import annotations

import time

from nodestage.errors import AttemptFailed, NodestageError, Unreachable
from nodestage.protocol import steps
from nodestage.protocol.attempt import AlreadyFinished, AttemptResult, Rendezvous
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run, say

# How long training is trusted to go on while no node can be reached.
_BLIND_S = 600.0


@io_task("inspect output")
def inspect_output(run: Run) -> bool:
    """Whether the job is finished. Refuses a changed model or command before any copying."""
    return _take_if_finished(run, run.ask(run.lead, steps.InspectOutput()))


def _take_if_finished(run: Run, result: AttemptResult | None) -> bool:
    if result:
        say("this job is finished; nothing is trained again")
        run.result.add_attempt(result)
        run.allocation_record.attempt = result.attempt
    return bool(result)


@io_task("claim output")
def claim_output(run: Run) -> Rendezvous | None:
    """Where the nodes meet and what they resume from, unless the job is finished after all."""
    datasets = run.result.datasets[run.lead]
    reply = run.ask(run.lead, steps.ClaimOutput(run.allocation.place, datasets))
    if isinstance(reply, AlreadyFinished):
        _take_if_finished(run, reply.finished)
        return None
    run.allocation_record.attempt, run.result.checkpoint = reply.attempt, reply.checkpoint
    return reply


@io_task("train {node}")
def train_node(run: Run, node: str, rendezvous: Rendezvous) -> None:
    """The nodes know best whether one of them is lost, so a broken connection is waited out."""
    while True:
        try:
            failures = run.ask(node, steps.Train(rendezvous)).failures
            break
        except Unreachable as error:
            if run.ranks_ended or time.monotonic() - run.allocation.reached_at > _BLIND_S:
                raise
            say(f"{error}\nTraining may be going on; trying again.", warning=True)
    run.ranks_ended = True
    if failures:
        raise AttemptFailed(f"{node}: {failures[0]}")


def train_nodes(run: Run, rendezvous: Rendezvous) -> NodestageError | None:
    """Returns a failure rather than raising it: what was saved before it must still be drained."""
    run.training_began, run.allocation.adopted_training = True, False
    try:
        run.on_each_node(train_node, rendezvous)
    except NodestageError as error:
        return error
    return None
