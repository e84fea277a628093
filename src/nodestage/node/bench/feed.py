"""Each emulated accelerator's read threads, which keep a bounded number of batches ahead of it."""

from __future__ import annotations

import itertools
import random
import threading
from pathlib import Path

from nodestage.node.bench import disk
from nodestage.system.deadline import Deadline

# For each read thread, as in PyTorch's DataLoader.
_BATCHES_AHEAD = 2


class EmulatedFeed:
    """Reads batches for one node's ranks. A batch is ready when all of them have theirs."""

    def __init__(
        self,
        files: list[Path],
        ranks: int,
        threads: int,
        batch_bytes: int,
        direct: bool,
        close_s: float,
    ) -> None:
        self.read_bytes = [0] * ranks
        self._order = itertools.cycle(random.Random(0).sample(files, len(files)))
        self._batch_bytes = batch_bytes
        self._direct = direct
        self._close_s = close_s  # for the reads under way to return
        self._ahead = _BATCHES_AHEAD * threads
        self._taken = 0
        self._closed = False
        self._failure: Exception | None = None
        lock = threading.Lock()
        self._more, self._may_read = threading.Condition(lock), threading.Condition(lock)
        self._threads = [
            threading.Thread(target=self._read, args=(rank,), daemon=True, name="feed")
            for rank in range(ranks)
            for _ in range(threads)
        ]

    def __enter__(self) -> EmulatedFeed:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._may_read:
            self._closed = True
            self._may_read.notify_all()
        limit = Deadline(self._close_s)
        for thread in self._threads:
            thread.join(limit.remaining_s)

    def _ready(self) -> int:
        return min(self.read_bytes) // self._batch_bytes

    def wait_for(self, count: int, timeout_s: float) -> int:
        """Wait until `count` batches have been ready, and return how many have been so far."""
        with self._more:
            self._more.wait_for(lambda: self._failure or self._ready() >= count, timeout_s)
            if self._failure:
                raise self._failure
            return self._ready()

    def take(self) -> None:
        with self._may_read:
            self._taken += 1
            self._may_read.notify_all()

    def _read(self, rank: int) -> None:
        try:
            with disk.new_buffer() as buffer:
                while not self._closed:
                    with self._may_read:
                        path = next(self._order)
                    for size_bytes in disk.read_chunks(path, buffer, self._direct):
                        if not self._count(rank, size_bytes):
                            return
        except Exception as error:
            with self._more:
                self._failure = error
                self._more.notify()

    def _count(self, rank: int, size_bytes: int) -> bool:
        """Count a read, and wait until the rank may read more. False once the feed is closed."""
        with self._may_read:
            ready = self._ready()
            self.read_bytes[rank] += size_bytes
            if self._ready() > ready:
                self._more.notify()
            while not self._closed and (
                self.read_bytes[rank] >= (self._taken + self._ahead) * self._batch_bytes
            ):
                self._may_read.wait()
            return not self._closed
