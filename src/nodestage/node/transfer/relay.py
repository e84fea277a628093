"""Passing archives' own bytes down a tree of the nodes, for a partitioned dataset.

Each node keeps other members, so each must see the whole archive. Only a window of it is held, in
memory. A node that falls behind the window, or whose parent fails, reads the source itself.
"""

from __future__ import annotations

import contextlib
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from nodestage.errors import NodestageError, Stopped
from nodestage.node.archives.streams import Chunks
from nodestage.node.net import rpc
from nodestage.node.transfer.origin import OriginReader
from nodestage.protocol.codec import Json
from nodestage.stores import FileInfo

_BLOCK_BYTES = 4 << 20
_AHEAD = 6
_WINDOW = 24
_PATIENCE_S = 20.0  # for a node that lags, and for a parent that has nothing to give


class Relay:
    def __init__(
        self,
        origin: OriginReader,
        archives: list[FileInfo],
        node: int,
        takers: list[int],
        dial: Callable[[int], rpc.Client],
        request: Json,
    ) -> None:
        """`takers` are the nodes that need the archives, and they read them in this order."""
        self._origin = origin
        self._blocks = [(f, at) for f in archives for at in range(0, f.size or 0, _BLOCK_BYTES)]
        self._first = {f.path: n for n, (f, at) in enumerate(self._blocks) if not at}
        place = takers.index(node)
        self._parent = takers[(place - 1) // 2] if place else None
        self._at = dict.fromkeys([node, *takers[2 * place + 1 : 2 * place + 3]], -1)
        self._node = node
        self._dial = dial
        self._request = request
        self._held: dict[int, Future[bytes]] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_AHEAD, thread_name_prefix="relay")
        self._behind_since: float | None = None

    def stream(self, file: FileInfo, start: int) -> Chunks:
        first = self._first.get(file.path, 0)
        for at in range(start - start % _BLOCK_BYTES, file.size or 0, _BLOCK_BYTES):
            while (data := self._get(first + at // _BLOCK_BYTES, self._node)) is None:
                if self._origin.halt.is_set():
                    raise Stopped("Stopped on request.")
            yield data[max(start - at, 0) :]

    def answer(self, request: Json) -> Json:
        try:
            data = self._get(request["block"], request["taker"])
        except NodestageError:
            return {"refusal": "it cannot read the source"}
        if data is None:
            return {"pending": True}
        return {"crc32": zlib.crc32(data), rpc.BODY: [data]}

    def _get(self, number: int, taker: int) -> bytes | None:
        """None for now, if it has not come yet or would push out what another taker needs."""
        with self._lock:
            self._at[taker] = number
            for ahead in range(number, min(number + _AHEAD, len(self._blocks))):
                if ahead not in self._held and self._has_room_for(ahead, needed=ahead == number):
                    self._held[ahead] = self._pool.submit(self._fetch, ahead)
            while len(self._held) > _WINDOW + 2 * _AHEAD:
                del self._held[next(iter(self._held))]
            block = self._held.get(number)
        if block is None:
            time.sleep(0.02)
        return block.result() if block and wait([block], 2).done else None

    def _has_room_for(self, number: int, needed: bool) -> bool:
        """Only takers just behind count: a zip's reader begins far off, at its end."""
        lagging = [t for t, at in self._at.items() if _WINDOW <= number - at < _WINDOW + 2 * _AHEAD]
        if not lagging:
            self._behind_since = None
        elif needed:
            self._behind_since = self._behind_since or time.monotonic()
            if time.monotonic() - self._behind_since > _PATIENCE_S:
                self._at = {t: at for t, at in self._at.items() if t not in lagging}
        return not lagging

    def _fetch(self, number: int) -> bytes:
        file, at = self._blocks[number]
        end = min(at + _BLOCK_BYTES, file.size or 0)
        if self._parent is not None:
            if (data := self._from_parent(self._parent, number, end - at)) is not None:
                self._origin.meter.add("peer", len(data))
                return data
            self._parent = None
        return b"".join(self._origin.read(file, at, end))

    def _from_parent(self, parent: int, number: int, size_bytes: int) -> bytes | None:
        request = {**self._request, "ask": "block", "block": number, "taker": self._node}
        began = time.monotonic()
        with contextlib.closing(self._dial(parent)) as client:
            while (answer := client.exchange(request) or {}).get("pending"):
                if time.monotonic() - began > 3 * _PATIENCE_S or self._origin.halt.is_set():
                    return None
            try:
                data = b"".join(client.body(size_bytes if "crc32" in answer else 0))
            except ConnectionError:
                return None
        return data if answer.get("crc32") == zlib.crc32(data) else None
