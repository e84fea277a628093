"""What the flows pass from task to task: an allocation's nodes, singly and as a gang.

A per-node task takes a `GangNode` and returns it. Prefect draws an edge from the task that last
returned an object to each task that is given it, so every node's tasks form a chain.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TypeVar

from prefect import get_run_logger
from prefect.futures import PrefectFuture, as_completed

from nodestage.control import lifecycle
from nodestage.control.allocation import Allocation
from nodestage.control.lifecycle import TrainingState
from nodestage.control.plan import Plan
from nodestage.errors import NodeLost, NodestageError, TransientError
from nodestage.protocol.attempt import NodeResult, Rendezvous, StopKind
from nodestage.protocol.events import (
    CheckpointCommitted,
    Event,
    Notice,
    RankOutput,
    StagingProgress,
    TrainingProgress,
)
from nodestage.protocol.steps import Step
from nodestage.report.observer import observer
from nodestage.report.record import AllocationRecord, RunRecord
from nodestage.report.result import RunResult
from nodestage.system.deadline import Interval
from nodestage.tasks.announce import announce_checkpoint
from nodestage.tasks.log import log, say, show
from nodestage.tasks.rank_output import RankOutputLog, round_s

R = TypeVar("R")

_LOG_PROGRESS_EVERY_S = 30.0


class Gang:
    """The nodes of one allocation, and what their tasks have found so far."""

    def __init__(self, plan: Plan, run: RunRecord) -> None:
        self.plan = plan
        self.allocation = Allocation(plan)
        self.result = RunResult(plan.request.job)
        self.run = run
        self.record = AllocationRecord(
            self.result, plan.request.runs_ranks, plan.request.wants_gpus
        )
        self.nodes: list[GangNode] = []  # once they are granted
        self.node_results: dict[str, NodeResult] = {}
        self.followed = TrainingState.NOT_STARTED  # by this gang's own tasks
        run.secrets += plan.request.secrets.values()
        run.allocations.append(self.record)

    def follow(self, rendezvous: Rendezvous) -> None:
        """Take note of the attempt that the nodes have begun."""
        resume = rendezvous.resume
        self.record.attempt = rendezvous.attempt
        self.record.saved_at = resume.commit.written_ns / 1e9 if resume else 0.0
        self.followed, self.allocation.adopted_training = TrainingState.RUNNING, False

    def follow_restart(self, error: NodestageError, rendezvous: Rendezvous) -> None:
        """End a failed attempt's record, and begin that of the next on the same nodes."""
        self.record.end(error)
        self.record = AllocationRecord(self.result, True, self.record.holds_gpus, in_place=True)
        self.record.grant(adopted=False)
        self.run.allocations.append(self.record)
        self.node_results = {}
        self.follow(rendezvous)

    @property
    def training(self) -> TrainingState:
        return TrainingState.ADOPTED if self.allocation.adopted_training else self.followed

    @property
    def reachable(self) -> list[GangNode]:
        names = set(self.allocation.reachable)
        return [node for node in self.nodes if node.name in names]

    @property
    def dataset_names(self) -> str:
        """The datasets' names as one text, for the names of tasks."""
        return ", ".join(self.result.job.datasets) or "nothing"

    def all_or_none(self, futures: Sequence[PrefectFuture[R]]) -> list[R]:
        """Return the results of one task for each node. If one fails, the others are stopped."""
        for future in as_completed(list(futures)):
            outcome = future.result(raise_on_failure=False)
            if isinstance(outcome, BaseException) and lifecycle.stops_other_nodes(
                outcome, self.training
            ):
                self.allocation.stop(StopKind.ABORT)
        return results_of(futures)


def results_of(futures: Sequence[PrefectFuture[R]]) -> list[R]:
    """Wait for all, and return their results. If any failed, raise the likeliest cause."""
    outcomes = [future.result(raise_on_failure=False) for future in as_completed(list(futures))]
    if failures := [each for each in outcomes if isinstance(each, BaseException)]:
        raise lifecycle.likeliest_cause(failures)
    return [future.result() for future in futures]


class GangNode:
    """One node of a gang."""

    def __init__(self, gang: Gang, name: str) -> None:
        self.gang = gang
        self.name = name
        self._progress_line = Interval(_LOG_PROGRESS_EVERY_S, at_once=False)
        nodes = gang.allocation.nodes
        self._rank_output = RankOutputLog(log, round_s(nodes.index(name), len(nodes)))

    def __str__(self) -> str:
        return self.name

    def ask(self, step: Step[R]) -> R:
        """Have the node's agent do a step, and log its events meanwhile. Call it in a task."""
        try:
            with self.gang.record.timed(self.name, step):
                return self.gang.allocation.ask(self.name, step, self._on_event)
        except (TransientError, NodeLost) as error:
            show(str(error), warning=True)
            raise
        finally:
            self._rank_output.flush()

    def _on_event(self, event: Event) -> None:
        self.gang.record.add_event(self.name, event)
        match event:
            case RankOutput():
                lines = [f"[{self} rank {event.rank}] {line}" for line in event.lines]
                self._rank_output.add(lines)
                show("\n".join(lines))
            case Notice():
                say(f"{self}: {event.text}", event.warning)
            case CheckpointCommitted():
                self.gang.result.checkpoint = event.url
                say(f"checkpoint committed: {event.url}")
                announce_checkpoint(self.gang.run, event)
            case StagingProgress() | TrainingProgress():
                with contextlib.suppress(Exception):  # as in `say`
                    self._show_progress(event)

    def _show_progress(self, event: StagingProgress | TrainingProgress) -> None:
        observer().progress(self.name, event)
        if self._progress_line.due():
            what = event.dataset if isinstance(event, StagingProgress) else "training"
            percent = 100 * event.done / max(event.total, 1)
            get_run_logger().info("%s: %s is %.0f%% done", self.name, what, percent)
