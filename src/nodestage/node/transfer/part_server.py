"""Serving one entry's finished parts to peers.

It goes by the ledger on disk, so it also serves what another run is staging into the same entry.
A peer can name only a part, never a path.
"""

from __future__ import annotations

import contextlib
import os
import stat
import threading
from collections.abc import Generator, Iterator

from nodestage.node.cache.entry import Entry
from nodestage.node.cache.ledger import Ledger, Part, PartHead, Range
from nodestage.node.net.rpc import FileSpan, WithBody
from nodestage.protocol.peers import PartId, PartsHead
from nodestage.stores.base import CHUNK_BYTES
from nodestage.system.deadline import Deadline

_LOOK_EVERY_S = 0.5  # for parts that another run writes
_LEAST_SPAN_BYTES = 64 << 10  # smaller files are gathered, and sent together


class PartServer:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._lock = threading.Lock()
        self._ids: list[PartId] = []
        self._offsets: dict[PartId, int] = {}
        self._read_to = self._inode = 0

    def _catch_up(self) -> None:
        with self._lock:
            try:
                found = os.stat(self.entry.ledger.path)
            except FileNotFoundError:
                return
            if found.st_ino != self._inode:  # written anew, as a resume does
                self._offsets, self._read_to, self._inode = {}, 0, found.st_ino
            if found.st_size > self._read_to:
                for offset, line in self.entry.ledger.lines(self._read_to):
                    head = PartHead.decode(line)
                    self._ids.append(id_ := (head.unit, head.start))
                    self._offsets[id_], self._read_to = offset, offset + len(line)

    def parts_after(self, known: int, wait_s: float) -> tuple[list[PartId], bool]:
        """Return the parts after the first `known`, and whether those are the last.

        It waits so long for there to be one.
        """
        deadline = Deadline(wait_s)
        while True:
            complete = self.entry.published
            self._catch_up()
            if len(self._ids) > known or not deadline.remaining_s:
                return self._ids[known:], complete
            with Ledger.grown:
                Ledger.grown.wait(min(_LOOK_EVERY_S, deadline.remaining_s))

    def parts(self, wanted: list[tuple[PartId, list[int] | None]]) -> WithBody[PartsHead] | None:
        """Answer `GetParts`, or return None if a part is unknown."""
        lines, ranges = [], []
        for id_, only in wanted:
            if (offset := self._offsets.get(id_)) is None:
                return None
            line = next(self.entry.ledger.lines(offset))[1]
            lines.append(line.decode())
            found = Part.decode(line).ranges
            ranges += found if only is None else [found[index] for index in only]
        with self._root() as root:
            paths = dict.fromkeys(range_[0] for range_ in ranges)
            executables = [p for p in paths if os.stat(p, dir_fd=root).st_mode & stat.S_IXUSR]
        return WithBody(PartsHead(lines, executables), self.content(ranges))

    @contextlib.contextmanager
    def _root(self) -> Generator[int]:
        try:  # the tree may be renamed meanwhile
            root = os.open(self.entry.partial, os.O_RDONLY)
        except FileNotFoundError:
            root = os.open(self.entry.data, os.O_RDONLY)
        try:
            yield root
        finally:
            os.close(root)

    def content(self, ranges: list[Range]) -> Iterator[bytes | FileSpan]:
        """Yield the ranges' bytes. A shrunken file is padded, so the peer's checksum fails."""
        gathered = bytearray()
        with self._root() as root:
            for path, offset, length, _ in ranges:
                fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=root)
                try:
                    if is_small := length < _LEAST_SPAN_BYTES:
                        gathered += os.pread(fd, length, offset).ljust(length, b"\0")
                    if gathered and (not is_small or len(gathered) >= CHUNK_BYTES):
                        yield bytes(gathered)
                        gathered.clear()
                    if not is_small:
                        with open(fd, "rb", 0, closefd=False) as file:
                            yield FileSpan(file, offset, length)
                finally:
                    os.close(fd)
        yield bytes(gathered)
