"""Emulated data-parallel steps: none starts until every rank of every node has its batch.

Nodes agree on the next step while the present one computes, and steps are laid end to end on the
clock. So the network's latency and a sleep's overshoot do not pass for a slow disk.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Protocol

from nodestage.errors import NodestageError, Stopped
from nodestage.protocol.bench import BatchesReady, ReadyCount, StepTimes
from nodestage.system.deadline import Deadline

_POLL_S = 0.2


class Batches(Protocol):
    def wait_for(self, count: int, timeout_s: float) -> int: ...

    def take(self) -> None: ...


class StepBarrier:
    """On the first node: counts the batches that each node has ready, and keeps the time."""

    def __init__(self, nodes: int) -> None:
        self._ready = [0] * nodes
        self._measuring: Deadline | None = None  # from when every node has a batch
        self._changed = threading.Condition()

    def answer(self, request: BatchesReady) -> ReadyCount:
        with self._changed:
            before = min(self._ready)
            self._ready[request.node] = request.ready
            if min(self._ready) > before:
                self._measuring = self._measuring or Deadline(request.seconds)
                self._changed.notify_all()
            if request.ready >= request.need:
                self._changed.wait_for(lambda: min(self._ready) >= request.need, _POLL_S)
            return ReadyCount(min(self._ready), bool(self._measuring and self._measuring.expired))


def run_steps(
    feed: Batches,
    meet: Callable[[int, int], ReadyCount],
    step_s: float,
    stop: threading.Event,
    first_batch: Deadline,
) -> StepTimes:
    """Take steps until the time is up. As in MLPerf, it is counted from the first step.

    `meet(ready, need)` asks the barrier.
    """
    steps = agreed = 0
    free_at = time.monotonic()  # when the accelerators end the step that they are in
    began = None
    disk_wait_s = 0.0
    while not stop.is_set():
        if agreed <= steps:
            asked_at = max(time.monotonic(), free_at)
            ready = feed.wait_for(steps + 1, _POLL_S)
            disk_wait_s += max(time.monotonic() - asked_at, 0) if steps else 0
            answer = meet(ready, steps + 1)
            free_at = max(time.monotonic(), free_at)
            if answer.over and began is not None:
                seconds = free_at - began
                utilisation = min(steps * step_s / seconds, 1.0)
                return StepTimes(steps, seconds, utilisation, min(disk_wait_s / seconds, 1.0))
            # It runs only so far ahead, so that it soon learns when the time is up.
            agreed = min(answer.ready, steps + math.ceil(_POLL_S / step_s))
            if agreed <= steps:
                if not steps and first_batch.expired:
                    raise NodestageError(
                        f"not every node had a first batch after {first_batch.limit_s:.0f} s. "
                        "Check the disks' health with `dmesg`."
                    )
                continue
        began = free_at if began is None else began
        stop.wait(max(free_at - time.monotonic(), 0))
        feed.take()
        steps, free_at = steps + 1, free_at + step_s
    raise Stopped("Stopped on request.")
