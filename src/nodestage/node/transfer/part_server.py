"""Serving one entry's finished parts to peers.

It goes by the ledger on disk, so it also serves what another run is staging into the same entry.
A peer can name only a part, never a path.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator

from nodestage.node.cache.entry import Entry
from nodestage.node.cache.ledger import Ledger, Part, Piece, head_of, part_id
from nodestage.node.net.rpc import BODY
from nodestage.protocol.codec import Json
from nodestage.stores.base import CHUNK_BYTES

_WAIT_S = 2.0
_LOOK_EVERY_S = 0.5  # for parts that another run writes


class PartServer:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._lock = threading.Lock()
        self._ids: list[str] = []
        self._offsets: dict[str, int] = {}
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
                    head = head_of(line)
                    self._ids.append(id_ := part_id(head["unit"], head["start"]))
                    self._offsets[id_], self._read_to = offset, offset + len(line)

    def news(self, known: int, wait: bool) -> Json:
        """The parts after the first `known`. With `wait`, it waits a moment for one."""
        began = time.monotonic()
        while True:
            complete = self.entry.published
            self._catch_up()
            if len(self._ids) > known or not wait or time.monotonic() - began > _WAIT_S:
                return {"ids": self._ids[known:], "complete": complete}
            with Ledger.grown:
                Ledger.grown.wait(_LOOK_EVERY_S)

    def parts(self, wanted: dict[str, list[int] | None]) -> Json:
        """The ledger's lines, and then the bytes of their pieces, or of only the numbered ones."""
        lines, pieces = [], []
        for id_, only in wanted.items():
            if (offset := self._offsets.get(id_)) is None:
                return {}
            line = next(self.entry.ledger.lines(offset))[1]
            lines.append(line.decode())
            found = Part.decode(line).pieces
            pieces += found if only is None else [found[index] for index in only]
        return {"lines": lines, BODY: self._content(pieces)}

    def _content(self, pieces: list[Piece]) -> Iterator[bytes]:
        try:  # the tree may be renamed meanwhile
            root = os.open(self.entry.partial, os.O_RDONLY)
        except FileNotFoundError:
            root = os.open(self.entry.data, os.O_RDONLY)
        pending, pending_bytes = [], 0
        try:
            for path, offset, length, _ in pieces:
                fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=root)
                try:
                    for at in range(offset, offset + length, CHUNK_BYTES):
                        wanted = min(CHUNK_BYTES, offset + length - at)
                        # A file that has shrunk fails its checksum, and does not stall the peer.
                        pending.append(os.pread(fd, wanted, at).ljust(wanted, b"\0"))
                        pending_bytes += wanted
                        if pending_bytes >= CHUNK_BYTES:
                            yield b"".join(pending)
                            pending, pending_bytes = [], 0
                finally:
                    os.close(fd)
            yield b"".join(pending)
        finally:
            os.close(root)
