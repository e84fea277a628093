"""Reading from the source: within this node's share of the job's limits, and counted."""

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

_LEAST_BLOCK_BYTES, _BLOCK_BYTES = 2 << 20, 8 << 20
_BLOCKS_AHEAD = 8


class OriginReader:
    def __init__(
        self, store: Store, meter: Meter, requests: int, bytes_per_s: float | None
    ) -> None:
        self.store = store
        self.meter = meter
        self.requests = requests
        self.halt = threading.Event()
        self.relayed: Callable[[FileInfo, int], Chunks] | None = None  # in place of `stream`
        self._slots = threading.Semaphore(requests)
        self._bytes_per_s = bytes_per_s
        self._free_at = time.monotonic()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def request(self, size_bytes: int) -> Generator[None]:
        """For a read that does not pass through here."""
        with self._slots:
            self._pace(size_bytes)
            yield
        self.meter.add("origin", size_bytes)

    def _pace(self, size_bytes: int) -> None:
        if self._bytes_per_s:
            with self._lock:
                now = time.monotonic()
                self._free_at = max(self._free_at, now - 0.1) + size_bytes / self._bytes_per_s
                wait_s = self._free_at - now
            while wait_s > 0 and not self.halt.wait(min(wait_s, 1)):
                self.meter.add("origin", 0)  # peers must not take the pause for a stall
                wait_s -= 1
        if self.halt.is_set():
            raise Stopped("Stopped on request.")

    def read(self, file: FileInfo, start: int, end: int | None) -> Chunks:
        with self._slots:
            for chunk in read_span(self.store, file, start, end, self.halt):
                self.meter.add("origin", len(chunk))
                self._pace(len(chunk))
                yield chunk

    def stream(self, file: FileInfo, start: int) -> Chunks:
        """The rest of a file in order. A large one on a server is read in parallel ranges."""
        size, store = file.size or 0, self.store
        if self.relayed:
            yield from self.relayed(file, start)
            return
        if store.is_local or not store.ranges or size - start <= 4 * _BLOCK_BYTES:
            yield from self.read(file, start, file.size)
            return
        # What is read ahead reaches the peers last of all, so it is kept to an eighth of the file.
        block = min(max(size // (8 * _BLOCKS_AHEAD), _LEAST_BLOCK_BYTES), _BLOCK_BYTES)
        ahead: collections.deque[Future[list[bytes]]] = collections.deque()
        pool = ThreadPoolExecutor(min(_BLOCKS_AHEAD, self.requests), thread_name_prefix="range")
        try:
            for number, at in enumerate(range(start, size, block)):
                ahead.append(pool.submit(list, self.read(file, at, min(at + block, size))))
                # The window opens by degrees, since a zip's reader may soon jump elsewhere.
                while len(ahead) > min(number // 2, _BLOCKS_AHEAD - 1):
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
