"""The record of a run, over all of its allocations, that the report and the artifacts show.

Its times are from the flow's clock, and not the nodes'.
"""

from __future__ import annotations

import contextlib
import enum
import math
import time
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

from nodestage.protocol import steps
from nodestage.protocol.curves import Curves, GpuUse
from nodestage.protocol.endings import AttemptStatus, Ending
from nodestage.protocol.events import CheckpointCommitted, Event, StagingProgress, TrainingProgress
from nodestage.protocol.history import EpochMetrics, OutputHistory
from nodestage.protocol.setup import Setup
from nodestage.report.earlier import EarlierResult
from nodestage.report.result import RunResult
from nodestage.spec import Job
from nodestage.system.redaction import Scrubber

_GPU_SAMPLES_S = 30  # every node looks at least this often


class Phase(enum.Enum):
    ALLOCATE = "allocate"
    PROBE = "probe"
    STAGE = "stage"
    RESTORE = "restore"  # from the claim to the ranks' launch
    START = "start"  # from the ranks' launch to the built-in trainer's first step
    TRAIN = "train"
    CHECKPOINT = "checkpoint"
    CLEAN = "clean"
    LOST = "lost"  # only in sums: training after the checkpoint that the job went on from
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
class GpuSamples:
    """All nodes' looks at their GPUs within a few seconds."""

    count: int = 0
    total_utilisation: float = 0.0
    least_utilisation: float = 1.0
    most_memory: float | None = None

    def add(self, use: GpuUse) -> None:
        if use.utilisation is not None:
            self.count += 1
            self.total_utilisation += use.utilisation
            self.least_utilisation = min(self.least_utilisation, use.utilisation)
        if use.memory is not None:
            self.most_memory = max(self.most_memory or 0, use.memory)


@dataclass
class AllocationRecord:
    """What happened in one attempt, or in an allocation that only stages."""

    result: RunResult
    runs_ranks: bool
    holds_gpus: bool
    asked_at: float = field(default_factory=time.time)
    granted_at: float | None = None
    first_step_at: float | None = None  # known only of the built-in trainer
    ended_at: float | None = None
    adopted: bool = False
    in_place: bool = False  # it follows another attempt in the same allocation
    saved_at: float | None = None  # when the checkpoint that it resumes from was; 0 for none
    ran_s: dict[str, float] = field(default_factory=dict)  # how long each node's ranks did
    save_s: float | None = None
    attempt: int | None = None  # its number in `output`, once that is claimed
    status: AttemptStatus | None = None  # None while it runs
    error: str = ""
    spans: list[PhaseSpan] = field(default_factory=list)
    checkpoints: list[tuple[float, str]] = field(default_factory=list)  # when, and the URL
    staging: dict[tuple[str, str], StagingProgress] = field(default_factory=dict)  # node, dataset
    training: TrainingProgress | None = None
    curves: Curves = field(default_factory=Curves)
    gpus: dict[int, GpuSamples] = field(default_factory=dict)  # by the second at which they begin
    under_way: dict[str, PhaseSpan] = field(default_factory=dict)  # by node, with no end yet

    @contextlib.contextmanager
    def timed(self, node: str, step: steps.Step[Any]) -> Generator[None]:
        """Record the block as a span, if the step is one that the timeline shows."""
        if phase := _PHASE_OF_STEP.get(type(step)):
            dataset = step.dataset if isinstance(step, steps.Stage) else ""
            self.under_way[node] = PhaseSpan(node, phase, time.time(), 0, dataset)
        failed = True
        try:
            yield
            failed = False
        finally:
            if phase:
                self._end_span(node, failed)

    def _end_span(self, node: str, failed: bool) -> None:
        if span := self.under_way.pop(node, None):
            self.spans.append(replace(span, ended=time.time(), failed=failed))

    def add_event(self, node: str, event: Event) -> None:
        match event:
            case Curves():
                self.curves = event
            case GpuUse():
                second = int(time.time()) // _GPU_SAMPLES_S * _GPU_SAMPLES_S
                self.gpus.setdefault(second, GpuSamples()).add(event)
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
        for node in list(self.under_way):
            self._end_span(node, failed=False)
        self.ended_at, self.status = time.time(), Ending.of(error).status
        if self.status in (AttemptStatus.FAILED, AttemptStatus.INTERRUPTED):
            self.error = str(error) or repr(error)

    @property
    def trained(self) -> bool:
        return any(span.phase is Phase.TRAIN for span in self.spans)

    def timeline(self) -> list[PhaseSpan]:
        """Return the spans, with the wait for the nodes, the restore and the trainer's start."""
        granted_at = self.granted_at or self.ended_at or time.time()
        nodes = [] if self.in_place else self.result.job.nodes
        found = [PhaseSpan(node.name, Phase.ALLOCATE, self.asked_at, granted_at) for node in nodes]
        for span in self.spans:
            launch = span.ended - self.ran_s.get(span.node, math.inf) if self.saved_at else 0
            first = 0 if self.adopted else self.first_step_at or 0
            for phase, at in ((Phase.RESTORE, launch), (Phase.START, first)):
                if span.phase is Phase.TRAIN and span.began < at < span.ended:
                    found.append(PhaseSpan(span.node, phase, span.began, at))
                    span = replace(span, began=at)
            found.append(span)
        return found


@dataclass
class RunRecord:
    job: Job
    allocations: list[AllocationRecord] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list, repr=False)
    history: OutputHistory = field(default_factory=OutputHistory)  # as last read
    report_url: str | None = None
    setup: Setup | None = None  # what it would train with

    @property
    def attempt(self) -> int | None:
        """The newest attempt that this run made or followed."""
        return max((each.attempt for each in self.allocations if each.attempt), default=None)

    @property
    def earlier(self) -> EarlierResult | None:
        return self.allocations[-1].result.earlier if self.allocations else None

    @property
    def curves(self) -> Curves:
        """The newest: from the ranks while they run, and else from `output`."""
        found = (each.curves for each in reversed(self.allocations) if each.curves.series)
        return next(found, self.history.curves)

    def kept_until(self, attempt: AllocationRecord) -> float:
        """Return the time up to which an attempt's training counts for the job, by its nodes."""
        index = next(n for n, each in enumerate(self.allocations) if each is attempt)
        later = [e.saved_at for e in self.allocations[index + 1 :] if e.saved_at is not None]
        if self.allocations[-1].status is not AttemptStatus.COMPLETED and self.history.attempts:
            later.append(
                max((e.written_at or math.inf for e in self.history.checkpoints), default=0)
            )
        return min(later, default=math.inf)

    @property
    def last_epoch(self) -> EpochMetrics:
        return self.history.metrics[-1] if self.history.metrics else EpochMetrics()

    def scrub(self, text: str) -> str:
        """Mask the secrets in the text, and escape what cannot be encoded."""
        return Scrubber(self.secrets).text(text).encode(errors="backslashreplace").decode()
