"""Sending what a node's ranks print to Prefect's log, in few and short records.

Prefect Cloud's smallest plan takes 500 records a minute, and cuts each at 25,000 bytes of JSON.
"""

from __future__ import annotations

import collections
import contextvars
import json
import threading
from collections.abc import Callable

_RECORD_BYTES = 23_000
_RECORDS_PER_ROUND = 2
_MOST_HELD_BYTES = 10 * _RECORD_BYTES


def round_s(index: int, nodes: int) -> float:
    """Return a node's pause between rounds. All the later nodes together get two a second."""
    return max((nodes - 1) / 2, 1.0) if index else 1.0


class RankOutputLog:
    """Holds the lines until the next round. If they come faster than that, the oldest are lost."""

    def __init__(self, log: Callable[[str], None], round_s: float) -> None:
        self._log = log
        self._round_s = round_s
        self._lines: collections.deque[tuple[str, int]] = collections.deque()
        self._held_bytes = self._left_out = 0
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()

    def add(self, lines: list[str]) -> None:
        with self._lock:
            for line in lines:
                while (size_bytes := len(json.dumps(line))) > _RECORD_BYTES:
                    line = f"{line[: len(line) // 2]}…"
                self._lines.append((line, size_bytes))
                self._held_bytes += size_bytes
            while self._held_bytes > _MOST_HELD_BYTES:
                self._take()
                self._left_out += 1
            if not self._timer:
                self._round()

    def flush(self) -> None:
        """Send all that is held, as the step has ended."""
        with self._lock:
            while self._lines:
                self._send_record()
            if self._timer:
                self._timer.cancel()
                self._timer = None

    def _round(self) -> None:
        with self._lock:
            self._timer = None
            if not self._lines:
                return
            for _ in range(_RECORDS_PER_ROUND):
                self._send_record()
            in_this_task = contextvars.copy_context().run
            self._timer = threading.Timer(self._round_s, in_this_task, [self._round])
            self._timer.daemon = True
            self._timer.start()

    def _send_record(self) -> None:
        record = [f"[{self._left_out:,} lines are only in the log files]"] * bool(self._left_out)
        self._left_out, room_bytes = 0, _RECORD_BYTES
        while self._lines and (room_bytes := room_bytes - self._lines[0][1]) >= 0:
            record.append(self._take())
        if record:
            self._log("\n".join(record))

    def _take(self) -> str:
        line, size_bytes = self._lines.popleft()
        self._held_bytes -= size_bytes
        return line
