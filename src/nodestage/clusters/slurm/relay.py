"""Reading the relay's journal, once for all nodes. `protocol/relay.py` describes the relay."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace

from nodestage.protocol.codec import Json, decode
from nodestage.protocol.events import Heartbeat
from nodestage.protocol.relay import HeldEvents
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline, Interval
from nodestage.system.parallel import in_background


class RelayReader:
    """Keeps a copy of what each node's journal holds back."""

    def __init__(self, read: Callable[[int], tuple[list[Json], int]], timing: Timing) -> None:
        self._read = read
        self._timing = timing
        self._cursor = 0
        self._held: dict[int, tuple[HeldEvents, Deadline]] = {}  # and until when that counts
        self._look = Interval(timing.heartbeat_s / 2)
        self._reading: Future[None] | None = None
        self._wait_limit = Deadline(timing.quiet_s)
        self._lock = threading.Lock()

    def held(self, node: int) -> HeldEvents | None:
        """Return the node's held events, or None if none of its reports has been read of late.

        It waits at most `quiet_s` for a read of the relay, and raises none of its errors.
        """
        with self._lock:
            if self._reading is None or (self._reading.done() and self._look.due()):
                self._reading = in_background(self._catch_up, "relay")
                self._wait_limit.restart()
            reading = self._reading
        wait([reading], self._wait_limit.remaining_s)
        held, fresh = self._held.get(node, (None, Deadline(0)))
        return None if fresh.expired else held

    def _catch_up(self) -> None:
        while (found := self._read(self._cursor))[0]:
            records, self._cursor = found
            for record in records:
                if isinstance(report := decode(HeldEvents | Heartbeat, record), HeldEvents):
                    self._add(report)

    def _add(self, report: HeldEvents) -> None:
        before = self._held[report.node][0].events if report.node in self._held else []
        by_number = {event["n"]: event for event in (*before, *report.events)}
        events = [event for number, event in by_number.items() if number >= report.written]
        self._held[report.node] = replace(report, events=events), Deadline(self._timing.quiet_s)
