"""What a run has to show for itself."""

from __future__ import annotations

from nodestage.protocol.codec import Json
from nodestage.protocol.job import Node, ResolvedJob
from nodestage.system.units import format_size

_DATASET_FIELDS = ("path", "files", "bytes", "origin_bytes", "peer_bytes", "seconds")
_PROBE_FIELDS = ("device", "filesystem", "mount", "backing", "nvme", "free_bytes", "cpus", "gpus")


class RunResult:
    """Filled in by the tasks, so that a run that fails still reports how far it got."""

    def __init__(self, job: ResolvedJob) -> None:
        self.job = job
        self.probes: dict[str, Json] = {}
        self.datasets: dict[str, dict[str, Json]] = {node.name: {} for node in job.nodes}
        self.checkpoint: str | None = None
        self.training: Json | None = None
        self.page: str | None = None  # the HTML report's URL
        self.staged_before: RunResult | None = None  # by an allocation that only staged

    def place_on(self, hosts: list[str]) -> None:
        self.job = self.job.placed_on(hosts)
        self.datasets = {host: {} for host in hosts}

    def take_result(self, result: Json) -> None:
        self.checkpoint = result.get("checkpoint") or self.checkpoint
        self.training = result.get("training") or self.training

    def to_json(self, status: str = "completed") -> Json:
        return {
            "status": status,
            "name": self.job.name,
            "nodes": [self._node(node) for node in self.job.nodes],
            "training": self.training,
            "checkpoint": self.checkpoint,
            "report": self.page,
        }

    def _node(self, node: Node) -> Json:
        probe = self.probes.get(node.name)
        return {
            "name": node.name,
            "ranks": node.ranks,
            "probe": probe and {key: probe[key] for key in _PROBE_FIELDS},
            "datasets": {name: self._copy(node.name, name) for name in self.datasets[node.name]},
        }

    def _copy(self, node: str, name: str) -> Json:
        copy = {key: self.datasets[node][name][key] for key in _DATASET_FIELDS}
        if before := self.staged_before and self.staged_before.datasets.get(node, {}).get(name):
            copy |= {k: copy[k] + before[k] for k in ("origin_bytes", "peer_bytes", "seconds")}
        return copy


def describe_disk(probe: Json) -> str:
    kind = "NVMe" if probe["nvme"] else "memory" if probe["filesystem"] == "tmpfs" else "not NVMe"
    return (
        f"{probe['scratch']} is on {probe['device']} ({probe['filesystem']}, {kind}), "
        f"{format_size(probe['free_bytes'])} free"
    )


def describe_copy(name: str, staged: Json) -> str:
    read = staged["origin_bytes"]
    how = f"read {format_size(read)} from the source" if read else "nothing read from the source"
    how += f", {format_size(staged['peer_bytes'])} from peers" if staged["peer_bytes"] else ""
    files = "1 file" if staged["files"] == 1 else f"{staged['files']:,} files"
    size = format_size(staged["bytes"])
    return f"{name} is ready: {files}, {size}; {how}, {staged['seconds']:.1f} s"


def describe_step(event: Json) -> str:
    """The trainer's progress event, in words."""
    activity = event.get("activity", "training")
    parts = [] if activity == "training" else [activity]
    if event["total"]:
        parts += [f"step {event['done']}/{event['total']}", f"epoch {event['epoch']}"]
    if event["loss"] is not None:
        parts.append(f"loss {event['loss']:.3f}")
    if activity == "training" and event["images_per_s"]:
        parts.append(f"{event['images_per_s']:,.0f} images/s")
    return ", ".join(parts)
