"""What nodes measure for `nodestage bench`, and how they keep their emulated steps together."""

from __future__ import annotations

from dataclasses import dataclass

from nodestage.protocol.peers import ListingDetails
from nodestage.protocol.requests import Request


@dataclass(frozen=True)
class Span:
    """A part of a dataset's file to read. The size and the end are None if the store gives none."""

    path: str
    size: int | None
    start: int
    end: int | None


@dataclass(frozen=True)
class SourceSample:
    spans: list[list[Span]]  # for each node
    details: ListingDetails


@dataclass(frozen=True)
class Transfer:
    """How much one node read or wrote, and how long that took."""

    name: str  # the node's
    bytes: int
    files: float  # a file that was read in part counts as that fraction
    seconds: float


@dataclass(frozen=True)
class StagedRead(Transfer):
    cached: bool  # whether it read the cache's copy, or else a sample of the source


@dataclass(frozen=True)
class StepTimes:
    steps: int
    seconds: float
    utilisation: float  # the fraction of that time in which the accelerators computed
    disk_wait: float  # the fraction in which they waited for this node's disk


@dataclass(frozen=True)
class Emulation(StepTimes):
    """How well one node fed its emulated accelerators."""

    name: str  # the node's
    cpu_use: float  # as a fraction of the CPUs that it may use
    data_bytes: int
    memory_bytes: int
    from_memory: float | None  # the fraction of the reads that the page cache answered


@dataclass(frozen=True)
class ReadyCount:
    ready: int  # how many batches every node has had ready
    over: bool  # whether the measurement's time is up


@dataclass(frozen=True)
class BatchesReady(Request[ReadyCount], name="batches_ready"):
    """Tell the first node how many batches are ready here, and wait briefly for the others."""

    node: int
    ready: int
    need: int  # for the next step
    seconds: float  # the measurement's length
