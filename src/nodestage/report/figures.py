"""The sums and tables that the report and the artifacts share."""

from __future__ import annotations

import math
import time
from collections import defaultdict

from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.events import Progress
from nodestage.protocol.replies import StagedDataset
from nodestage.report.plain import by_importance
from nodestage.report.record import Phase, RunRecord
from nodestage.report.result import describe_training, with_earlier_work
from nodestage.system.units import format_duration, format_size

Row = dict[str, str]

_PHASE_NAMES = {
    Phase.TRAIN: "Training that was kept",
    Phase.LOST: "Training that was lost or redone",
    Phase.STAGE: "Staging",
    Phase.RESTORE: "Restoring",
    Phase.START: "Starting the trainer",
    Phase.CHECKPOINT: "Uploading the last checkpoint",
    Phase.IDLE: "Probing, waiting for other nodes, cleaning",
}


def copies(record: RunRecord) -> dict[tuple[str, str], StagedDataset]:
    """Return each copy by node and dataset, with its work summed over the run's allocations."""
    found: dict[tuple[str, str], StagedDataset] = {}
    for allocation in (each for each in record.allocations if not each.in_place):
        for node, datasets in allocation.result.datasets.items():
            for name, copy in datasets.items():
                earlier = found.get((node, name))
                found[node, name] = with_earlier_work(copy, earlier) if earlier else copy
    return found


def cached_bytes(copy: StagedDataset) -> int:
    """Return the copy's size if nothing had to be fetched, and else 0.

    There is nothing between, as the bytes read of an archive do not compare with its contents.
    """
    return 0 if copy.origin_bytes or copy.peer_bytes else copy.bytes


def staging_rows(record: RunRecord) -> list[Row]:
    return [
        {
            "Node": node,
            "Dataset": dataset,
            "Files": f"{copy.files:,}",
            "Size": format_size(copy.bytes),
            "From source": format_size(copy.origin_bytes),
            "From peers": format_size(copy.peer_bytes),
            "From cache": format_size(cached_bytes(copy)),
            "Time": format_duration(copy.seconds),
        }
        for (node, dataset), copy in copies(record).items()
    ]


def checkpoint_rows(record: RunRecord) -> list[Row]:
    """List the checkpoints that `output` still holds, newest first."""
    return [
        {
            "Name": commit.name,
            "Attempt": str(commit.attempt),
            "Size": format_size(commit.bytes),
            "Location": commit.url,
        }
        for commit in reversed(record.history.checkpoints)
    ]


def rank_rows(record: RunRecord) -> list[Row]:
    """List each rank's speed in the last epoch."""
    return [
        {
            "Rank": str(rank.rank),
            "Node": rank.node,
            "Images/s": f"{rank.images_per_s:,.0f}",
            "Step": f"{rank.step_ms:.1f} ms",
            "Step, 95th percentile": f"{rank.step_ms_p95:.1f} ms",
            "Data wait": f"{rank.data_wait:.1%}",
        }
        for rank in record.last_epoch.ranks
    ]


def series(record: RunRecord, key: str) -> list[tuple[float, float]]:
    """Return one metric as (epoch, value) points, without any that is NaN or infinite."""
    points = ((epoch.epoch, getattr(epoch, key)) for epoch in record.history.metrics)
    return [(x, y) for x, y in points if x is not None and y is not None and math.isfinite(y)]


def rank_seconds(record: RunRecord) -> dict[Phase, float]:
    """Sum, by phase, the ranks' time while the run held their nodes."""
    spent: dict[Phase, float] = defaultdict(float)
    for allocation in record.allocations:
        if not (allocation.runs_ranks and allocation.granted_at and allocation.ended_at):
            continue
        ranks = {node.name: node.ranks for node in allocation.result.job.nodes}
        spent[Phase.IDLE] += sum(ranks.values()) * (allocation.ended_at - allocation.granted_at)
        kept_until = record.kept_until(allocation)
        for span in (span for span in allocation.timeline() if span.phase in _PHASE_NAMES):
            ended = max(min(span.ended, allocation.ended_at), span.began)
            lost_s = max(ended - max(kept_until, span.began), 0) if span.phase is Phase.TRAIN else 0
            spent[span.phase] += (ended - span.began - lost_s) * ranks[span.node]
            spent[Phase.LOST] += lost_s * ranks[span.node]
            spent[Phase.IDLE] -= (ended - span.began) * ranks[span.node]
    return {phase: seconds for phase, seconds in spent.items() if seconds > 0}


