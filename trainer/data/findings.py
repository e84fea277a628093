"""What one node found in its copy of a dataset. The nodes compare these records."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from nodestage.protocol.data_summary import LeftOutFiles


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
