"""The flow's decisions about an allocation: how its attempt ended, and what to do with its nodes.

These are pure functions. `tasks/` gathers the facts, calls them and acts on the answer.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from nodestage.errors import (
    AttemptFailed,
    Interrupted,
    LeftAlone,
    NodeLost,
    NodestageError,
    Stopped,
    Unreachable,
)
from nodestage.protocol.attempt import NodeResult
from nodestage.protocol.endings import AttemptStatus, Ending
from nodestage.protocol.timing import Timing

_MOST_NODES_QUOTED = 3


class TrainingState(enum.Enum):
    """How far an allocation's training has come, as far as this flow knows."""

    NOT_STARTED = enum.auto()
    ADOPTED = enum.auto()  # another flow may have started it, and this one has yet to follow it
    RUNNING = enum.auto()
    RANKS_ENDED = enum.auto()


class Trigger(enum.Enum):
    """Why the flow is leaving an allocation before its work is done."""

    CANCEL = enum.auto()  # Ctrl-C, or Prefect's Cancel
    SHUTDOWN = enum.auto()  # the worker is stopping, or the run is being moved to another
    FAILURE = enum.auto()  # one of our errors
    UNREACHABLE = enum.auto()  # the failure is only that there is no connection to a node
    CRASH = enum.auto()  # any other exception: a fault of the flow, and not of the job


class Action(enum.Enum):
    CLEAN_UP = enum.auto()
    CANCEL = enum.auto()  # ask for a checkpoint, then clean up
    ABORT = enum.auto()  # stop at once, then clean up
    DETACH = enum.auto()  # leave the agents to finish and clean up alone, or to be adopted


@dataclass(frozen=True)
class ExitDecision:
    action: Action
    reason: str = ""  # for the run's log


def decide_exit(trigger: Trigger, training: TrainingState, nodes_lost: bool) -> ExitDecision:
    """Choose what happens to the nodes. A fault of the flow's own never ends healthy training."""
    may_train = training is not TrainingState.NOT_STARTED
    spared = {
        Trigger.SHUTDOWN: may_train,
        Trigger.CRASH: may_train,
        Trigger.FAILURE: training is TrainingState.ADOPTED and not nodes_lost,
        Trigger.UNREACHABLE: training is TrainingState.RUNNING
        or (training is TrainingState.ADOPTED and not nodes_lost),
    }
    if spared.get(trigger):
        reason = "training goes on; run the job again to follow it, or `nodestage cancel` it"
        return ExitDecision(Action.DETACH, reason)
    if trigger in (Trigger.CANCEL, Trigger.SHUTDOWN):
        reason = "cancelling; asking for a checkpoint first" if may_train else "cancelling"
        return ExitDecision(Action.CANCEL, reason)
    if trigger in (Trigger.FAILURE, Trigger.UNREACHABLE):
        return ExitDecision(Action.ABORT)
    return ExitDecision(Action.CLEAN_UP)


def stops_other_nodes(error: BaseException, training: TrainingState) -> bool:
    """Whether one node's failed task should abort the rest.

    Once training has begun, a broken connection does not, nor a fault of the flow's own, nor a
    rank's failure: the nodes know best whether one of them is lost, and may restart in place.
    """
    began = training in (TrainingState.RUNNING, TrainingState.RANKS_ENDED)
    of_the_job = isinstance(error, NodestageError) and not isinstance(error, Unreachable)
    return (of_the_job and type(error) is not AttemptFailed) or not began


def waits_for_connection(training: TrainingState, out_of_reach_s: float, timing: Timing) -> bool:
    """Whether to keep trying a node. `out_of_reach_s` is the time since any node was reached."""
    return training is TrainingState.RUNNING and out_of_reach_s <= timing.outage_s


def likeliest_cause(errors: Iterable[BaseException]) -> BaseException:
    """Pick the failure that explains the others: a lost node first, and being stopped last."""
    return min(
        errors, key=lambda e: (isinstance(e, Stopped), not isinstance(e, NodeLost | Interrupted))
    )


def attempt_error(
    results: Mapping[str, NodeResult], nodes: list[str], seen: NodestageError | None
) -> NodestageError | None:
    """Return what an attempt ended in, or None if it completed.

    The verdict is the coordinator's, on the first node, which knows whose failure came first.
    The failure that the flow has `seen` itself counts only where it knows more: of an error that
    no restart fixes, or of why a node has given no result.
    """
    verdict = results.get(nodes[0])
    if seen and not Ending.of(seen).may_restart:
        return seen
    if verdict is None:
        return seen or NodeLost(f"{nodes[0]}: the node was lost before it gave the result.")
    if seen and len(results) < len(nodes) and verdict.status is AttemptStatus.FAILED:
        return seen
    if verdict.status is AttemptStatus.COMPLETED:
        return None
    if verdict.error is None:
        return Stopped("The job was cancelled.")
    kept = [f"{node}:{path}" for node, result in results.items() for path in result.undelivered]
    note = f" The unsaved checkpoints are kept in {', '.join(kept)}." if kept else ""
    return verdict.error.to_error(suffix=note)


@dataclass(frozen=True)
class FailureEvidence:
    """What the agents, the scheduler and `output` say after an attempt seems to have failed."""

    cancelled: bool = False  # from another terminal, often because of this very fault
    completed: bool = False  # `output` records the attempt as completed
    scheduler_ending: Ending | None = None  # if the scheduler ended the allocation
    scheduler_reason: str = ""
    gone: dict[str, str] = field(default_factory=dict)  # the nodes whose agents ended, and why


def explain_failure(error: NodestageError, evidence: FailureEvidence) -> NodestageError:
    """Return the error to report, which may show that the failure was a cancel or a preemption."""
    if evidence.completed:
        return LeftAlone("The job ended while this flow was not following it.")
    if not isinstance(error, AttemptFailed):
        return error
    if evidence.cancelled:
        return Stopped(f"The job was cancelled. {error}")
    if evidence.scheduler_ending is Ending.CANCELLED:
        return Stopped(evidence.scheduler_reason)
    if evidence.scheduler_ending:
        return Interrupted(evidence.scheduler_reason)
    quoted = error.exit_message if isinstance(error, NodeLost) else ""
    news = [f"{node}: {why}" for node, why in evidence.gone.items() if why != quoted]
    return type(error)("\n".join([str(error), *news[:_MOST_NODES_QUOTED]]), error.signature)
