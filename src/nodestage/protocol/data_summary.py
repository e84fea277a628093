"""What the built-in trainer finds in a job's datasets: on each node, and over all of them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field


@dataclass
class LeftOutFiles:
    reason: str
    example: str
    count: int = 0

    def __str__(self) -> str:
        return f"{self.count:,} file(s), such as {self.example}: {self.reason}"


class SplitFault(str, enum.Enum):
    EMPTY = "empty"
    UNLABELLED = "unlabelled"
    WRONG = "wrong"


@dataclass
class SplitFacts:
    """One split on one node: its samples in figures, or the `problem` in reading it."""

    where: str
    certain: bool = True  # these two are as in `SplitLocation`
    borrowed: bool = False
    problem: str | None = None
    fault: SplitFault | None = None
    layout: str = ""
    count: int = 0
    labels: dict[str, int] = field(default_factory=dict)  # each one's samples, in sorted order
    numbered: bool = True
    class_names: list[str] = field(default_factory=list)  # of the numbers, if the data has them
    listed: int = 0
    first_missing: str | None = None
    absent_shards: list[str] = field(default_factory=list)  # that the job's range names
    shard_gaps: list[str] = field(default_factory=list)  # that the others' `-of-` names imply
    digest: str | None = None
    doubts: list[str] = field(default_factory=list)  # why this reading may be wrong


@dataclass
class DatasetFindings:
    splits: dict[str, SplitFacts]  # by role
    notes: list[str]
    label_files: int  # lists, sidecars and shards that were read
    left_out: list[LeftOutFiles]
    ignore_matched: list[str]  # the patterns of `train.ignore` that matched something


@dataclass
class NodeFindings:
    train: DatasetFindings
    val: DatasetFindings | None = None  # if validation has a dataset of its own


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


@dataclass
class UnusableImages:
    """Images that are damaged, or listed and absent."""

    count: int = 0
    examples: list[str] = field(default_factory=list)  # each with what is wrong


@dataclass
class NodeSummary:
    summary: DataSummary  # the same on every node
    unusable: UnusableImages  # the nodes' counts add up


SHEET_FILE = "samples.json"  # among an attempt's logs
SHEET_FORMAT = 1


@dataclass(frozen=True)
class SheetSample:
    name: str
    label: str
    png_base64: str


@dataclass(frozen=True)
class SampleSheet:
    """Some of an attempt's first training images as the model got them, for the report."""

    version: int
    found: list[str]  # the splits, and what was left out
    samples: list[SheetSample]
