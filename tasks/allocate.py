"""Getting the nodes, and giving them back however the run ends."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

from prefect import get_client
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run

from nodestage.control.cache_affinity import prefer_warm_nodes
from nodestage.control.plan import Plan
from nodestage.control.records import open_output
from nodestage.errors import LeftAlone, NodeLost, NodestageError, TransientError, Unreachable
from nodestage.protocol import steps
from nodestage.protocol.attempt import StopKind
from nodestage.report.observer import WaitingNews, observer
from nodestage.report.result import RunResult
from nodestage.system.parallel import within
from nodestage.tasks.clean import clean_node
from nodestage.tasks.policy import io_task
from nodestage.tasks.report import write_report
from nodestage.tasks.restarts import Restarts
from nodestage.tasks.run import Run, say

_ANSWER_S = 10.0


@io_task("choose nodes")
def survey_nodes(plan: Plan) -> Plan:
    plan = prefer_warm_nodes(plan)
    if plan.request.warm:
        say(f"preferring the nodes with cached data: {', '.join(plan.request.warm)}")
    return plan


def choose_nodes(plan: Plan) -> Plan:
    return survey_nodes(plan) if plan.cluster.layout.has_choice else plan


@io_task("allocate")
def allocate(run: Run) -> None:
    try:
        run.allocation.open(WaitingNews(say))
    except (TransientError, NodeLost) as error:
        observer().line(str(error), warning=True)  # now, and not after retries and the clean-up
        raise
    run.result.place_on(run.allocation.nodes)
    run.allocation_record.grant(run.allocation.adopted)
    if run.allocation.adopted:
        say("this job is already running; following it")


@contextlib.contextmanager
def allocated(
    plan: Plan, restarts: Restarts | None = None, staged: RunResult | None = None
) -> Generator[Run]:
    """Clean every node after success, failure and cancel.

    When it is the orchestrator that is failing or being moved, healthy training is left to go on:
    the agents finish and clean up by themselves, and a rerun adopts them.
    """
    run = Run(plan)
    run.result.staged_before = staged
    observer().began(run.result)
    drop = plan.request.job.training is not None
    try:
        run.once(allocate)
        yield run
    except (KeyboardInterrupt, TerminationSignal) as signal:
        if isinstance(signal, TerminationSignal) and _may_train(run) and not _being_cancelled():
            _leave_running(run)
            raise
        say("cancelling" + ("; asking for a checkpoint first" if _may_train(run) else ""))
        run.allocation.stop(StopKind.CANCEL)
        _clean_up(run, drop, signal)
        raise
    except NodestageError as caught:
        if run.allocation.adopted_training and not run.allocation.lost:
            _leave_running(run)
            raise
        if isinstance(caught, Unreachable) and run.training_began and not run.ranks_ended:
            _leave_running(run)
            raise NodestageError(str(caught)) from None
        run.allocation.stop(StopKind.ABORT)
        error = run.allocation.explain(caught)
        if not run.allocation.reachable and _completed_alone(run):
            error = LeftAlone("The job ended while this flow was not following it.")
        if restarts:
            restarts.checkpoint = run.committed or restarts.checkpoint
        _clean_up(run, drop and not (restarts and restarts.allows(error)), error)
        raise error from caught.__cause__
    except BaseException as unforeseen:
        _leave_running(run) if _may_train(run) else _clean_up(run, drop, unforeseen)
        raise
    _clean_up(run, drop, None)


def _may_train(run: Run) -> bool:
    return run.training_began or run.allocation.adopted_training


def _completed_alone(run: Run) -> bool:
    """Once `sweep` has released its allocation, only `output` tells that from a cancel."""
    job, attempt = run.allocation.plan.job, run.allocation_record.attempt
    if not attempt:
        return False
    try:
        result = within(_ANSWER_S, lambda: open_output(job).result(attempt), "`output`")
    except NodestageError:
        return False
    return result is not None and result.status == "completed"


def _being_cancelled() -> bool:
    """A worker sends the same signal to cancel a run and to shut down. The server knows which."""
    with contextlib.suppress(Exception), get_client(sync_client=True) as client:
        for id_ in {flow_run.id, flow_run.root_flow_run_id} - {None}:
            state = client.read_flow_run(id_).state
            if state and (state.is_cancelling() or state.is_cancelled()):
                return True
    return False


def _leave_running(run: Run) -> None:
    run.allocation.detach()
    say("training goes on; run the job again to follow it, or `nodestage cancel` it", True)


def _clean_nodes(run: Run, drop: bool) -> None:
    try:
        run.on_each_node(clean_node, drop, together=False)
    except NodestageError as error:
        say(f"clean-up is incomplete, and `nodestage sweep` will finish it. {error}", True)


def _clean_up(run: Run, drop: bool, ending: BaseException | None) -> None:
    try:
        if run.allocation.is_open:
            _clean_nodes(run, drop)
        run.allocation_record.end(ending)
        # Only a run that has had `output` for its own may write there.
        had_output = run.allocation_record.attempt or (ending and run.record.attempt)
        if had_output and run.allocation.is_open and run.allocation.knows(steps.WriteReport):
            run.once(write_report)
    except BaseException:
        run.allocation.detach()  # a second Ctrl-C: the agents end by themselves
        raise
    try:
        run.allocation.release()
    except NodestageError as error:
        say(
            f"the allocation is not wholly released, and `nodestage sweep` will do it. {error}",
            True,
        )
