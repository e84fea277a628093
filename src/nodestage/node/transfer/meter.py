"""Counting one dataset's bytes on one node, and reporting the progress."""

from __future__ import annotations

import threading
import time
from typing import Literal

from nodestage.node.journal import Journal
from nodestage.protocol.events import StagingProgress

_REPORT_EVERY_S = 0.25


class Meter:
    """Its counts run on across retries."""

    def __init__(self, dataset: str, journal: Journal) -> None:
        self.bytes = {"origin": 0, "peer": 0}
        self.pulse = 0  # rises with every sign of work
        self._dataset = dataset
        self._journal = journal
        self._done = self._total = 0
        self._reported_at = 0.0
        self._lock = threading.Lock()

    def expect(self, done_bytes: int, total_bytes: int) -> None:
        self._done, self._total = done_bytes, total_bytes

    def add(self, kind: Literal["origin", "peer"], size_bytes: int) -> None:
        with self._lock:
            self.bytes[kind] += size_bytes
            self._done += size_bytes
            self.pulse += 1
            if time.monotonic() - self._reported_at > _REPORT_EVERY_S:
                self._reported_at = time.monotonic()
                done = min(self._done, self._total or self._done)
                self._journal.emit(StagingProgress(self._dataset, done, self._total))

    def warn(self, text: str) -> None:
        self._journal.notice(text, warning=True)
