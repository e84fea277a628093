"""Timing the reads of a random sample of a dataset, the same way from any store."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Iterable
from pathlib import Path

from nodestage.errors import Stopped
from nodestage.node.bench import disk
from nodestage.protocol.bench import Span, Transfer
from nodestage.stores import FileInfo, Store
from nodestage.stores.retries import read_span
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_parallel

MOST_SPANS = 5000  # for one node
_SPAN_BYTES = 16 << 20


def sample(files: Iterable[FileInfo], ranges: bool, count: int) -> list[Span]:
    """Draw at most `count` spans at random. Large files are cut up if the store reads ranges."""
    chosen: list[Span] = []
    rng, seen = random.Random(0), 0
    for path, size, _ in files:
        bounds = [(0, size)]
        if ranges and size:
            starts = range(0, size, _SPAN_BYTES)
            bounds = [(at, min(at + _SPAN_BYTES, size)) for at in starts]
        for start, end in bounds:
            seen += 1
            if len(chosen) < count:
                chosen.append(Span(path, size, start, end))
            elif (slot := rng.randrange(seen)) < count:
                chosen[slot] = Span(path, size, start, end)
    rng.shuffle(chosen)
    return chosen


class TimedRead:
    """Reads spans in several threads, until they, the time or `most_bytes` run out."""

    def __init__(self, store: Store, seconds: float, stop: threading.Event) -> None:
        self.most_bytes = float("inf")
        self.bytes_per_s: float | None = None
        self.copy_to: Path | None = None
        self._store = store
        self._limit = Deadline(seconds)
        self._stop = stop
        self._lock = threading.Lock()
        self._bytes = 0
        self._files = 0.0

    def run(self, node: str, spans: list[Span], readers: int) -> Transfer:
        if self._store.is_local:
            for path in {span.path for span in spans}:
                with contextlib.suppress(OSError):  # reading it will say what is wrong
                    disk.forget(self._store.url_of(path))
        self._limit.restart()
        in_parallel(lambda numbered: self._read(*numbered), enumerate(spans), readers)
        return Transfer(node, self._bytes, self._files, self._limit.elapsed_s)

    def _enough(self) -> bool:
        return self._bytes >= self.most_bytes or self._limit.expired

    def _read(self, number: int, span: Span) -> None:
        file, size = FileInfo(span.path, span.size, ""), span.size
        if self._enough():
            return
        with contextlib.ExitStack() as stack:
            copy = self.copy_to and stack.enter_context((self.copy_to / str(number)).open("wb"))
            chunks = read_span(self._store, file, span.start, span.end, self._stop)
            for chunk in stack.enter_context(contextlib.closing(chunks)):
                if copy:
                    copy.write(chunk)
                with self._lock:
                    self._bytes += len(chunk)
                    self._files += len(chunk) / size if size else 0
                due_s = self._bytes / (self.bytes_per_s or float("inf"))
                if self._stop.wait(max(due_s - self._limit.elapsed_s, 0)):
                    raise Stopped("Stopped on request.")
                if self._enough():
                    return
        with self._lock:
            self._files += not size
