"""The sums and tables that the report and the artifacts share. Pure."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from dataclasses import dataclass

from nodestage.protocol.codec import Json
from nodestage.report.record import RunRecord
from nodestage.report.result import describe_step
from nodestage.system.units import format_duration, format_size

Row = dict[str, str]


@dataclass(frozen=True)
class StagingFigures:
    """One dataset on one node, over all of the run's allocations."""

    node: str
    dataset: str
    files: int
    bytes: int
    origin_bytes: int
    peer_bytes: int
    seconds: float

    @property
    def cached_bytes(self) -> int:
        """All or nothing: what is read of an archive cannot be set against its contents."""
        return 0 if self.origin_bytes or self.peer_bytes else self.bytes


def copies(story: RunRecord) -> list[StagingFigures]:
    found: dict[tuple[str, str], StagingFigures] = {}
    for leg in story.legs:
        for node, datasets in leg.report.datasets.items():
            for name, staged in datasets.items():
                before = found.get((node, name))
                work = (
                    staged[key] + (getattr(before, key) if before else 0)
                    for key in ("origin_bytes", "peer_bytes", "seconds")
                )
                found[node, name] = StagingFigures(
                    node, name, staged["files"], staged["bytes"], *work
                )
    return list(found.values())


def staging_rows(story: RunRecord) -> list[Row]:
    return [
        {
            "Node": copy.node,
            "Dataset": copy.dataset,
            "Files": f"{copy.files:,}",
            "Size": format_size(copy.bytes),
            "From source": format_size(copy.origin_bytes),
            "From peers": format_size(copy.peer_bytes),
            "From cache": format_size(copy.cached_bytes),
            "Time": format_duration(copy.seconds),
        }
        for copy in copies(story)
    ]


def checkpoint_rows(story: RunRecord) -> list[Row]:
    """Those that `output` still holds, newest first."""
    return [
        {
            "Name": commit["name"],
            "Attempt": str(commit["attempt"]),
            "Size": format_size(commit["bytes"]),
            "Location": commit["url"],
        }
        for commit in reversed(story.stored.get("checkpoints", []))
    ]


def rank_rows(story: RunRecord) -> list[Row]:
    """Of the last epoch."""
    return [
        {
            "Rank": str(rank["rank"]),
            "Node": rank["node"],
            "Images/s": f"{rank['images_per_s']:,.0f}",
            "Step": f"{rank['step_ms']:.1f} ms",
            "Step, 95th percentile": f"{rank['step_ms_p95']:.1f} ms",
            "Data wait": f"{rank['data_wait']:.1%}",
        }
        for epoch in story.metrics[-1:]
        for rank in epoch.get("ranks", [])
    ]


def series(story: RunRecord, key: str) -> list[tuple[float, float]]:
    """By epoch. A loss that has diverged to NaN leaves no point."""
    points = ((epoch.get("epoch"), epoch.get(key)) for epoch in story.metrics)
    return [(x, y) for x, y in points if x is not None and y is not None and math.isfinite(y)]


def rank_seconds(story: RunRecord) -> dict[str, float]:
    """Where the ranks' time went while the run held them, by phase. `idle` is the rest."""
    spent: dict[str, float] = defaultdict(float)
    for leg in story.legs:
        if not (leg.runs_ranks and leg.granted_at and leg.ended_at):
            continue
        ranks = {node.name: node.ranks for node in leg.report.job.nodes}
        spent["idle"] += sum(ranks.values()) * (leg.ended_at - leg.granted_at)
        for span in leg.phases():
            if span.phase in ("stage", "start", "train", "checkpoint"):
                seconds = max(min(span.ended, leg.ended_at) - span.began, 0) * ranks[span.node]
                spent[span.phase] += seconds
                spent["idle"] -= seconds
    return {phase: seconds for phase, seconds in spent.items() if seconds > 0}


def share_of_epochs(story: RunRecord, key: str) -> float:
    """Of the seconds that all epochs took, validation included."""
    total = sum(
        _seconds(epoch, "seconds") + _seconds(epoch, "val_seconds") for epoch in story.metrics
    )
    return sum(_seconds(epoch, key) for epoch in story.metrics) / total if total else 0.0


def _seconds(epoch: Json, key: str) -> float:
    return float(epoch.get(key) or 0)


def time_title(story: RunRecord) -> str:
    return "GPU time" if any(leg.holds_gpus for leg in story.legs) else "Rank time"


def headlines(story: RunRecord) -> dict[str, str]:
    first, last = story.legs[0], story.legs[-1]
    nodes, spent = last.report.job.nodes, rank_seconds(story)
    found = {
        "Time": format_duration((last.ended_at or time.time()) - first.asked_at),
        "Nodes": str(len(nodes)),
        "Ranks": str(sum(node.ranks for node in nodes)),
    }
    if "train" in spent:
        idle = 1 - spent["train"] / sum(spent.values())
        found[f"{time_title(story)} not training"] = f"{idle:.0%}"
    epoch = story.metrics[-1] if story.metrics else {}
    for label, key, form in (
        ("Loss", "loss", "{:.4g}"),
        ("Top-1", "val_top1", "{:.1%}"),
        ("Images/s", "images_per_s", "{:,.0f}"),
        ("Data wait", "data_wait", "{:.0%}"),
    ):
        if epoch.get(key) is not None:
            found[label] = form.format(epoch[key])
    return found


def progress(story: RunRecord) -> dict[str, tuple[float, str]]:
    """For each dataset and for training, the share that is done and a line about it."""
    found = {}
    for leg in story.legs:
        copies, events = dict(leg.report.datasets), dict(leg.progress)
        for name in leg.report.job.datasets:
            ready = [node for node in copies if name in copies[node]]
            shares = [1.0 if n in ready else _share(events.get((n, name))) for n in copies]
            if any(shares):
                detail = f"`{name}` is ready on {len(ready)} of {len(copies)} nodes"
                found[f"staging {name}"] = sum(shares) / len(shares), detail
        if event := next((e for e in events.values() if e["phase"] == "train"), None):
            done = leg.status == "completed"
            found["training"] = (1.0, "done") if done else (_share(event), describe_step(event))
    return found


def _share(event: Json | None) -> float:
    return min(event["done"] / event["total"], 1.0) if event and event["total"] else 0.0
