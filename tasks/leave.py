"""Leaving an allocation, however the run ends. `control/lifecycle.py` decides how."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from dataclasses import replace

from prefect import get_client
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run

from nodestage.control.lifecycle import Action, Trigger, decide_exit, explain_failure
from nodestage.control.records import is_recorded_as_completed
from nodestage.errors import NodestageError, Unreachable
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.steps import WriteReport
from nodestage.report.observer import observer
from nodestage.tasks.clean import clean_node
from nodestage.tasks.deliver import deliver
from nodestage.tasks.gang import Gang, results_of
from nodestage.tasks.log import say
from nodestage.tasks.policy import interruptible
from nodestage.tasks.recording import outlast_a_kill
from nodestage.tasks.report import write_report


@contextlib.contextmanager
def cleaned_up(
    gang: Gang, restart_follows: Callable[[NodestageError], bool] = lambda error: False
) -> Generator[Gang]:
    """Clean each node, write the report and release the allocation when the block ends.

    That is also done after a failure or a cancel. But when it is the flow that fails or is moved,
    healthy training is left to go on, and a rerun adopts it.
    """
    observer().began(gang.result)
    drop = gang.plan.request.job.training is not None
    try:
        with interruptible():
            yield gang
    except BaseException as caught:
        decision = decide_exit(_trigger(caught), gang.training, bool(gang.allocation.lost))
        if decision.reason:
            say(decision.reason, warning=decision.action is Action.DETACH)
        if decision.action is Action.DETACH:
            gang.allocation.detach()
            if isinstance(caught, Unreachable):  # no restart: the attempt has not failed
                raise NodestageError(str(caught)) from None
            raise
        if decision.action is Action.ABORT and isinstance(caught, NodestageError):
            gang.allocation.stop(StopKind.ABORT)
            error = _explained(gang, caught)
            _clean_up(gang, drop and not restart_follows(error), error)
            raise error from caught.__cause__
        if decision.action is Action.CANCEL:
            gang.allocation.stop(StopKind.CANCEL)
            if isinstance(caught, TerminationSignal) and gang.record.attempt:
                outlast_a_kill(gang.allocation)
        _clean_up(gang, drop, caught)
        raise
    _clean_up(gang, drop, None)


def _trigger(caught: BaseException) -> Trigger:
    match caught:
        case KeyboardInterrupt():
            return Trigger.CANCEL
        case TerminationSignal():
            return Trigger.CANCEL if _is_being_cancelled() else Trigger.SHUTDOWN
        case Unreachable():
            return Trigger.UNREACHABLE
        case NodestageError():
            return Trigger.FAILURE
    return Trigger.CRASH


def _is_being_cancelled() -> bool:
    """Ask the server. A worker sends the same signal to cancel a run and to shut down."""
    with contextlib.suppress(Exception), get_client(sync_client=True) as client:
        for id_ in {flow_run.id, flow_run.root_flow_run_id} - {None}:
            state = client.read_flow_run(id_).state
            if state and (state.is_cancelling() or state.is_cancelled()):
                return True
    return False


def _explained(gang: Gang, error: NodestageError) -> NodestageError:
    evidence, attempt = gang.allocation.evidence_on(error), gang.record.attempt
    # Once `sweep` has released the allocation, only `output` tells a completion from a cancel.
    if attempt and not gang.allocation.reachable:
        evidence = replace(evidence, completed=is_recorded_as_completed(gang.plan.job, attempt))
    return explain_failure(error, evidence)


def _clean_up(gang: Gang, drop: bool, ending: BaseException | None) -> None:
    allocation = gang.allocation
    try:
        if allocation.is_open:
            with _or_else_sweep("clean-up is incomplete"):
                results_of(clean_node.map(gang.reachable, drop))
                if _may_stand_in_for_lost_nodes(gang):  # now: these nodes may not be had again
                    deliver(gang.reachable, insist=False)
        gang.record.end(ending)
        # Only a run that has had `output` for its own may write there.
        had_output = gang.record.attempt or (ending and gang.run.attempt)
        if had_output and allocation.is_open and allocation.knows(WriteReport):
            write_report(gang, gang.reachable)
    except BaseException:
        allocation.detach()  # a second Ctrl-C: the agents end by themselves
        raise
    with _or_else_sweep("the allocation is not wholly released"):
        allocation.release()


def _may_stand_in_for_lost_nodes(gang: Gang) -> bool:
    training = gang.plan.request.job.training
    has_replicas = bool(training and training.extra_copies and gang.record.attempt)
    return has_replicas and 0 < len(gang.reachable) < len(gang.nodes)


@contextlib.contextmanager
def _or_else_sweep(what: str) -> Generator[None]:
    try:
        yield
    except NodestageError as error:
        say(f"{what}, and `nodestage sweep` will finish it. {error}", warning=True)
