"""Taking `output` for an attempt, and following each node's ranks."""

from __future__ import annotations

import time
from dataclasses import dataclass

from nodestage.control.lifecycle import TrainingState, waits_for_connection
from nodestage.errors import AttemptFailed, NodestageError, Unreachable
from nodestage.protocol import steps
from nodestage.protocol.attempt import AlreadyFinished, AttemptResult, Rendezvous
from nodestage.protocol.restarts import Restarts
from nodestage.report.earlier import EarlierResult
from nodestage.report.result import describe_restore
from nodestage.tasks.gang import Gang, GangNode
from nodestage.tasks.log import log, say
from nodestage.tasks.policy import io_task


@dataclass(frozen=True)
class OutputState:
    finished: bool  # `output` holds all that the job asks for


@io_task("inspect output")
def inspect_output(gang: Gang) -> OutputState:
    """See if the job is finished, and refuse a changed model or command, before any copying."""
    if result := gang.nodes[0].ask(steps.InspectOutput()):
        _take_earlier_result(gang, result)
    else:
        _refuse_unwritable_output(gang)  # only now: a finished job's `output` may be read-only
    return OutputState(finished=result is not None)


def _take_earlier_result(gang: Gang, result: AttemptResult) -> None:
    assert gang.run.setup
    earlier = gang.result.earlier = EarlierResult(result, gang.run.setup)
    log(earlier.message, warning=earlier.differences != [])
    gang.result.add_attempt(result)
    gang.record.attempt = result.attempt


def _refuse_unwritable_output(gang: Gang) -> None:
    for node, probe in gang.result.probes.items():
        for check in probe.checks:
            if check.check == "output" and not (check.ok or check.may_pass):
                raise NodestageError(f"{node}: {check.detail}")


@io_task("claim output")
def claim_output(nodes: list[GangNode], restarts: Restarts) -> Rendezvous | AlreadyFinished:
    """Begin an attempt, and return where the nodes meet and what they resume from."""
    first, gang = nodes[0], nodes[0].gang
    datasets = gang.result.datasets[first.name]
    reply = first.ask(steps.ClaimOutput(gang.allocation.place, datasets, gang.run.setup, restarts))
    if isinstance(reply, AlreadyFinished):
        _take_earlier_result(gang, reply.finished)
    else:
        gang.result.checkpoint = reply.checkpoint
        gang.follow(reply)
    return reply


@io_task("train {node}")
def train_node(node: GangNode, rendezvous: Rendezvous) -> GangNode:
    """Start the node's ranks and follow them to their end, through any broken connection."""
    gang, allocation = node.gang, node.gang.allocation
    while True:
        try:
            ended = node.ask(steps.RunRanks(rendezvous))
            break
        except Unreachable as error:
            out_of_reach_s = time.monotonic() - allocation.reached_at
            if not waits_for_connection(gang.training, out_of_reach_s, allocation.timing):
                raise
            say(f"{error}\nTraining may be going on; trying again.", warning=True)
    gang.followed = TrainingState.RANKS_ENDED
    gang.result.restores[node.name] = ended.restore
    if ended.ran_s is not None:
        gang.record.ran_s[node.name] = ended.ran_s
    if ended.restore:
        log(f"{node}: {describe_restore(ended.restore)}")
    if ended.failures:
        raise AttemptFailed(f"{node}: {ended.failures[0]}", ended.signature)
    return node
