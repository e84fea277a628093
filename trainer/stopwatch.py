"""Where each rank's time goes, and which rank the others wait for.

Ranks keep in step, so their steps all take as long. What differs is how much of a step each
needs for itself: for its data, and then until its own gradients are ready.
"""

from __future__ import annotations

import collections
import statistics
import time
from typing import Any

import numpy as np
import torch

from nodestage.protocol.codec import Json

# A straggler needs this much longer than the other ranks' median.
_STRAGGLING = 0.1
WAIT, COMPUTE, REST = range(3)


class Stopwatch:
    """On a GPU it reads the stream's own clock, some steps later, so that it never stalls it."""

    def __init__(self, cuda: bool) -> None:
        self._cuda = cuda
        self._marks: list[tuple[int, Any]] = []
        self._unread: collections.deque[list[tuple[int, Any]]] = collections.deque()
        self._steps: list[list[float]] = []
        self._images = 0

    def start(self) -> None:
        self._marks = []
        self.mark(REST)

    def mark(self, spent_on: int) -> None:
        """The time since the last mark went on that."""
        now: Any = time.perf_counter()
        if self._cuda:
            now = torch.cuda.Event(enable_timing=True)
            now.record()
        self._marks.append((spent_on, now))

    def stop(self, images: int) -> None:
        self.mark(REST)
        self._unread.append(self._marks)
        self._marks, self._images = [], self._images + images
        while self._unread and (not self._cuda or self._unread[0][-1][1].query()):
            self._read(self._unread.popleft())

    def figures(self) -> Json:
        """Of the steps since the last call."""
        if self._cuda:
            torch.cuda.synchronize()
        while self._unread:
            self._read(self._unread.popleft())
        steps, images = np.array(self._steps), self._images
        self._steps, self._images = [], 0
        whole_ms = 1000 * steps.sum(axis=1)
        return {
            "images_per_s": round(images / float(steps.sum()), 1),
            "step_ms": round(float(whole_ms.mean()), 2),
            "step_ms_p50": round(float(np.percentile(whole_ms, 50)), 2),
            "step_ms_p95": round(float(np.percentile(whole_ms, 95)), 2),
            "data_wait": round(float(steps[:, WAIT].sum() / steps.sum()), 4),
            "compute_ms": round(1000 * float(steps[:, COMPUTE].mean()), 2),
        }

    def _read(self, marks: list[tuple[int, Any]]) -> None:
        seconds = [0.0, 0.0, 0.0]
        for (_, before), (spent_on, after) in zip(marks, marks[1:], strict=False):  # noqa: RUF007
            seconds[spent_on] += before.elapsed_time(after) / 1000 if self._cuda else after - before
        self._steps.append(seconds)


def straggler(ranks: list[Json]) -> Json | None:
    def needs(rank: Json) -> tuple[float, float]:
        return rank["data_wait"] * rank["step_ms"], rank["compute_ms"]

    *others, slowest = sorted(ranks, key=lambda rank: sum(needs(rank)))
    usual_ms = statistics.median(sum(needs(rank)) for rank in others) if others else 0
    if not usual_ms or sum(needs(slowest)) < (1 + _STRAGGLING) * usual_ms:
        return None
    data_ms, compute_ms = (
        needs(slowest)[part] - statistics.median(needs(rank)[part] for rank in others)
        for part in (WAIT, COMPUTE)
    )
    return {
        "rank": slowest["rank"],
        "node": slowest["node"],
        "cause": "data" if data_ms > compute_ms else "compute",
        "slower_by": round(sum(needs(slowest)) / usual_ms - 1, 3),
    }


def over_ranks(ranks: list[Json]) -> Json:
    return {
        "step_ms": round(statistics.mean(rank["step_ms"] for rank in ranks), 2),
        "data_wait": round(statistics.mean(rank["data_wait"] for rank in ranks), 4),
        "ranks": ranks,
        "straggler": straggler(ranks),
    }
