"""What the flow sees of a run as it goes, over all of its allocations. Times are the flow's own."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator
from dataclasses import dataclass, field

from nodestage.errors import Interrupted, Stopped
from nodestage.protocol.codec import Json
from nodestage.report.result import RunResult
from nodestage.spec import Job
from nodestage.system.redaction import Scrubber

_PHASES = ("probe", "stage", "train", "checkpoint", "clean")


@dataclass(frozen=True)
class Phase:
    node: str
    phase: str
    began: float
    ended: float
    detail: str = ""
    failed: bool = False


@dataclass
class AllocationRecord:
    """One allocation: an attempt, or the staging before one."""

    report: RunResult
    runs_ranks: bool
    holds_gpus: bool
    asked_at: float = field(default_factory=time.time)
    granted_at: float | None = None
    first_step_at: float | None = None  # known only of the built-in trainer
    ended_at: float | None = None
    adopted: bool = False
    attempt: int | None = None  # its number in `output`, once that is claimed
    status: str = "running"
    error: str = ""
    spans: list[Phase] = field(default_factory=list)
    checkpoints: list[tuple[float, str]] = field(default_factory=list)  # when, and the URL
    progress: dict[tuple[str, str | None], Json] = field(default_factory=dict)

    @contextlib.contextmanager
    def timing(self, node: str, step: str, dataset: str = "") -> Generator[None]:
        began, failed = time.time(), True
        try:
            yield
            failed = False
        finally:
            if step in _PHASES:
                self.spans.append(Phase(node, step, began, time.time(), dataset, failed))

    def hear(self, node: str, event: Json) -> None:
        if event["kind"] == "checkpoint":
            self.checkpoints.append((time.time(), event["url"]))
        elif event["kind"] == "progress":
            self.progress[node, event.get("dataset")] = event
            stepping = event["phase"] == "train" and event.get("activity") in (None, "training")
            if stepping and self.first_step_at is None:
                self.first_step_at = time.time()

    def grant(self, adopted: bool) -> None:
        self.granted_at, self.adopted = time.time(), adopted

    def end(self, error: BaseException | None) -> None:
        self.ended_at = time.time()
        if error is None:
            self.status = "completed"
        elif isinstance(error, Stopped) or not isinstance(error, Exception):
            self.status = "cancelled"
        else:
            self.status = "interrupted" if isinstance(error, Interrupted) else "failed"
            self.error = str(error) or repr(error)

    @property
    def trained(self) -> bool:
        return any(span.phase == "train" for span in self.spans)

    def phases(self) -> list[Phase]:
        """The spans, with the wait for the nodes, and the trainer's start apart from its steps."""
        granted_at = self.granted_at or self.ended_at or time.time()
        found = [
            Phase(n.name, "allocate", self.asked_at, granted_at) for n in self.report.job.nodes
        ]
        for span in self.spans:
            began, first = span.began, self.first_step_at
            if span.phase == "train" and first and began < first < span.ended and not self.adopted:
                found.append(Phase(span.node, "start", began, began := first))
            found.append(Phase(span.node, span.phase, began, span.ended, span.detail, span.failed))
        return found


@dataclass
class RunRecord:
    job: Job
    legs: list[AllocationRecord] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list, repr=False)
    stored: Json = field(default_factory=dict)  # what `output` held at the last look
    report_url: str | None = None

    @property
    def attempt(self) -> int | None:
        """The newest that this run made, or followed."""
        return max((leg.attempt for leg in self.legs if leg.attempt), default=None)

    @property
    def metrics(self) -> list[Json]:
        return list(self.stored.get("metrics", []))

    def scrub(self, text: str) -> str:
        """Fit to show: with no secret, and no byte that is not text."""
        return Scrubber(self.secrets).text(text).encode(errors="backslashreplace").decode()
