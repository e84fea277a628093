"""How an attempt ended, and why. Nothing else on the nodes decides that."""

from __future__ import annotations

from dataclasses import dataclass, field

from nodestage.errors import AttemptFailed, Interrupted, NodestageError, ResumeFailed
from nodestage.node.attempt.node_states import NodeStates
from nodestage.node.checkpoints.fallback import Blame
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.endings import Ending
from nodestage.protocol.stack_report import describe_stacks, hang_places
from nodestage.system.units import format_seconds


@dataclass(frozen=True)
class AttemptFacts:
    """What is known of an attempt once it is over."""

    nodes: NodeStates
    started: bool = False  # the ranks were told to
    asked_to_save: bool = False  # a cancel or an interruption came before any failure
    stop_request: StopKind | None = None  # the coordinator's own
    hung_for_s: float | None = None
    fault: NodestageError | None = None  # the coordinator's, such as being superseded
    upload_error: str = ""  # why a checkpoint's upload was given up
    blame: Blame = field(default_factory=Blame)  # of the checkpoint that was resumed from
    record_error: NodestageError | None = None  # why the result could not be stored


@dataclass(frozen=True)
class Verdict:
    ending: Ending
    error: NodestageError | None = None  # the reason, unless it completed or was cancelled


def judge(facts: AttemptFacts) -> Verdict:
    """Return the attempt's verdict. An end that could not be recorded is always a failure."""
    error = _cause(facts) or facts.record_error
    if error is None and facts.asked_to_save:
        return Verdict(Ending.CANCELLED)
    ending = Ending.of(error)
    if facts.record_error:
        ending = Ending.FAILED if ending.may_restart else Ending.FATAL
    return Verdict(ending, error)


def _cause(facts: AttemptFacts) -> NodestageError | None:
    """Pick the one error that explains the rest. Ranks may die as they like once asked to stop."""
    nodes, stopping = facts.nodes, facts.asked_to_save
    unsaved = facts.upload_error and f"A checkpoint could not be saved. {facts.upload_error}"
    if facts.fault:
        return facts.fault
    if not unsaved and (interruption := _interruption(facts)):
        return interruption
    if nodes.lost and (facts.started or not stopping):
        names = ", ".join(sorted(nodes.lost))
        message = f"{names}: the node was lost. Check that it is up and can be reached."
        return AttemptFailed(f"{message} {unsaved}".strip(), f"lost {names}")
    if facts.hung_for_s is not None and not stopping:
        finding, stacks = describe_stacks(nodes.stacks)
        message = (
            f"The job hung: it made no progress for {format_seconds(facts.hung_for_s)}. {finding} "
            f"If a step may take so long, raise `train.hang_timeout`.\n{stacks}\n{unsaved}"
        )
        return AttemptFailed(message.strip(), "; ".join(["hung", *hang_places(nodes.stacks)]))
    if (first := nodes.first_failure) and not stopping:
        node, failure = first
        message = "\n".join(
            filter(None, [f"{node}: {failure.message}", facts.blame.remark, unsaved])
        )
        if facts.blame.falls_back:
            return ResumeFailed(message, failure.signature)
        if failure.restartable:
            return AttemptFailed(message, failure.signature)
        return NodestageError(message)
    if unsaved:
        return NodestageError(unsaved)
    if not stopping and not nodes.all_succeeded:
        return AttemptFailed("The attempt was given up before its ranks had finished.")
    return None


def _interruption(facts: AttemptFacts) -> Interrupted | None:
    """Return the scheduler's reason, unless the user cancelled too or the work was done first."""
    states = facts.nodes.joined
    cancelled = StopKind.CANCEL in (facts.stop_request, *(state.stop_request for state in states))
    if cancelled or (facts.nodes.all_succeeded and not facts.asked_to_save):
        return None
    found = (state for state in states if state.interruption)
    return next((Interrupted(f"{state.node}: {state.interruption}.") for state in found), None)
