"""Reading from the source: within this node's part of the job's limits, and counted."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Generator

from nodestage.errors import Stopped
from nodestage.node.archives.streams import Chunks
from nodestage.node.transfer.meter import Meter
from nodestage.protocol.job import ResolvedJob
from nodestage.stores import FileInfo, Store, transfers
from nodestage.system.deadline import Deadline

_MOST_REQUESTS = 1024  # for all nodes together, unless the job says


class OriginReader:
    def __init__(self, store: Store, meter: Meter, job: ResolvedJob, readers: int) -> None:
        """`readers` is the number of nodes among which the job's limits are divided."""
        self.store = store
        self.meter = meter
        self.requests = max(1, (job.origin_requests or _MOST_REQUESTS) // readers)
        if job.origin_requests and store.concurrency.most > 1:
            store.concurrency.allow(self.requests)
        self.halt = threading.Event()
        self.relayed: Callable[[FileInfo, int], Chunks] | None = None  # in place of `stream`
        self._slots = threading.Semaphore(self.requests)
        self._bytes_per_s = job.origin_bytes_per_s and job.origin_bytes_per_s / readers
        self._heartbeat_s = job.timing.heartbeat_s
        self._free_at = time.monotonic()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def request(self, size_bytes: int) -> Generator[None]:
        """Apply the limits to a read that the caller makes itself, and count it."""
        with self._slots:
            self._pace(size_bytes)
            yield
        self.meter.add_from_origin(size_bytes)

    def _pace(self, size_bytes: int) -> None:
        """Wait as long as these bytes take at the permitted bandwidth."""
        if self._bytes_per_s:
            with self._lock:
                now = time.monotonic()
                self._free_at = max(self._free_at, now - 0.1) + size_bytes / self._bytes_per_s
                pause = Deadline(self._free_at - now)
            while (left_s := pause.remaining_s) and not self.halt.wait(
                min(left_s, self._heartbeat_s)
            ):
                self.meter.note_progress()
        if self.halt.is_set():
            raise Stopped("Stopped on request.")

    def read(self, file: FileInfo, start: int, end: int | None) -> Chunks:
        with self._slots:
            for chunk in transfers.read(self.store, file, start, end, self.halt):
                self.meter.add_from_origin(len(chunk))
                self._pace(len(chunk))
                yield chunk

    def read_whole(self, file: FileInfo) -> bytes | memoryview:
        """Return a small file. It mostly comes in one chunk, which is then not copied."""
        chunks = list(self.read(file, 0, file.size))
        return memoryview(chunks[0]) if len(chunks) == 1 else b"".join(chunks)

    def stream(self, file: FileInfo, start: int, *, may_jump: bool) -> Chunks:
        """Yield the rest of a file of known size, in order."""
        if self.relayed:
            return self.relayed(file, start)
        read = functools.partial(self.read, file)
        return transfers.read_ahead(self.store, read, start, file.size or 0, eager=not may_jump)
