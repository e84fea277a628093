"""Reading from the source: within this node's part of the job's limits, and counted."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor

from nodestage.errors import Stopped
from nodestage.node.archives.streams import Chunks
from nodestage.node.transfer.meter import Meter
from nodestage.stores import FileInfo, Store
from nodestage.stores.base import read_span
from nodestage.system.deadline import Deadline

_LEAST_REQUEST_BYTES, _REQUEST_BYTES = 2 << 20, 8 << 20
_REQUESTS_AHEAD = 8


class OriginReader:
    def __init__(
        self,
        store: Store,
        meter: Meter,
        requests: int,
        bytes_per_s: float | None,
        heartbeat_s: float,
    ) -> None:
        self.store = store
        self.meter = meter
        self.requests = requests
        self.halt = threading.Event()
        self.relayed: Callable[[FileInfo, int], Chunks] | None = None  # in place of `stream`
        self._slots = threading.Semaphore(requests)
        self._bytes_per_s = bytes_per_s
        self._heartbeat_s = heartbeat_s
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
                self.meter.add_from_origin(0)  # peers must not take the pause for a stall
        if self.halt.is_set():
            raise Stopped("Stopped on request.")

    def read(self, file: FileInfo, start: int, end: int | None) -> Chunks:
        with self._slots:
            for chunk in read_span(self.store, file, start, end, self.halt):
                self.meter.add_from_origin(len(chunk))
                self._pace(len(chunk))
                yield chunk

    def stream(self, file: FileInfo, start: int) -> Chunks:
        """Yield the rest of a file in order. A large one on a server is read in parallel."""
        size, store = file.size or 0, self.store
        if self.relayed:
            yield from self.relayed(file, start)
            return
        if store.is_local or not store.ranges or size - start <= 4 * _REQUEST_BYTES:
            yield from self.read(file, start, file.size)
            return
        # What is read ahead reaches the peers last of all, so it is kept to an eighth of the file.
        step = min(max(size // (8 * _REQUESTS_AHEAD), _LEAST_REQUEST_BYTES), _REQUEST_BYTES)
        ahead: collections.deque[Future[list[bytes]]] = collections.deque()
        pool = ThreadPoolExecutor(min(_REQUESTS_AHEAD, self.requests), thread_name_prefix="range")
        try:
            for number, at in enumerate(range(start, size, step)):
                ahead.append(pool.submit(list, self.read(file, at, min(at + step, size))))
                # The window opens by degrees, since a zip's reader may soon jump elsewhere.
                while len(ahead) > min(number // 2, _REQUESTS_AHEAD - 1):
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
