"""Reading the report's figures from `output`, and storing the page there, on the flow's behalf."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import platform
from dataclasses import replace
from typing import TypeVar

from nodestage.errors import NotFound
from nodestage.node.checkpoints import claim
from nodestage.output.folder import METRICS, Output, logs_path
from nodestage.protocol.codec import decode
from nodestage.protocol.curves import CURVES_FILE, CURVES_FORMAT, Curves
from nodestage.protocol.data_summary import SHEET_FILE, SHEET_FORMAT, SampleSheet
from nodestage.protocol.history import EpochMetrics, OutputHistory, PastAttempt, StoredCheckpoint
from nodestage.protocol.timing import Timing
from nodestage.system.parallel import within

T = TypeVar("T")

REPORT = "report.html"
_MOST_ROWS = 50
_MOST_EPOCHS = 1000
_PACKAGES = ("torch", "torchvision", "timm", *(f"nvidia-dali-cuda{n}0" for n in (11, 12, 13)))


def read_history(output: Output, attempt: int, timing: Timing) -> OutputHistory:
    """Read what `output` holds of the job, up to this attempt. A slow store is not waited for."""
    found = within(timing.quick_call_s, lambda: _read_history(output, attempt), "`output`")
    return replace(found, versions=_versions())


def _read_history(output: Output, attempt: int) -> OutputHistory:
    history = claim.read_history(output, None)
    numbers = [n for n in output.attempts() if history.first_attempt <= n <= attempt][-_MOST_ROWS:]
    commits, more = output.last_commits(history.first_attempt, _MOST_ROWS)
    return OutputHistory(
        metrics=_metrics(output),
        checkpoints=[
            StoredCheckpoint(
                commit.label,
                commit.attempt,
                commit.size_bytes,
                output.url_of(commit),
                commit.written_ns / 1e9,
            )
            for commit in commits
        ],
        more_checkpoints=more,
        attempts=[_past_attempt(output, number) for number in numbers],
        sheet=_stored(output, attempt, SHEET_FILE, SHEET_FORMAT, SampleSheet),
        curves=_stored(output, attempt, CURVES_FILE, CURVES_FORMAT, Curves) or Curves(),
        report=output.store.url_of(REPORT) if REPORT in _beside_logs(output, attempt) else None,
    )


def _past_attempt(output: Output, number: int) -> PastAttempt:
    result = output.result(number)
    record = result or output.claim(number)
    code = record.setup.code.label if record and record.setup and record.setup.code else ""
    if not result:
        return PastAttempt(number, "not recorded", "", code)
    return PastAttempt(number, result.status, result.error.message if result.error else "", code)


def _beside_logs(output: Output, attempt: int) -> list[str]:
    return output.store.names(f"logs/{attempt:04d}")


def _stored(output: Output, attempt: int, name: str, version: int, kind: type[T]) -> T | None:
    with contextlib.suppress(NotFound):
        record = json.loads(output.store.get(f"{logs_path(attempt)}/{name}"))
        if record.get("version") == version:
            return decode(kind, record)
    return None


def _metrics(output: Output) -> list[EpochMetrics]:
    """Read as many epochs as a chart can show. Only the last keeps each rank's figures."""
    try:
        lines = output.store.get(METRICS).splitlines()
    except NotFound:
        return []
    kept = lines[:: -(len(lines) // _MOST_EPOCHS + 1)][::-1]
    epochs = [decode(EpochMetrics, json.loads(line)) for line in kept]
    return [replace(epoch, ranks=[]) for epoch in epochs[:-1]] + epochs[-1:]


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def write_report(output: Output, attempt: int, html: str, timing: Timing) -> str:
    """Store the page beside the attempt's logs, and at the top if the attempt is the newest."""

    def write() -> str:
        paths = [f"logs/{attempt:04d}/{REPORT}"]
        if max(output.attempts(), default=0) == attempt:
            paths.append(REPORT)
        for path in paths:
            output.store.put(path, html.encode())
        return output.store.url_of(paths[-1])

    return within(timing.quick_call_s, write, "`output`")
