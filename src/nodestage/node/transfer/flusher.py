"""Sending a copy to the disk while it is being made, and out of the page cache if it is large."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Generator

from nodestage.node.transfer.tree import TreeWriter, Written
from nodestage.system.cgroups import memory_bytes
from nodestage.system.files import sync_filesystem

_EVERY_S = 0.1
_LEAST_BYTES = 16 << 20
_CACHED_FRACTION = 0.25  # of the memory, for the latest large writes, which peers will ask for


class _Flusher:
    def __init__(self, tree: TreeWriter) -> None:
        self.failures: list[OSError] = []
        self.over = threading.Event()
        self._tree = tree
        self._cached: collections.deque[Written] = collections.deque()
        self._room_bytes = memory_bytes() * _CACHED_FRACTION

    def run(self) -> None:
        tree, flushed_bytes = self._tree, self._tree.reservation.used.bytes
        while not self.failures and not self.over.wait(_EVERY_S):
            if tree.reservation.used.bytes - flushed_bytes >= _LEAST_BYTES:
                flushed_bytes = tree.reservation.used.bytes
                spans = [tree.large_writes.popleft() for _ in range(len(tree.large_writes))]
                try:
                    sync_filesystem(tree.root.parent)
                except OSError as error:
                    self.failures.append(error)
                self._forget_older(spans)

    def _forget_older(self, flushed: list[Written]) -> None:
        self._cached += flushed
        self._room_bytes -= sum(span.length for span in flushed)
        while self._room_bytes < 0:
            path, offset, length = self._cached.popleft()
            self._room_bytes += length
            with contextlib.suppress(OSError), open(f"{self._tree.root}/{path}", "rb", 0) as file:
                os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def flushing(tree: TreeWriter) -> Generator[None]:
    """Sync the tree's file system in the background, so that publishing has little to wait for.

    Left alone, the kernel begins only after 30 s, or once a tenth of the memory is dirty.
    """
    flusher = _Flusher(tree)
    (thread := threading.Thread(target=flusher.run, daemon=True, name="flush")).start()
    try:
        yield
    finally:
        flusher.over.set()
    thread.join()
    for error in flusher.failures:  # the kernel tells of a failed write only once
        raise error
