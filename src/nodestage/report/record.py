"""The record of a run, over all of its allocations, that the report and the artifacts show.

Its times are from the flow's clock, and not the nodes'.
"""

from __future__ import annotations

import contextlib
import enum
import time
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

from nodestage.protocol import steps
from nodestage.protocol.endings import AttemptStatus, Ending
from nodestage.protocol.events import CheckpointCommitted, Event, StagingProgress, TrainingProgress
from nodestage.protocol.history import EpochMetrics, OutputHistory
from nodestage.report.result import RunResult
from nodestage.spec import Job
from nodestage.system.redaction import Scrubber


class Phase(enum.Enum):
    ALLOCATE = "allocate"
    PROBE = "probe"
    STAGE = "stage"
    START = "start"  # from the ranks' launch to the built-in trainer's first step
    TRAIN = "train"
    CHECKPOINT = "checkpoint"
    CLEAN = "clean"
    IDLE = "idle"  # only in sums: whatever is not counted under another phase


_PHASE_OF_STEP: dict[type[steps.Step[Any]], Phase] = {
    steps.Probe: Phase.PROBE,
    steps.Stage: Phase.STAGE,
    steps.StageAll: Phase.STAGE,
    steps.RunRanks: Phase.TRAIN,
    steps.AwaitResult: Phase.CHECKPOINT,
    steps.Clean: Phase.CLEAN,
}


@dataclass(frozen=True)
class PhaseSpan:
    """The time that one node spent in one phase."""

    node: str
    phase: Phase
    began: float
    ended: float
    detail: str = ""
    failed: bool = False


@dataclass
class AllocationRecord:
    """What happened in one allocation: an attempt, or the staging before one."""

    result: RunResult
    runs_ranks: bool
    holds_gpus: bool
    asked_at: float = field(default_factory=time.time)
    granted_at: float | None = None
    first_step_at: float | None = None  # known only of the built-in trainer
    ended_at: float | None = None
    adopted: bool = False
    attempt: int | None = None  # its number in `output`, once that is claimed
    status: AttemptStatus | None = None  # None while it runs
    error: str = ""
    spans: list[PhaseSpan] = field(default_factory=list)
    checkpoints: list[tuple[float, str]] = field(default_factory=list)  # when, and the URL
    staging: dict[tuple[str, str], StagingProgress] = field(default_factory=dict)  # node, dataset
    training: TrainingProgress | None = None

    @contextlib.contextmanager
    def timed(self, node: str, step: steps.Step[Any]) -> Generator[None]:
        """Record the block as a span, if the step is one that the timeline shows."""
        began, failed = time.time(), True
        try:
            yield
            failed = False
        finally:
            if phase := _PHASE_OF_STEP.get(type(step)):
                dataset = step.dataset if isinstance(step, steps.Stage) else ""
                self.spans.append(PhaseSpan(node, phase, began, time.time(), dataset, failed))

    def add_event(self, node: str, event: Event) -> None:
        match event:
            case CheckpointCommitted():
                self.checkpoints.append((time.time(), event.url))
            case StagingProgress():
                self.staging[node, event.dataset] = event
            case TrainingProgress():
                self.training = event
                if event.stepping and self.first_step_at is None:
                    self.first_step_at = time.time()

    def grant(self, adopted: bool) -> None:
        self.granted_at, self.adopted = time.time(), adopted

    def end(self, error: BaseException | None) -> None:
        self.ended_at, self.status = time.time(), Ending.of(error).status
        if self.status in (AttemptStatus.FAILED, AttemptStatus.INTERRUPTED):
            self.error = str(error) or repr(error)

    @property
    def trained(self) -> bool:
        return any(span.phase is Phase.TRAIN for span in self.spans)

    def timeline(self) -> list[PhaseSpan]:
        """Return the spans, with the wait for the nodes added and the trainer's start split off."""
        granted_at = self.granted_at or self.ended_at or time.time()
        nodes = self.result.job.nodes
        found = [PhaseSpan(node.name, Phase.ALLOCATE, self.asked_at, granted_at) for node in nodes]
        first = None if self.adopted else self.first_step_at
        for span in self.spans:
            if span.phase is Phase.TRAIN and first and span.began < first < span.ended:
                found.append(PhaseSpan(span.node, Phase.START, span.began, first))
                found.append(replace(span, began=first))
            else:
                found.append(span)
        return found


@dataclass
class RunRecord:
    job: Job
    allocations: list[AllocationRecord] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list, repr=False)
    history: OutputHistory = field(default_factory=OutputHistory)  # as last read
    report_url: str | None = None

    @property
    def attempt(self) -> int | None:
        """The newest attempt that this run made or followed."""
        return max((each.attempt for each in self.allocations if each.attempt), default=None)

    @property
    def last_epoch(self) -> EpochMetrics:
        return self.history.metrics[-1] if self.history.metrics else EpochMetrics()

    def scrub(self, text: str) -> str:
        """Mask the secrets in the text, and escape what cannot be encoded."""
        return Scrubber(self.secrets).text(text).encode(errors="backslashreplace").decode()
