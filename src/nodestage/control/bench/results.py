"""The result of `nodestage bench`. Encoded, it is the command's JSON."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from nodestage.protocol.bench import Emulation, Transfer

NOTE = "This emulates MLPerf Storage's workload shapes. It is not an MLPerf result."


@dataclass(frozen=True)
class BenchNode:
    name: str
    ranks: int
    device: str
    filesystem: str
    nvme: bool


@dataclass(frozen=True)
class WorkloadResult:
    name: str
    accelerator: str | None  # None if the user gave the step's time
    step_s: float
    read_threads: int
    direct: bool
    utilisation: float  # the least of any node
    threshold: float
    meets: bool
    page_cache_can_hold: bool
    samples_per_s: float
    bytes_per_s: float
    needed_bytes_per_s: float
    slowest: str | None  # the node whose disk held back the others
    nodes: list[Emulation]


@dataclass(frozen=True)
class Throughput:
    bytes: int
    seconds: float
    bytes_per_s: float
    files_per_s: float
    nodes: list[Transfer]

    @classmethod
    def of(cls, nodes: Sequence[Transfer]) -> Throughput:
        """Divide all nodes' work by the slowest one's time."""
        seconds = max(node.seconds for node in nodes)
        size_bytes, files = sum(node.bytes for node in nodes), sum(node.files for node in nodes)
        return cls(size_bytes, seconds, size_bytes / seconds, files / seconds, list(nodes))


class StagedCopy(str, enum.Enum):
    """What the nodes read from their own disks."""

    CACHE = "cache"
    SAMPLE = "sample"  # of the source, on the nodes that have no copy


@dataclass(frozen=True)
class DatasetResult:
    name: str
    source: Throughput
    staged: Throughput
    copy: StagedCopy


@dataclass(frozen=True)
class CheckpointResult:
    write: Throughput
    read: Throughput


@dataclass(frozen=True)
class BenchResult:
    note: str
    nodes: list[BenchNode]
    workloads: list[WorkloadResult]
    datasets: list[DatasetResult]
    checkpoint: CheckpointResult | None
    warnings: list[str]
