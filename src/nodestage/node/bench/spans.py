"""Reading a random sample of a dataset against the clock, the same way from any store."""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from nodestage.errors import Stopped
from nodestage.node.bench import disk
from nodestage.protocol.codec import Json
from nodestage.stores import FileInfo, Store
from nodestage.stores.base import read_span
from nodestage.system.parallel import in_parallel

MOST_SPANS = 5000  # for one node
_SPAN_BYTES = 16 << 20

Span = tuple[str, int | None, int, int | None]  # a file's path and size, a start and an end


def sample(files: Iterable[FileInfo], ranges: bool, count: int) -> list[Span]:
    """At most `count`, in random order. Large files are cut up if the store reads ranges."""
    chosen: list[Span] = []
    rng, seen = random.Random(0), 0
    for path, size, _ in files:
        spans: list[Span] = [(path, size, 0, size)]
        if ranges and size:
            starts = range(0, size, _SPAN_BYTES)
            spans = [(path, size, at, min(at + _SPAN_BYTES, size)) for at in starts]
        for span in spans:
            seen += 1
            if len(chosen) < count:
                chosen.append(span)
            elif (slot := rng.randrange(seen)) < count:
                chosen[slot] = span
    rng.shuffle(chosen)
    return chosen


class TimedRead:
    def __init__(self, store: Store, seconds: float, stop: threading.Event) -> None:
        self.most_bytes = float("inf")
        self.bytes_per_s: float | None = None
        self.copy_to: Path | None = None
        self._store = store
        self._seconds = seconds
        self._stop = stop
        self._lock = threading.Lock()
        self._bytes = 0
        self._files = self._began = 0.0

    def run(self, spans: list[Span], readers: int) -> Json:
        if self._store.is_local:
            for path in {span[0] for span in spans}:
                with contextlib.suppress(OSError):  # reading it will say what is wrong
                    disk.forget(self._store.url_of(path))
        self._began = time.monotonic()
        in_parallel(lambda numbered: self._read(*numbered), enumerate(spans), readers)
        seconds = time.monotonic() - self._began
        return {"bytes": self._bytes, "files": self._files, "seconds": seconds}

    def _enough(self) -> bool:
        return self._bytes >= self.most_bytes or time.monotonic() - self._began > self._seconds

    def _read(self, number: int, span: Span) -> None:
        path, size, start, end = span
        if self._enough():
            return
        with contextlib.ExitStack() as stack:
            copy = self.copy_to and stack.enter_context((self.copy_to / str(number)).open("wb"))
            chunks = read_span(self._store, FileInfo(path, size, ""), start, end, self._stop)
            for chunk in stack.enter_context(contextlib.closing(chunks)):
                if copy:
                    copy.write(chunk)
                with self._lock:
                    self._bytes += len(chunk)
                    self._files += len(chunk) / size if size else 0
                due_at = self._began + self._bytes / (self.bytes_per_s or float("inf"))
                if self._stop.wait(max(due_at - time.monotonic(), 0)):
                    raise Stopped("Stopped on request.")
                if self._enough():
                    return
        with self._lock:
            self._files += not size
