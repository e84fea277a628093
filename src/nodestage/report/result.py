"""A run's result: the JSON that flows and commands return, and log lines about its parts."""

from __future__ import annotations

from dataclasses import replace

from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.checkpoints import RestoreFigures
from nodestage.protocol.checks import NodeProbe, ScratchDisk
from nodestage.protocol.codec import Json, encode
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.events import TrainingProgress
from nodestage.protocol.job import Node, ResolvedJob
from nodestage.protocol.replies import StagedDataset
from nodestage.report.earlier import EarlierResult
from nodestage.system.units import format_size

_DATASET_FIELDS = ("path", "files", "bytes", "origin_bytes", "peer_bytes", "seconds")
_PROBE_FIELDS = ("device", "filesystem", "mount", "backing", "nvme", "free_bytes", "cpus", "gpus")


class RunResult:
    """One allocation's result. Tasks fill it in as they go, so a failed run has one too."""

    def __init__(self, job: ResolvedJob) -> None:
        self.job = job
        self.probes: dict[str, NodeProbe] = {}
        self.datasets: dict[str, dict[str, StagedDataset]] = {node.name: {} for node in job.nodes}
        self.restores: dict[str, RestoreFigures | None] = {}  # in the last attempt
        self.checkpoint: str | None = None
        self.training: Json | None = None  # the summary that the ranks left
        self.report_url: str | None = None
        self.metrics: dict[str, float | None] = {}  # the last value of each curve
        self.earlier: EarlierResult | None = None  # if nothing ran, as the job was finished
        self.staged_before: RunResult | None = None  # by an allocation that only staged

    def place_on(self, hosts: list[str]) -> None:
        """Name the nodes after the hosts that the scheduler granted."""
        self.job = self.job.placed_on(hosts)
        self.datasets = {host: {} for host in hosts}

    def add_attempt(self, attempt: AttemptResult) -> None:
        self.checkpoint = attempt.checkpoint or self.checkpoint
        self.training = attempt.training or self.training

    def to_json(self, status: AttemptStatus = AttemptStatus.COMPLETED) -> Json:
        return {
            "status": status.value,
            "name": self.job.name,
            "nodes": [self._node(node) for node in self.job.nodes],
            "training": self.training,
            "checkpoint": self.checkpoint,
            "report": self.report_url,
            "metrics": self.metrics,
            "earlier": self.earlier and self.earlier.to_json(),
        }

    def _node(self, node: Node) -> Json:
        probe = self.probes.get(node.name)
        return {
            "name": node.name,
            "ranks": node.ranks,
            "probe": probe and {key: getattr(probe, key) for key in _PROBE_FIELDS},
            "datasets": {name: self._copy(node.name, name) for name in self.datasets[node.name]},
            "restore": encode(self.restores.get(node.name)),
        }

    def _copy(self, node: str, name: str) -> Json:
        copy = self.datasets[node][name]
        if before := self.staged_before and self.staged_before.datasets.get(node, {}).get(name):
            copy = with_earlier_work(copy, before)
        stream = {"stream": encode(copy.stream)} if copy.stream else {}
        return {key: getattr(copy, key) for key in _DATASET_FIELDS} | stream


def with_earlier_work(copy: StagedDataset, earlier: StagedDataset) -> StagedDataset:
    """Add the bytes and seconds that an earlier allocation spent on the same copy."""
    return replace(
        copy,
        origin_bytes=copy.origin_bytes + earlier.origin_bytes,
        peer_bytes=copy.peer_bytes + earlier.peer_bytes,
        seconds=copy.seconds + earlier.seconds,
    )


def describe_disk(disk: ScratchDisk) -> str:
    kind = "NVMe" if disk.nvme else "memory" if disk.filesystem == "tmpfs" else "not NVMe"
    return (
        f"{disk.scratch} is on {disk.device} ({disk.filesystem}, {kind}), "
        f"{format_size(disk.free_bytes)} free"
    )


def _describe_reads(staged: StagedDataset) -> str:
    read = staged.origin_bytes
    how = f"read {format_size(read)} from the source" if read else "nothing read from the source"
    return how + (f", {format_size(staged.peer_bytes)} from peers" if staged.peer_bytes else "")


def describe_copy(name: str, staged: StagedDataset) -> str:
    files = "1 file" if staged.files == 1 else f"{staged.files:,} files"
    size, how = f"{files}, {format_size(staged.bytes)}", _describe_reads(staged)
    if staged.stream and not staged.stream.is_whole:
        if not (staged.placement and staged.placement.window_bytes is not None):
            return f"{name} is streamed: {size}, which fit on every node"
        kept = format_size(staged.stream.kept_bytes)
        return f"{name} is streamed: {size}, of which {kept} stay on the nodes; so far {how}"
    name += f", at commit {staged.hub.commit[:12]}," if staged.hub else ""
    return f"{name} is ready: {size}; {how}, {staged.seconds:.1f} s"


def describe_stream_end(name: str, staged: StagedDataset) -> str:
    assert staged.stream
    state = "is now cached whole" if staged.stream.is_whole else "is cached in part"
    waited = f"the ranks waited {staged.stream.waited_s:.1f} s for it"
    return f"{name} {state}; {_describe_reads(staged)}; {waited}"


def describe_restore(restore: RestoreFigures) -> str:
    places = {
        "its own disk": restore.local_bytes,
        "peers": restore.peer_bytes,
        "`output`": restore.origin_bytes,
    }
    read = ", ".join(f"{format_size(n)} from {place}" for place, n in places.items() if n)
    return f"this attempt's restore took {restore.seconds:.1f} s: {read or 'nothing to read'}"


def describe_training(progress: TrainingProgress) -> str:
    parts = [] if progress.stepping else [progress.activity]
    if progress.total:
        parts += [f"step {progress.done}/{progress.total}", f"epoch {progress.epoch}"]
    if progress.loss is not None:
        parts.append(f"loss {progress.loss:.3f}")
    if progress.stepping and progress.images_per_s:
        parts.append(f"{progress.images_per_s:,.0f} images/s")
    return ", ".join(parts)
