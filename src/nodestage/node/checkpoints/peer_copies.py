"""Passing checkpoints' files between nodes, for replicas and for restores."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from nodestage.errors import Stopped
from nodestage.node.checkpoints.local_copies import LocalCopies
from nodestage.node.net import rpc
from nodestage.node.net.network import Network
from nodestage.protocol.checkpoints import CommitFile
from nodestage.protocol.copies import Availability, Holders, ReadCopy, TellHoldings
from nodestage.protocol.timing import Timing
from nodestage.system.checksums import crc32, joined_crc32

PIECE_BYTES = 16 << 20
PieceKey = tuple[str, str, int]  # a commit's id, a file's path and where the piece starts


def pieces_of(file: CommitFile) -> list[tuple[int, int]]:
    starts = range(0, file.size or 1, PIECE_BYTES)
    return [(start, min(start + PIECE_BYTES, file.size)) for start in starts]


class CopyServer:
    """Serves this node's copies, and the pieces of a restore that the others expect from it."""

    def __init__(self, network: Network, copies: LocalCopies, nodes: int, timing: Timing) -> None:
        self._copies = copies
        self._nodes = nodes
        self._hold_s = timing.long_poll_s
        self._changed = threading.Condition()
        self._offered: dict[PieceKey, Path | None] = {}  # None while it is on its way
        self._holdings: dict[tuple[int, str], dict[int, list[int]]] = {}  # on the first node
        network.serve(ReadCopy, self._read)
        network.serve(TellHoldings, self._hear_holdings)

    def offer(self, pieces: Iterable[PieceKey], path: Path | None) -> None:
        with self._changed:
            self._offered.update(dict.fromkeys(pieces, path))
            self._changed.notify_all()

    def withdraw(self, *, only_awaited: bool = False) -> None:
        with self._changed:
            self._offered = {k: path for k, path in self._offered.items() if path and only_awaited}
            self._changed.notify_all()

    def _read(self, ask: ReadCopy) -> Availability | rpc.WithBody[Availability]:
        key = ask.commit_id, ask.file.path, ask.start
        with self._changed:
            if not self._changed.wait_for(lambda: self._offered.get(key, True), self._hold_s):
                return Availability.LATER
            offered = self._offered.get(key)
        for path in [offered] if offered else self._copies.find(ask.commit_id, ask.file):
            with contextlib.suppress(OSError):
                span = rpc.FileSpan(path.open("rb"), ask.start, ask.end - ask.start)
                return rpc.WithBody(Availability.SENT, _then_closed(span))
        return Availability.ABSENT

    def _hear_holdings(self, told: TellHoldings) -> Holders:
        with self._changed:
            self._holdings = {k: v for k, v in self._holdings.items() if k[0] >= told.attempt}
            held = self._holdings.setdefault((told.attempt, told.commit_id), {})
            held[told.node] = told.files
            if len(held) == self._nodes:
                self._changed.notify_all()
            elif not self._changed.wait_for(lambda: len(held) == self._nodes, self._hold_s):
                return Holders(None)
        holders = collections.defaultdict(list)
        for node, files in sorted(held.items()):
            for number in files:
                holders[number].append(node)
        return Holders([holders[number] for number in range(max(holders, default=-1) + 1)])


def _then_closed(span: rpc.FileSpan) -> Iterator[rpc.FileSpan]:
    with span.file:
        yield from [span] if span.length else ()


class CopyClient:
    """One thread's connections to the other nodes. A node that fails is not asked again."""

    def __init__(self, network: Network, stop: threading.Event) -> None:
        self.received_bytes = 0
        self._network = network
        self._stop = stop
        self._clients: dict[int, rpc.Client] = {}
        self._failed: set[int] = set()

    def get_piece(self, node: int, ask: ReadCopy, target: Path) -> int | None:
        """Write the piece at its place in `target`. Return its CRC-32, or None if it is not had."""
        if node in self._failed:
            return None
        client = self._clients.setdefault(node, self._network.dial(node))
        while True:
            if self._stop.is_set():
                raise Stopped("Stopped on request.")
            answer = client.ask(ask) or client.ask(ask)  # an idle connection is closed
            if answer is Availability.ABSENT:
                return None
            if answer is not Availability.LATER:
                break
        with contextlib.suppress(ConnectionError):
            if answer:
                return self._receive(client, ask, target)
        self._failed.add(node)
        return None

    def _receive(self, client: rpc.Client, ask: ReadCopy, target: Path) -> int:
        found = 0
        with open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(ask.start)
            for chunk in client.body(ask.end - ask.start):
                file.write(chunk)
                found = crc32(chunk, found)
                self.received_bytes += len(chunk)
        return found

    def get_file(self, nodes: list[int], commit_id: str, file: CommitFile, target: Path) -> bool:
        """Get a file from the first of these nodes that has it sound. Return whether one has."""
        target.parent.mkdir(parents=True, exist_ok=True)
        for node in nodes:
            spans = []
            for start, end in pieces_of(file):
                found = self.get_piece(node, ReadCopy(commit_id, file, start, end), target)
                if found is None:
                    break
                spans.append((end - start, found))
            else:
                if joined_crc32(spans) == file.crc32:
                    return True
        target.unlink(missing_ok=True)
        return False

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
