"""Copying spans of the source's files into a tree."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from nodestage.node.cache.ledger import Range
from nodestage.node.transfer.origin import OriginReader
from nodestage.node.transfer.tree import TreeWriter, inside_path
from nodestage.stores import FileInfo, transfers
from nodestage.stores.base import CHUNK_BYTES
from nodestage.stores.workers import Job
from nodestage.system.checksums import crc32


class SpanCopier:
    def __init__(
        self, origin: OriginReader, tree: TreeWriter, basename: str, total_bytes: int
    ) -> None:
        """The spans are short enough that `total_bytes` keep every connection busy."""
        self._origin = origin
        self._store = origin.store
        self._tree = tree
        self._basename = basename
        self._span_bytes = transfers.span_bytes(origin.store, total_bytes)

    def path_of(self, file: FileInfo) -> str:
        path = file.path or self._basename
        return path if self._store.is_local else inside_path(path)

    def jobs(
        self, file: FileInfo, start: int, end: int, done: Callable[[int], None]
    ) -> Iterator[Job]:
        """Yield the requests for these bytes, all within one range. `done` gets their CRC-32."""
        may_split = self._store.ranges and not self._store.concurrency.throttled
        step = self._span_bytes if may_split else transfers.LONGEST_SPAN_BYTES
        return transfers.span_jobs(start, end, step, functools.partial(self.copy, file), done)

    def copy(self, file: FileInfo, start: int, end: int) -> int:
        """Make one request, and return the CRC-32 of its bytes."""
        path = self.path_of(file)
        if end - start == file.size and end <= CHUNK_BYTES:
            self._tree.write_small([(path, content := self._origin.read_whole(file))])
            checksum = crc32(content)
        else:
            with contextlib.closing(self._origin.read(file, start, end)) as chunks:
                if end - start == file.size:
                    checksum = self._tree.write(path, chunks)[0][3]
                else:
                    checksum = self._tree.write_at(path, start, chunks)[0][3]
        if self._store.is_executable(file.path):
            self._tree.make_executable(path)
        return checksum

    def copy_whole(self, file: FileInfo) -> list[Range]:
        """Copy a file of any size in one request."""
        with contextlib.closing(self._origin.read(file, 0, file.size)) as chunks:
            return self._tree.write(self.path_of(file), chunks)
