"""The report's two errands to `output`, which only the nodes can open. Both are bounded."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import platform
from collections.abc import Callable
from typing import TypeVar

from nodestage.errors import NotFound
from nodestage.node.checkpoints import claim
from nodestage.output.folder import METRICS, Output
from nodestage.protocol.codec import Json
from nodestage.system.parallel import within

T = TypeVar("T")

REPORT = "report.html"
_PATIENCE_S = 10.0
_MOST_ROWS = 50
_MOST_EPOCHS = 1000
_PACKAGES = ("torch", "torchvision", "timm", *(f"nvidia-dali-cuda{n}0" for n in (11, 12, 13)))


def within_patience(work: Callable[[], T]) -> T:
    return within(_PATIENCE_S, work, "`output`")


def gather(output: Output, attempt: int) -> Json:
    """What `output` holds of the job, up to this attempt."""
    history = claim.read_history(output, None)
    numbers = [n for n in output.attempts() if history.first_attempt <= n <= attempt][-_MOST_ROWS:]
    results = {number: output.record(number, "result") or {} for number in numbers}
    return {
        "metrics": _metrics(output),
        "checkpoints": [
            {
                "name": commit.name,
                "attempt": commit.age_order[0],
                "bytes": sum(file["size"] for file in commit.files),
                "url": output.url_of(commit),
            }
            for commit in history.commits[-_MOST_ROWS:]
        ],
        "more_checkpoints": max(len(history.commits) - _MOST_ROWS, 0),
        "attempts": [
            {
                "attempt": number,
                "status": result.get("status", "not recorded"),
                "error": (result.get("error") or {}).get("message", ""),
            }
            for number, result in results.items()
        ],
        "versions": _versions(),
        "report": output.store.url_of(REPORT) if REPORT in _beside_logs(output, attempt) else None,
    }


def _beside_logs(output: Output, attempt: int) -> list[str]:
    return output.store.names(f"logs/{attempt:04d}")


def _metrics(output: Output) -> list[Json]:
    """Thinned to what a chart can show. Only the last epoch keeps its figures for each rank."""
    try:
        lines = output.store.get(METRICS).splitlines()
    except NotFound:
        return []
    epochs = [json.loads(line) for line in lines[:: -(len(lines) // _MOST_EPOCHS + 1)][::-1]]
    return [{**epoch, "ranks": []} for epoch in epochs[:-1]] + epochs[-1:]


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def publish(output: Output, attempt: int, html: str) -> str:
    """Each run's stays beside its logs. The one at the top is the newest attempt's."""
    paths = [f"logs/{attempt:04d}/{REPORT}"]
    if max(output.attempts(), default=0) == attempt:
        paths.append(REPORT)
    for path in paths:
        output.store.put(path, html.encode())
    return output.store.url_of(paths[-1])
