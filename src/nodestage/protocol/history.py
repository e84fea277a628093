"""What the report shows of `output`. A node reads it, because the flow may have no access there."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from nodestage.protocol.curves import Curves
from nodestage.protocol.data_summary import SampleSheet
from nodestage.protocol.endings import AttemptStatus


@dataclass(frozen=True)
class ReportedSpeed:
    rank: int
    node: str
    images_per_s: float
    step_ms: float
    step_ms_p95: float
    data_wait: float  # as a fraction of the step


@dataclass(frozen=True)
class ReportedStraggler:
    """A rank that the others wait for."""

    rank: int
    node: str
    cause: Literal["data", "compute"]
    slower_by: float  # as a fraction of the others' median


@dataclass(frozen=True)
class EpochMetrics:
    """The part of a line of `metrics.jsonl` that the report uses."""

    epoch: float | None = None
    loss: float | None = None
    val_loss: float | None = None
    val_top1: float | None = None
    val_top5: float | None = None
    images_per_s: float | None = None
    data_wait: float | None = None
    seconds: float | None = None
    val_seconds: float | None = None
    checkpoint_pause_s: float | None = None
    ranks: list[ReportedSpeed] = field(default_factory=list)
    straggler: ReportedStraggler | None = None


@dataclass(frozen=True)
class StoredCheckpoint:
    name: str
    attempt: int
    bytes: int
    url: str
    written_at: float | None = None


@dataclass(frozen=True)
class PastAttempt:
    attempt: int
    status: AttemptStatus | Literal["not recorded"]
    error: str
    code: str = ""  # its git commit, or else its digest


@dataclass(frozen=True)
class OutputHistory:
    """What `output` holds of a job. Each list has the oldest first."""

    metrics: list[EpochMetrics] = field(default_factory=list)
    checkpoints: list[StoredCheckpoint] = field(default_factory=list)
    more_checkpoints: int = 0  # older ones that are not listed
    attempts: list[PastAttempt] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)  # of the node's packages
    sheet: SampleSheet | None = None  # of the last attempt, if the built-in trainer began to train
    report: str | None = None  # its URL, if the attempt has one already
    curves: Curves = field(default_factory=Curves)  # of the last attempt
