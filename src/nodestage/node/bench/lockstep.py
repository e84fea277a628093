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
from nodestage.protocol.codec import Json

_POLL_S = 0.2
_FIRST_BATCH_S = 600.0


class Batches(Protocol):
    def wait_for(self, count: int, timeout_s: float) -> int: ...

    def take(self) -> None: ...


class Tally:
    """On the first node: how many batches every node has had ready, and when time is up."""

    def __init__(self, nodes: int) -> None:
        self._ready = [0] * nodes
        self._began = math.inf
        self._changed = threading.Condition()

    def answer(self, request: Json) -> Json:
        with self._changed:
            before = min(self._ready)
            self._ready[request["node"]] = request["ready"]
            if min(self._ready) > before:
                self._began = min(self._began, time.monotonic())
                self._changed.notify_all()
            if request["ready"] >= request["need"]:
                self._changed.wait_for(lambda: min(self._ready) >= request["need"], _POLL_S)
            over = time.monotonic() - self._began > request["seconds"]
            return {"ready": min(self._ready), "over": over}


def run_steps(
    feed: Batches, meet: Callable[[int, int], Json], step_s: float, stop: threading.Event
) -> Json:
    """`meet(ready, need)` asks the Tally. The clock starts with the first step, as in MLPerf."""
    steps = agreed = 0
    opened = free_at = time.monotonic()  # when the accelerators end the step that they are in
    began = None
    disk_wait_s = 0.0
    while not stop.is_set():
        if agreed <= steps:
            asked_at = max(time.monotonic(), free_at)
            ready = feed.wait_for(steps + 1, _POLL_S)
            disk_wait_s += max(time.monotonic() - asked_at, 0) if steps else 0
            answer = meet(ready, steps + 1)
            free_at = max(time.monotonic(), free_at)
            if answer["over"] and began is not None:
                seconds = free_at - began
                shares = {"utilisation": steps * step_s, "disk_wait": disk_wait_s}
                shares = {name: min(part_s / seconds, 1.0) for name, part_s in shares.items()}
                return {"steps": steps, "seconds": seconds, **shares}
            agreed = min(answer["ready"], steps + math.ceil(_POLL_S / step_s))  # to hear of the end
            if agreed <= steps:
                if not steps and free_at - opened > _FIRST_BATCH_S:
                    raise NodestageError(
                        f"not every node had a first batch after {_FIRST_BATCH_S:.0f} s. "
                        "Check the disks' health with `dmesg`."
                    )
                continue
        began = free_at if began is None else began
        stop.wait(max(free_at - time.monotonic(), 0))
        feed.take()
        steps, free_at = steps + 1, free_at + step_s
    raise Stopped("Stopped on request.")
