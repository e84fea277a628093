"""Measures where each rank's time goes, and finds which rank the others wait for.

Ranks keep in step, so their steps all take as long. What differs is how much of a step each
needs for itself: for its data, and then until its own gradients are ready.
"""

from __future__ import annotations

import collections
import enum
import itertools
import statistics
import time
from typing import Any

import numpy as np
import torch

from nodestage.trainer.metrics import Cause, RankSpeed, Straggler

# A straggler needs this much longer than the other ranks' median.
_STRAGGLING = 0.1


class StepPhase(enum.IntEnum):
    """What a part of a step is spent on."""

    WAIT = 0  # for data
    COMPUTE = 1  # until this rank's own gradients are ready
    REST = 2  # the all-reduce and the optimizer


class Stopwatch:
    """Times the phases of each step.

    On a GPU it reads the stream's own clock, some steps later, so that it never stalls the stream.
    """

    def __init__(self, cuda: bool) -> None:
        self._cuda = cuda
        self._marks: list[tuple[StepPhase, Any]] = []
        self._unread: collections.deque[list[tuple[StepPhase, Any]]] = collections.deque()
        self._steps: list[list[float]] = []
        self._images = 0

    def start(self) -> None:
        self._marks = []
        self.mark(StepPhase.REST)

    def mark(self, spent_on: StepPhase) -> None:
        """Count the time since the last mark towards that phase."""
        now: Any = time.perf_counter()
        if self._cuda:
            now = torch.cuda.Event(enable_timing=True)
            now.record()
        self._marks.append((spent_on, now))

    def stop(self, images: int) -> None:
        self.mark(StepPhase.REST)
        self._unread.append(self._marks)
        self._marks, self._images = [], self._images + images
        while self._unread and (not self._cuda or self._unread[0][-1][1].query()):
            self._read(self._unread.popleft())

    def speed(self, rank: int, node: str) -> RankSpeed:
        """Sum up the steps since the last call."""
        if self._cuda:
            torch.cuda.synchronize()
        while self._unread:
            self._read(self._unread.popleft())
        steps, images = np.array(self._steps), self._images
        self._steps, self._images = [], 0
        whole_ms = 1000 * steps.sum(axis=1)
        return RankSpeed(
            rank=rank,
            node=node,
            images_per_s=round(images / float(steps.sum()), 1),
            step_ms=round(float(whole_ms.mean()), 2),
            step_ms_p50=round(float(np.percentile(whole_ms, 50)), 2),
            step_ms_p95=round(float(np.percentile(whole_ms, 95)), 2),
            data_wait=round(float(steps[:, StepPhase.WAIT].sum() / steps.sum()), 4),
            compute_ms=round(1000 * float(steps[:, StepPhase.COMPUTE].mean()), 2),
        )

    def _read(self, marks: list[tuple[StepPhase, Any]]) -> None:
        seconds = [0.0, 0.0, 0.0]
        for (_, before), (spent_on, after) in itertools.pairwise(marks):
            seconds[spent_on] += before.elapsed_time(after) / 1000 if self._cuda else after - before
        self._steps.append(seconds)


def straggler(ranks: list[RankSpeed]) -> Straggler | None:
    """The rank that needs clearly more time for itself than the others do, if there is one."""

    def wait_ms(rank: RankSpeed) -> float:
        return rank.data_wait * rank.step_ms

    def own_ms(rank: RankSpeed) -> float:
        return wait_ms(rank) + rank.compute_ms

    *others, slowest = sorted(ranks, key=own_ms)
    usual_ms = statistics.median(map(own_ms, others)) if others else 0
    if not usual_ms or own_ms(slowest) < (1 + _STRAGGLING) * usual_ms:
        return None
    more_wait_ms = wait_ms(slowest) - statistics.median(map(wait_ms, others))
    more_compute_ms = slowest.compute_ms - statistics.median(rank.compute_ms for rank in others)
    cause = Cause.DATA if more_wait_ms > more_compute_ms else Cause.COMPUTE
    return Straggler(slowest.rank, slowest.node, cause, round(own_ms(slowest) / usual_ms - 1, 3))
