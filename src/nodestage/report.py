"""What a run has to show for itself, and who is told as it goes."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from contextvars import ContextVar

from nodestage import wire
from nodestage.units import format_size

_DATASET_FIELDS = ("path", "files", "bytes", "origin_bytes", "peer_bytes", "seconds")
_PROBE_FIELDS = ("device", "filesystem", "mount", "backing", "nvme", "free_bytes", "cpus", "gpus")


class Report:
    """Filled in by the tasks, so that a run that fails still reports how far it got."""

    def __init__(self, job: wire.Job) -> None:
        self.job = job
        self.probes: dict[str, wire.Json] = {}
        self.datasets: dict[str, dict[str, wire.Json]] = {node.name: {} for node in job.nodes}
        self.checkpoint: str | None = None
        self.training: wire.Json | None = None

    def take_result(self, result: wire.Json) -> None:
        self.checkpoint = result.get("checkpoint") or self.checkpoint
        self.training = result.get("training") or self.training

    def to_json(self, status: str = "completed") -> wire.Json:
        return {
            "status": status,
            "name": self.job.name,
            "nodes": [self._node(node) for node in self.job.nodes],
            "training": self.training,
            "checkpoint": self.checkpoint,
        }

    def _node(self, node: wire.Node) -> wire.Json:
        probe = self.probes.get(node.name)
        return {
            "name": node.name,
            "ranks": node.ranks,
            "probe": probe and {key: probe[key] for key in _PROBE_FIELDS},
            "datasets": {
                name: {key: staged[key] for key in _DATASET_FIELDS}
                for name, staged in self.datasets[node.name].items()
            },
        }


def describe_disk(probe: wire.Json) -> str:
    kind = "NVMe" if probe["nvme"] else "memory" if probe["filesystem"] == "tmpfs" else "not NVMe"
    return (
        f"{probe['scratch']} is on {probe['device']} ({probe['filesystem']}, {kind}), "
        f"{format_size(probe['free_bytes'])} free"
    )


def describe_copy(name: str, staged: wire.Json) -> str:
    read = staged["origin_bytes"]
    how = f"read {format_size(read)} from the source" if read else "nothing read from the source"
    return (
        f"{name} is ready: {staged['files']:,} files, {format_size(staged['bytes'])}; "
        f"{how}, {staged['seconds']:.1f} s"
    )


class Observer:
    """Hears of a run as it goes. The command line puts its display here."""

    def began(self, report: Report) -> None:
        """An attempt has begun, and will fill in this report."""

    def progress(self, node: str, event: wire.Json) -> None:
        """Staging or training has come this far."""

    def line(self, text: str, warning: bool = False) -> None:
        """Something that also goes to the run's log."""


_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def observer() -> Observer:
    return _observer.get() or Observer()


@contextlib.contextmanager
def observed_by(new: Observer) -> Generator[None]:
    token = _observer.set(new)
    try:
        yield
    finally:
        _observer.reset(token)
