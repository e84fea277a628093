"""Advice on how to go faster. Each rule applies only when the run's own figures call for it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from nodestage.report import figures
from nodestage.report.record import Phase, RunRecord
from nodestage.system.units import format_duration, format_size

_NOTABLE_FRACTION = 0.1
_NOTABLE_S = 10.0
_SHORTEST_SAVE_S = 1.0
_SMALL_FILE_BYTES = 32 << 10
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tzst)\b", re.IGNORECASE)

Advice = Iterator[tuple[float, str]]  # the fraction of the time at stake, and the text


def advise(record: RunRecord) -> list[str]:
    """Return the advice, with the greatest gain first."""
    found = [*_on_epochs(record), *_on_phases(record), *_on_copies(record), *_on_restarts(record)]
    return [text for _, text in sorted(found, key=lambda each: -each[0])]


def _on_epochs(record: RunRecord) -> Advice:
    last = record.last_epoch
    probes = record.allocations[-1].result.probes
    if (wait := last.data_wait or 0) > _NOTABLE_FRACTION:
        slow = sorted(node for node, probe in probes.items() if not probe.nvme)
        disks = f" Scratch is not NVMe on {_some(slow)}: check it with `nodestage bench`."
        yield (
            wait,
            f"Ranks waited for data for {wait:.0%} of each step. Give them more CPUs, or shrink "
            f"large images once with `train.shrink`.{disks if slow else ''}",
        )
    if straggler := last.straggler:
        remedy = "disk and free CPUs" if straggler.cause == "data" else "device and other load"
        yield (
            straggler.slower_by / (1 + straggler.slower_by),
            f"Rank {straggler.rank} on {straggler.node} was {straggler.slower_by:.0%} "
            f"slower than the others, which wait for it. Check that node's {remedy}.",
        )
    if (paused := figures.fraction_of_epochs(record, "checkpoint_pause_s")) > _NOTABLE_FRACTION / 2:
        yield paused, f"Saving paused {paused:.0%} of training. Raise `train.checkpoint_every`."
    if (validating := figures.fraction_of_epochs(record, "val_seconds")) > 2 * _NOTABLE_FRACTION:
        yield validating, f"Validation took {validating:.0%} of each epoch. Use a smaller split."


def _on_phases(record: RunRecord) -> Advice:
    spent = figures.rank_seconds(record)
    ranks = sum(node.ranks for node in record.allocations[-1].result.job.nodes)
    remedies = {
        Phase.STAGE: _about_staging(record),
        Phase.RESTORE: (
            "Restoring",
            "If each rank reads only its own shard, set `train.checkpoint_restore: own`.",
        ),
        Phase.START: (
            "Starting the trainer",
            "Longer runs spread that cost, and so does a `cluster.python` on the node's own disk.",
        ),
        Phase.CHECKPOINT: (
            "Waiting for the last checkpoint to reach `output`",
            "Put `output` nearer to the nodes, or set `train.keep_checkpoints`.",
        ),
    }
    for phase, (what, remedy) in remedies.items():
        seconds = spent.get(phase, 0) / ranks
        if (
            seconds > _NOTABLE_S
            and (fraction := spent[phase] / sum(spent.values())) > _NOTABLE_FRACTION
        ):
            took = f"{format_duration(seconds)}, {fraction:.0%} of the ranks' time"
            yield fraction, f"{what} took {took}. {remedy}"


def _about_staging(record: RunRecord) -> tuple[str, str]:
    """Return what took the time in staging, and the remedy."""
    if all(map(figures.cached_bytes, figures.copies(record).values())):
        remedy = "Set `immutable: true` on the datasets that do not change."
        return "Checking the cached data against its source", remedy
    if not record.allocations[-1].result.job.scratch_lasts:
        return "Staging", "Scratch ends with each allocation. Choose one that lasts, for a cache."
    if dropped := [name for name, dataset in record.job.datasets.items() if not dataset.keep]:
        return "Staging", f"Set `keep: true` on {_some(dropped)}, for the next run to find."
    return "Staging", (
        "The next run on these nodes finds the data cached. On others, run "
        "`nodestage stage` or the `prestage` deployment first, which hold no GPU."
    )


def _on_copies(record: RunRecord) -> Advice:
    for name in record.job.datasets:
        copies = [copy for (_, of), copy in figures.copies(record).items() if of == name]
        slowest = max(copies, key=lambda copy: copy.seconds, default=None)
        if not slowest or slowest.seconds < _NOTABLE_S or figures.cached_bytes(slowest):
            continue
        mean_bytes = slowest.bytes / max(slowest.files, 1)
        packed = _ARCHIVE.search(record.job.datasets[name].urls[0])
        if mean_bytes < _SMALL_FILE_BYTES and not packed:
            yield (
                _NOTABLE_FRACTION,
                f"{name} has {slowest.files:,} files of {format_size(mean_bytes)} on average, and "
                f"took {format_duration(slowest.seconds)}. Pack it into a tar, or into shards.",
            )
        times = sum(copy.origin_bytes for copy in copies) / max(slowest.bytes, 1)
        if record.job.datasets[name].placement == "replicate" and len(copies) > 1 and times > 1.5:
            yield (
                _NOTABLE_FRACTION,
                f"The source of {name} was read {times:.1f} times over, where peers should make "
                "once enough. Check the network between the nodes with `nodestage doctor`.",
            )


def _on_restarts(record: RunRecord) -> Advice:
    """Say how often to save, if failed attempts lost much work after their last checkpoint.

    The interval is Young's: the root of twice a save's time, times the time between failures.
    """
    spent, train = figures.rank_seconds(record), record.job.train
    ranks = sum(node.ranks for node in record.allocations[-1].result.job.nodes)
    lost_s, failures = (
        spent.get(Phase.LOST, 0) / ranks,
        sum(bool(e.error) for e in record.allocations),
    )
    if not (train and failures and lost_s > _NOTABLE_S):
        return
    if (fraction := spent[Phase.LOST] / sum(spent.values())) > _NOTABLE_FRACTION / 2:
        between_s = (lost_s + spent.get(Phase.TRAIN, 0) / ranks) / failures
        save_s = max(_SHORTEST_SAVE_S, *(each.save_s or 0 for each in record.allocations))
        how = "in your script" if train.command else "with `train.checkpoint_every`"
        yield (
            fraction,
            f"Failures threw away {format_duration(lost_s)} of training, and came every "
            f"{format_duration(between_s)}. If a save takes {format_duration(save_s)}, save about "
            f"every {format_duration(math.sqrt(2 * save_s * between_s))}, {how}. "
            "`train.upload_every` keeps frequent saves off `output`.",
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
