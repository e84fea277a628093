"""Reading the relay's journal, once for all nodes. `protocol/relay.py` describes the relay."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace

from nodestage.protocol.codec import Json, decode
from nodestage.protocol.events import Heartbeat
from nodestage.protocol.relay import HeldEvents
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline


class RelayReader:
    """Keeps a copy of what each node's journal holds back."""

    def __init__(self, read: Callable[[int], tuple[list[Json], int]], timing: Timing) -> None:
        self._read = read
        self._timing = timing
        self._cursor = 0
        self._held: dict[int, tuple[HeldEvents, Deadline]] = {}  # and until when that counts
        self._pause = Deadline(0)
        self._lock = threading.Lock()

    def held(self, node: int) -> HeldEvents | None:
        with self._lock:
            if self._pause.expired:
                try:
                    self._catch_up()
                finally:  # or with no connection, each node's thread would try in turn
                    self._pause = Deadline(self._timing.heartbeat_s / 2)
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
