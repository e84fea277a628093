"""Passing archives' own bytes down a tree of the nodes, for a partitioned dataset.

Each node keeps other members, so each must see the whole archive. Only a window of it is held, in
memory. A node that falls behind the window, or whose parent fails, reads the source itself.
"""

from __future__ import annotations

import contextlib
import threading
import time
import zlib
from concurrent.futures import Future, ThreadPoolExecutor, wait

from nodestage.errors import NodestageError, Stopped
from nodestage.node.archives.streams import Chunks
from nodestage.node.context import Context
from nodestage.node.net.rpc import WithBody
from nodestage.node.transfer.origin import OriginReader
from nodestage.protocol.peers import ChunkHead, GetChunk, NotYet, PeerRefusal
from nodestage.stores import FileInfo
from nodestage.system.deadline import Deadline

_CHUNK_BYTES = 4 << 20
_AHEAD = 6  # chunks that are fetched before they are asked for
_WINDOW = 24  # chunks by which a node may lag
_MOST_HELD = _WINDOW + 2 * _AHEAD


class Relay:
    def __init__(
        self,
        context: Context,
        dataset: str,
        fingerprint: str,
        origin: OriginReader,
        archives: list[FileInfo],
        nodes: list[int],
    ) -> None:
        """`nodes` are those that need the archives, which they all read in the order given."""
        self.fingerprint = fingerprint
        self._dataset = dataset
        self._origin = origin
        self._node = context.index
        self._dial = context.network.dial
        self._timing = context.job.timing
        self._chunks = [(f, at) for f in archives for at in range(0, f.size or 0, _CHUNK_BYTES)]
        self._first_chunk = {f.path: n for n, (f, at) in enumerate(self._chunks) if not at}
        place = nodes.index(self._node)
        self._parent = nodes[(place - 1) // 2] if place else None
        # The chunk that this node, and each of its children, last asked for.
        self._positions = dict.fromkeys([self._node, *nodes[2 * place + 1 : 2 * place + 3]], -1)
        self._held: dict[int, Future[bytes]] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_AHEAD, thread_name_prefix="relay")
        self._lag_deadline: Deadline | None = None

    def stream(self, file: FileInfo, start: int) -> Chunks:
        """Yield an archive's bytes from `start` on, for this node."""
        first = self._first_chunk.get(file.path, 0)
        for at in range(start - start % _CHUNK_BYTES, file.size or 0, _CHUNK_BYTES):
            while (data := self._get(first + at // _CHUNK_BYTES, self._node)) is None:
                if self._origin.halt.is_set():
                    raise Stopped("Stopped on request.")
            yield data[max(start - at, 0) :]

    def answer(self, request: GetChunk) -> WithBody[ChunkHead] | NotYet | PeerRefusal:
        try:
            data = self._get(request.number, request.asker)
        except NodestageError:
            return PeerRefusal("it cannot read the source")
        return NotYet() if data is None else WithBody(ChunkHead(zlib.crc32(data)), [data])

    def _get(self, number: int, asker: int) -> bytes | None:
        """Return a chunk, or None if it has not come yet or would push out what another needs."""
        with self._lock:
            self._positions[asker] = number
            for ahead in range(number, min(number + _AHEAD, len(self._chunks))):
                if ahead not in self._held and self._fits_window(ahead, needed=ahead == number):
                    self._held[ahead] = self._pool.submit(self._fetch, ahead)
            while len(self._held) > _MOST_HELD:
                del self._held[next(iter(self._held))]
            chunk = self._held.get(number)
        if chunk is None:
            time.sleep(0.02)
        return chunk.result() if chunk and wait([chunk], self._timing.long_poll_s).done else None

    def _fits_window(self, number: int, needed: bool) -> bool:
        """Whether no node lags too far behind this chunk. One that stays so is left behind.

        Only nodes just behind the window count: a zip's reader begins far off, at its end.
        """
        lagging = [n for n, at in self._positions.items() if _WINDOW <= number - at < _MOST_HELD]
        if not lagging:
            self._lag_deadline = None
        elif needed:
            self._lag_deadline = self._lag_deadline or Deadline(self._timing.peer_stall_s)
            if self._lag_deadline.expired:
                self._positions = {n: at for n, at in self._positions.items() if n not in lagging}
        return not lagging

    def _fetch(self, number: int) -> bytes:
        file, at = self._chunks[number]
        end = min(at + _CHUNK_BYTES, file.size or 0)
        if self._parent is not None:
            if (data := self._from_parent(self._parent, number, end - at)) is not None:
                self._origin.meter.add_from_peer(len(data))
                return data
            self._parent = None
        return b"".join(self._origin.read(file, at, end))

    def _from_parent(self, parent: int, number: int, size_bytes: int) -> bytes | None:
        request = GetChunk(self._dataset, self.fingerprint, number, self._node)
        deadline = Deadline(self._timing.relay_s)
        with contextlib.closing(self._dial(parent)) as client:
            while isinstance(reply := client.ask(request), NotYet):
                if deadline.expired or self._origin.halt.is_set():
                    return None
            if not isinstance(reply, ChunkHead):
                return None
            try:
                data = b"".join(map(bytes, client.body(size_bytes)))
            except ConnectionError:
                return None
        return data if reply.crc32 == zlib.crc32(data) else None
