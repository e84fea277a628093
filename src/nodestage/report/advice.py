"""What to change to go faster. Each rule speaks only when the run's own figures call for it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nodestage.report import figures
from nodestage.report.record import RunRecord
from nodestage.system.units import format_duration, format_size

_NOTABLE_SHARE = 0.1
_NOTABLE_S = 10.0
_SMALL_FILE_BYTES = 32 << 10
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tzst)\b", re.IGNORECASE)

Advice = Iterator[tuple[float, str]]  # the share of the time that is at stake, and the sentences


def advise(story: RunRecord) -> list[str]:
    """The greatest gain first."""
    found = [*_on_epochs(story), *_on_phases(story), *_on_copies(story), *_on_restarts(story)]
    return [text for _, text in sorted(found, key=lambda each: -each[0])]


def _on_epochs(story: RunRecord) -> Advice:
    last = story.metrics[-1] if story.metrics else {}
    probes = story.legs[-1].report.probes
    if (wait := last.get("data_wait") or 0) > _NOTABLE_SHARE:
        slow = sorted(node for node, probe in probes.items() if not probe["nvme"])
        disks = f" Scratch is not NVMe on {_some(slow)}: check it with `nodestage bench`."
        yield (
            wait,
            f"Ranks waited for data for {wait:.0%} of each step. Give them more CPUs, or shrink "
            f"large images once with `train.shrink`.{disks if slow else ''}",
        )
    if straggler := last.get("straggler"):
        remedy = "disk and free CPUs" if straggler["cause"] == "data" else "device and other load"
        yield (
            straggler["slower_by"] / (1 + straggler["slower_by"]),
            f"Rank {straggler['rank']} on {straggler['node']} was {straggler['slower_by']:.0%} "
            f"slower than the others, which wait for it. Check that node's {remedy}.",
        )
    if (paused := figures.share_of_epochs(story, "checkpoint_pause_s")) > _NOTABLE_SHARE / 2:
        yield paused, f"Saving paused {paused:.0%} of training. Raise `train.checkpoint_every`."
    if (validating := figures.share_of_epochs(story, "val_seconds")) > 2 * _NOTABLE_SHARE:
        yield validating, f"Validation took {validating:.0%} of each epoch. Use a smaller split."


def _on_phases(story: RunRecord) -> Advice:
    spent = figures.rank_seconds(story)
    ranks = sum(node.ranks for node in story.legs[-1].report.job.nodes)
    remedies = {
        "stage": _about_staging(story),
        "start": (
            "Starting the trainer",
            "Longer runs spread that cost, and so does a `cluster.python` on the node's own disk.",
        ),
        "checkpoint": (
            "Waiting for the last checkpoint to reach `output`",
            "Put `output` nearer to the nodes, or set `train.keep_checkpoints`.",
        ),
    }
    for phase, (what, remedy) in remedies.items():
        seconds = spent.get(phase, 0) / ranks
        if seconds > _NOTABLE_S and (share := spent[phase] / sum(spent.values())) > _NOTABLE_SHARE:
            took = f"{format_duration(seconds)}, {share:.0%} of the ranks' time"
            yield share, f"{what} took {took}. {remedy}"


def _about_staging(story: RunRecord) -> tuple[str, str]:
    """What took the time, and the remedy."""
    if all(copy.cached_bytes for copy in figures.copies(story)):
        remedy = "Set `immutable: true` on the datasets that do not change."
        return "Checking the cached data against its source", remedy
    if not story.legs[-1].report.job.scratch_lasts:
        return "Staging", "Scratch ends with each allocation. Choose one that lasts, for a cache."
    if dropped := [name for name, dataset in story.job.datasets.items() if not dataset.keep]:
        return "Staging", f"Set `keep: true` on {_some(dropped)}, for the next run to find."
    return "Staging", (
        "The next run on these nodes finds the data cached. On others, run "
        "`nodestage stage` or the `prestage` deployment first, which hold no GPU."
    )


def _on_copies(story: RunRecord) -> Advice:
    for name in story.job.datasets:
        copies = [copy for copy in figures.copies(story) if copy.dataset == name]
        slowest = max(copies, key=lambda copy: copy.seconds, default=None)
        if not slowest or slowest.seconds < _NOTABLE_S or slowest.cached_bytes:
            continue
        mean_bytes = slowest.bytes / max(slowest.files, 1)
        packed = _ARCHIVE.search(story.job.datasets[name].source)
        if mean_bytes < _SMALL_FILE_BYTES and not packed:
            yield (
                _NOTABLE_SHARE,
                f"{name} has {slowest.files:,} files of {format_size(mean_bytes)} on average, and "
                f"took {format_duration(slowest.seconds)}. Pack it into a tar, or into shards.",
            )
        times = sum(copy.origin_bytes for copy in copies) / max(slowest.bytes, 1)
        if story.job.datasets[name].placement == "replicate" and len(copies) > 1 and times > 1.5:
            yield (
                _NOTABLE_SHARE,
                f"The source of {name} was read {times:.1f} times over, where peers should make "
                "once enough. Check the network between the nodes with `nodestage doctor`.",
            )


def _on_restarts(story: RunRecord) -> Advice:
    """What a broken attempt trained after its last checkpoint is trained again."""
    lost_s = 0.0
    for leg in story.legs[:-1]:
        if trained := [span for span in leg.phases() if span.phase == "train"]:
            saved_at = max([trained[0].began, *(at for at, _ in leg.checkpoints)])
            lost_s += max(trained[-1].ended - saved_at, 0)
    whole_s = (story.legs[-1].ended_at or 0) - story.legs[0].asked_at
    if lost_s > _NOTABLE_S and lost_s > whole_s * _NOTABLE_SHARE / 2:
        how = "in your script" if story.job.train and story.job.train.command else ""
        yield (
            lost_s / whole_s,
            f"Restarts threw away {format_duration(lost_s)} of training. Save more often, "
            f"{how or 'with `train.checkpoint_every`'}.",
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
