"""The records of `metrics.jsonl` and `summary.json`. Their fields are the files' keys, in order."""

from __future__ import annotations

import enum
from dataclasses import dataclass


@dataclass(frozen=True)
class Validation:
    """The outcome of one pass over the validation split. The defaults mean that there was none."""

    val_loss: float | None = None
    val_top1: float | None = None
    val_top5: float | None = None
    val_samples: int = 0


@dataclass(frozen=True)
class RankSpeed:
    rank: int
    node: str
    images_per_s: float
    step_ms: float
    step_ms_p50: float
    step_ms_p95: float
    data_wait: float  # the fraction of a step that is spent waiting for data
    compute_ms: float  # until this rank's own gradients are ready


class Cause(str, enum.Enum):
    DATA = "data"
    COMPUTE = "compute"


@dataclass(frozen=True)
class Straggler:
    """The rank that the others wait for."""

    rank: int
    node: str
    cause: Cause
    slower_by: float  # as a fraction of the other ranks' median


@dataclass(frozen=True)
class Epoch:
    """The metrics of one epoch. A checkpoint of format 1 has only these."""

    epoch: int
    step: int
    loss: float
    samples: int
    lr: float
    images_per_s: float
    val_loss: float | None
    val_top1: float | None
    val_top5: float | None
    val_samples: int

    @property
    def validation(self) -> Validation:
        return Validation(self.val_loss, self.val_top1, self.val_top5, self.val_samples)


@dataclass(frozen=True)
class TimedEpoch(Epoch):
    """The metrics of one epoch, with where its time went."""

    seconds: float
    val_seconds: float
    checkpoint_pause_s: float
    step_ms: float
    data_wait: float
    ranks: list[RankSpeed]
    straggler: Straggler | None


@dataclass(frozen=True)
class BestEpoch:
    step: int
    epoch: int
    val_top1: float


@dataclass(frozen=True)
class Summary:
    """The `training` part of a run's result."""

    step: int
    epochs: int
    resumed_from: int | None
    loss: float | None
    val_loss: float | None
    val_top1: float | None
    val_top5: float | None
    val_samples: int
    classes: int
    train_samples: int
    bad_images: int
    best_step: int | None
    best_epoch: int | None
    best_val_top1: float | None
    images_per_s: float | None
    step_ms: float | None
    data_wait: float | None
    straggler: Straggler | None
    ranks: list[RankSpeed]
    notes: list[str]


def describe_epoch(metrics: TimedEpoch, epochs: int) -> str:
    """One line for the log."""
    line = f"epoch {metrics.epoch}/{epochs}: loss {metrics.loss:.4f}"
    if metrics.val_samples:
        line += f", top-1 {metrics.val_top1:.2%}, top-5 {metrics.val_top5:.2%}"
    line += f", {metrics.images_per_s:,.0f} images/s, {metrics.step_ms:,.0f} ms a step"
    line += f", {metrics.data_wait:.0%} of it waiting for data"
    if slow := metrics.straggler:
        line += (
            f"; slowest is rank {slow.rank} on {slow.node}, "
            f"by {slow.slower_by:.0%} ({slow.cause.value})"
        )
    return line
