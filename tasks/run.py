"""One attempt as the tasks see it: its allocation, its report and its log."""

from __future__ import annotations

import logging
import time
from typing import Any

from prefect import Task, get_run_logger
from prefect.futures import as_completed

from nodestage.control.allocation import Allocation
from nodestage.control.plan import Plan
from nodestage.errors import Interrupted, NodeLost, Stopped, TransientError, Unreachable
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.codec import Json
from nodestage.report.observer import observer
from nodestage.report.result import RunResult
from nodestage.tasks.policy import interruptible, with_retries
from nodestage.tasks.recording import join_story

_LOG_PROGRESS_EVERY_S = 30.0


def say(text: str, warning: bool = False) -> None:
    get_run_logger().log(logging.WARNING if warning else logging.INFO, "%s", text)
    observer().line(text, warning)


def _unlikeliness(error: BaseException) -> tuple[bool, ...]:
    return isinstance(error, Stopped), not isinstance(error, NodeLost | Interrupted)


class Run:
    def __init__(self, plan: Plan) -> None:
        self.allocation = Allocation(plan)
        self.report = RunResult(plan.request.job)
        self.story, self.leg = join_story(plan, self.report)
        self.training_began = self.ranks_ended = False
        self.committed: str | None = None  # the newest checkpoint that this attempt made
        self._retries = plan.job.io_retries
        self._progress_logged_at: dict[str, float] = {}

    @property
    def datasets(self) -> str:
        """For the names of tasks."""
        return ", ".join(self.report.job.datasets) or "nothing"

    @property
    def lead(self) -> str:
        return self.allocation.nodes[0]

    def agents_know(self, step: str) -> bool:
        """Adopted agents may be an earlier release's, and would never answer a newer step."""
        return True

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

    def call(self, node: str, step: str, **args: Any) -> Any:
        """From within a task: have the agent do a step, and log what it says meanwhile."""
        try:
            with self.leg.timing(node, step, args.get("dataset", "")):
                return self.allocation.call(node, step, lambda e: self._hear(node, e), **args)
        except (TransientError, NodeLost) as error:
            observer().line(str(error), warning=True)  # Prefect logs it by itself
            raise

    def _hear(self, node: str, event: Json) -> None:
        self.leg.hear(node, event)
        if event["kind"] == "log":
            say("\n".join(f"[{node} rank {event['rank']}] {line}" for line in event["lines"]))
        elif event["kind"] == "notice":
            say(f"{node}: {event['text']}", event["warning"])
        elif event["kind"] == "checkpoint":
            self.report.checkpoint = self.committed = event["url"]
            say(f"checkpoint committed: {event['url']}")
        elif event["kind"] == "progress":
            observer().progress(node, event)
            now = time.monotonic()
            if now - self._progress_logged_at.setdefault(node, now) > _LOG_PROGRESS_EVERY_S:
                self._progress_logged_at[node] = now
                what = event.get("dataset", "training")
                share = event["done"] / max(event["total"], 1)
                get_run_logger().info("%s: %s is %.0f%% done", node, what, 100 * share)
