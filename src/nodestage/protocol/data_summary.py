"""What the built-in trainer finds in a job's datasets, as `nodestage data` shows it."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class LeftOutFiles:
    reason: str
    example: str
    count: int = 0

    def __str__(self) -> str:
        return f"{self.count:,} file(s), such as {self.example}: {self.reason}"


@dataclass
class SplitSummary:
    where: str
    layout: str
    samples: int
    per_class: list[int]  # in the order of the classes


@dataclass
class DataSummary:
    classes: list[str] = field(default_factory=list)
    train: SplitSummary | None = None
    val: SplitSummary | None = None
    label_files: int = 0  # lists, sidecars and shards that were read
    left_out: list[LeftOutFiles] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    refusal: str | None = None  # why a run would stop before training
