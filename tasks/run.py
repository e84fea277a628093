"""One attempt as the tasks see it: its allocation, its result and its log."""

from __future__ import annotations

import logging
import time
from typing import Any, TypeVar

from prefect import Task, get_run_logger
from prefect.futures import as_completed

from nodestage.control.allocation import Allocation
from nodestage.control.plan import Plan
from nodestage.errors import Interrupted, NodeLost, Stopped, TransientError, Unreachable
from nodestage.protocol.attempt import StopKind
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
from nodestage.report.result import RunResult
from nodestage.tasks.policy import interruptible, with_retries
from nodestage.tasks.recording import join_record

R = TypeVar("R")

_LOG_PROGRESS_EVERY_S = 30.0


def say(text: str, warning: bool = False) -> None:
    get_run_logger().log(logging.WARNING if warning else logging.INFO, "%s", text)
    observer().line(text, warning)


def _unlikeliness(error: BaseException) -> tuple[bool, ...]:
    return isinstance(error, Stopped), not isinstance(error, NodeLost | Interrupted)


class Run:
    def __init__(self, plan: Plan) -> None:
        self.allocation = Allocation(plan)
        self.result = RunResult(plan.request.job)
        self.record, self.allocation_record = join_record(plan, self.result)
        self.training_began = self.ranks_ended = False
        self.committed: str | None = None  # the newest checkpoint that this attempt made
        self._retries = plan.job.io_retries
        self._progress_logged_at: dict[str, float] = {}

    @property
    def datasets(self) -> str:
        """For the names of tasks."""
        return ", ".join(self.result.job.datasets) or "nothing"

    @property
    def lead(self) -> str:
        return self.allocation.nodes[0]

    def once(self, io: Task[..., Any], *args: Any) -> Any:
        """Run a task in the flow's own thread."""
        with interruptible():
            return with_retries(io, self._retries)(self, *args)

    def on_each_node(self, io: Task[..., Any], *args: Any, together: bool = True) -> dict[str, Any]:
        """Run a task per node, side by side, and wait for all. Raises the likeliest cause.

        With `together`, one node's failure stops the others.
        """
        io = with_retries(io, self._retries)
        nodes = self.allocation.reachable
        futures = {node: io.submit(self, node, *args) for node in nodes}
        failures: list[BaseException] = []
        for future in as_completed(list(futures.values())):
            if isinstance(outcome := future.result(raise_on_failure=False), BaseException):
                failures.append(outcome)
                if together and not (self.training_began and isinstance(outcome, Unreachable)):
                    self.allocation.stop(StopKind.ABORT)
        if failures:
            raise min(failures, key=_unlikeliness)
        return {node: future.result() for node, future in futures.items()}

    def ask(self, node: str, step: Step[R]) -> R:
        """From within a task: have the agent do a step, and log what it says meanwhile."""
        try:
            with self.allocation_record.timed(node, step):
                return self.allocation.ask(node, step, lambda event: self._hear(node, event))
        except (TransientError, NodeLost) as error:
            observer().line(str(error), warning=True)  # Prefect logs it by itself
            raise

    def _hear(self, node: str, event: Event) -> None:
        self.allocation_record.add_event(node, event)
        match event:
            case RankOutput():
                say("\n".join(f"[{node} rank {event.rank}] {line}" for line in event.lines))
            case Notice():
                say(f"{node}: {event.text}", event.warning)
            case CheckpointCommitted():
                self.result.checkpoint = self.committed = event.url
                say(f"checkpoint committed: {event.url}")
            case StagingProgress() | TrainingProgress():
                observer().progress(node, event)
                now = time.monotonic()
                if now - self._progress_logged_at.setdefault(node, now) > _LOG_PROGRESS_EVERY_S:
                    self._progress_logged_at[node] = now
                    what = event.dataset if isinstance(event, StagingProgress) else "training"
                    done = event.done / max(event.total, 1)
                    get_run_logger().info("%s: %s is %.0f%% done", node, what, 100 * done)