def fraction_of_epochs(record: RunRecord, key: str) -> float:
    """Divide the sum of a metric in seconds by the time of all epochs, validation included."""

    def total(key: str) -> float:
        return sum(getattr(epoch, key) or 0.0 for epoch in record.history.metrics)

    whole_s = total("seconds") + total("val_seconds")
    return total(key) / whole_s if whole_s else 0.0


def time_title(record: RunRecord) -> str:
    return (
        "GPU time"
        if any(allocation.holds_gpus for allocation in record.allocations)
        else "Rank time"
    )


def headlines(record: RunRecord) -> dict[str, str]:
    first, last = record.allocations[0], record.allocations[-1]
    nodes, spent = last.result.job.nodes, rank_seconds(record)
    found = {
        "Time": format_duration((last.ended_at or time.time()) - first.asked_at),
        "Nodes": str(len(nodes)),
        "Ranks": str(sum(node.ranks for node in nodes)),
    }
    if record.earlier:  # this run's own figures would pass for those of the training
        asked = setup.nodes if (setup := record.earlier.result.setup) else {}
        found = {"Attempt": str(record.attempt)}
        found |= {"Nodes": str(len(asked)), "Ranks": str(sum(asked.values()))} if asked else {}
    elif any(each.trained for each in record.allocations) and spent:
        waits = (
            (e.granted_at or e.ended_at or e.asked_at) - e.asked_at for e in record.allocations
        )
        found["Queue"] = format_duration(sum(waits))
        found["Goodput"] = f"{spent.get(Phase.TRAIN, 0) / sum(spent.values()):.0%}"
    epoch = record.last_epoch
    for label, value, form in (
        ("Loss", epoch.loss, "{:.4g}"),
        ("Top-1", epoch.val_top1, "{:.1%}"),
        ("Images/s", epoch.images_per_s, "{:,.0f}"),
        ("Data wait", epoch.data_wait, "{:.0%}"),
    ):
        if value is not None:
            found[label] = form.format(value)
    return found


def metric_rows(record: RunRecord) -> list[Row]:
    """List the last value of each of a script's curves. The trainer's are in the headlines."""
    series = {} if record.history.metrics else record.curves.series
    return [
        {
            "Metric": name,
            "Last": f"{series[name][-1][1]:.6g}" + ", then NaN" * (name in record.curves.diverged),
            "At": f"{series[name][-1][0]:,.10g}",
        }
        for name in by_importance(series)
    ]


def attempt_rows(record: RunRecord) -> list[Row]:
    """List this run's attempts as the flow saw them, and earlier ones as `output` has them."""
    stored = {each.attempt: (each.status, each.error) for each in record.history.attempts}
    code = {each.attempt: each.code for each in record.history.attempts}
    ours = {
        each.attempt: (each.status or "running", each.error)
        for each in record.allocations
        if each.attempt and each.trained
    }
    return [
        {
            "Attempt": str(number),
            "Run": "this" if number in ours else "earlier",
            "End": status.value if isinstance(status, AttemptStatus) else status,
            "Code": code.get(number, ""),
            "Cause": error,
        }
        for number, (status, error) in sorted((stored | ours).items())
    ]


def time_rows(record: RunRecord) -> dict[Phase, Row]:
    spent = rank_seconds(record)
    return {
        phase: {
            "Spent on": name,
            "Time": format_duration(spent[phase]),
            "Share": f"{spent[phase] / sum(spent.values()):.1%}",
        }
        for phase, name in _PHASE_NAMES.items()
        if phase in spent
    }


def progress(record: RunRecord) -> dict[str, tuple[float, str]]:
    """Return, for each dataset and for training, the fraction that is done and a line about it."""
    found = {}
    for allocation in record.allocations:
        copies = dict(allocation.result.datasets)
        for name in allocation.result.job.datasets:
            ready = [node for node in copies if name in copies[node]]
            done = [1.0 if n in ready else _done(allocation.staging.get((n, name))) for n in copies]
            if any(done):
                detail = f"`{name}` is ready on {len(ready)} of {len(copies)} nodes"
                found[f"staging {name}"] = sum(done) / len(done), detail
        if event := allocation.training:
            over = allocation.status is AttemptStatus.COMPLETED
            found["training"] = (1.0, "done") if over else (_done(event), describe_training(event))
    return found


def _done(event: Progress | None) -> float:
    return min(event.done / event.total, 1.0) if event and event.total else 0.0
