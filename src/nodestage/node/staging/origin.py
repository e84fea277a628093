"""Reading from the source while counting the bytes and reporting progress."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from nodestage.node.staging.streams import Chunks
from nodestage.stores import FileInfo, Store
from nodestage.stores.base import read_span

_REPORT_EVERY_S = 0.25


class Origin:
    def __init__(
        self, store: Store, report: Callable[[int, int], None], warn: Callable[[str], None]
    ) -> None:
        self.store = store
        self.warn = warn
        self.halt = threading.Event()
        self.read_bytes = 0
        self.kept_bytes = 0  # what an earlier try finished
        self.total_bytes = 0
        self._report = report
        self._reported_at = 0.0
        self._lock = threading.Lock()

    def read(self, file: FileInfo, start: int, end: int | None) -> Chunks:
        for chunk in read_span(self.store, file, start, end, self.halt):
            with self._lock:
                self.read_bytes += len(chunk)
                if time.monotonic() - self._reported_at > _REPORT_EVERY_S:
                    self._reported_at = time.monotonic()
                    done = self.read_bytes + self.kept_bytes
                    self._report(min(done, self.total_bytes or done), self.total_bytes)
            yield chunk
