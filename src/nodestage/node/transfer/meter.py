"""Counting one dataset's bytes on one node, and reporting the progress."""

from __future__ import annotations

import threading

from nodestage.node.journal import Journal
from nodestage.protocol.events import StagingProgress
from nodestage.system.deadline import Interval

_EVENT_EVERY_S = 0.25


class Meter:
    """Counts the bytes that come in. The counts run on across retries."""

    def __init__(self, dataset: str, journal: Journal) -> None:
        self.origin_bytes = self.peer_bytes = 0
        self.progress_marker = 0
        self.reports_progress = True
        self._dataset = dataset
        self._journal = journal
        self._done = self._total = 0
        self._event = Interval(_EVENT_EVERY_S)
        self._lock = threading.Lock()

    @property
    def received_bytes(self) -> int:
        return self.origin_bytes + self.peer_bytes

    def expect(self, done_bytes: int, total_bytes: int) -> None:
        self._done, self._total = done_bytes, total_bytes

    def add_from_origin(self, size_bytes: int) -> None:
        with self._lock:
            self.origin_bytes += size_bytes
            self._advance(size_bytes)

    def add_from_peer(self, size_bytes: int) -> None:
        with self._lock:
            self.peer_bytes += size_bytes
            self._advance(size_bytes)

    def note_progress(self) -> None:
        """Raise the progress marker without counting bytes, so that a pause is no stall."""
        self.add_from_origin(0)

    def _advance(self, size_bytes: int) -> None:
        self._done += size_bytes
        self.progress_marker += 1
        if self.reports_progress and self._event.due():
            done = min(self._done, self._total or self._done)
            self._journal.emit(StagingProgress(self._dataset, done, self._total))

    def warn(self, text: str) -> None:
        self._journal.notice(text, warning=True)
