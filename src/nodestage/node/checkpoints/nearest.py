"""Restoring checkpoints from the nearest copy: this disk, then a peer's, then `output`.

Each piece has one node that gets it first, from a holder or from `output`, and passes it to the
rest. So `output` is read once for all, and a node that holds everything sends it only once.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nodestage.errors import NotFound, SourceChanged, Stopped
from nodestage.node.checkpoints.local_copies import LocalCopies
from nodestage.node.checkpoints.peer_copies import CopyClient, CopyServer, PieceKey, pieces_of
from nodestage.node.context import Context
from nodestage.node.transfer.tree import inside_path
from nodestage.output.folder import Output, checkpoint_path
from nodestage.protocol.checkpoints import CommitFile, Restore
from nodestage.protocol.copies import Holders, ReadCopy, TellHoldings, nodes_to_have
from nodestage.stores import FileInfo, transfers
from nodestage.stores.workers import Job, run_all
from nodestage.system.cgroups import usable_cpus
from nodestage.system.checksums import crc32_of, joined_crc32
from nodestage.system.deadline import Deadline
from nodestage.system.files import copy_file
from nodestage.system.parallel import in_background, in_parallel, within

_MOST_STREAMS = 16


@dataclass(eq=False)
class Wanted:
    """One file of a restore."""

    commit_id: str
    file: CommitFile
    target: Path
    nodes: list[int]  # those that are to have it
    holders: list[int] = field(default_factory=list)
    checksums: dict[int, int] = field(default_factory=dict)  # of the pieces so far, by start
    is_done: bool = False

    @property
    def is_sound(self) -> bool:
        spans = [
            (end - start, self.checksums.get(start, -1)) for start, end in pieces_of(self.file)
        ]
        return len(self.checksums) == len(spans) and joined_crc32(spans) == self.file.crc32


@dataclass(frozen=True)
class Piece:
    of: Wanted
    start: int
    end: int
    first: int  # the node that gets it first

    @property
    def key(self) -> PieceKey:
        return self.of.commit_id, self.of.file.path, self.start


class NearestCopies:
    """Brings what it can of one restore, verified. The caller downloads the rest."""

    def __init__(
        self,
        context: Context,
        output: Output,
        copies: LocalCopies,
        server: CopyServer,
        stop: threading.Event,
    ) -> None:
        self.local_bytes = self.peer_bytes = self.origin_bytes = 0
        self._context = context
        self._index = context.index
        self._output = output
        self._copies = copies
        self._server = server
        self._stop = stop
        self._counting = threading.Lock()
        self._streams = min(2 * usable_cpus(), _MOST_STREAMS)

    def bring(self, attempt: int, restore: Restore, folder: Path) -> set[tuple[str, str]]:
        """Return the commit and path of each file that is now in the folder, or is not wanted."""
        wanted = self._list(restore, folder)
        held = in_parallel(self._take_own, wanted, self._streams)
        if len(self._context.job.nodes) > 1:
            turns = itertools.count()
            pieces = [
                Piece(each, start, end, each.nodes[next(turns) % len(each.nodes)])
                for each in wanted
                for start, end in pieces_of(each.file)
            ]
            numbers = [number for number, has in enumerate(held) if has]
            told = TellHoldings(attempt, restore.commit.id, self._index, numbers)
            try:
                self._exchange(wanted, pieces, told)
            finally:
                self._server.withdraw(only_awaited=True)
        return {(w.commit_id, w.file.path) for w in wanted if not self._lacks(w)}

    def _lacks(self, wanted: Wanted) -> bool:
        return self._index in wanted.nodes and not wanted.is_done

    def _list(self, restore: Restore, folder: Path) -> list[Wanted]:
        """List each path once, from the newest checkpoint that has it."""
        found: dict[str, Wanted] = {}
        nodes, own_only = self._context.job.nodes, self._context.training.restores_own
        everyone = list(range(len(nodes)))
        for commit in (restore.commit, *reversed(restore.beside)):
            for file in commit.files:
                to = nodes_to_have(file, nodes, own_only) if file.writer else everyone
                target = folder / inside_path(file.path)
                found.setdefault(file.path, Wanted(commit.id, file, target, to))
        return list(found.values())

    def _take_own(self, wanted: Wanted) -> bool:
        """Copy the file from this disk if it is wanted here. Return whether this node holds it."""
        if self._stop.is_set():
            raise Stopped("Stopped on request.")
        found, file = self._copies.find(wanted.commit_id, wanted.file), wanted.file
        if self._index not in wanted.nodes:
            return bool(found)
        wanted.target.parent.mkdir(parents=True, exist_ok=True)
        for source in found:
            try:
                copy_file(source, wanted.target)
            except FileNotFoundError:  # it has just been committed, and moved
                found += set(self._copies.find(wanted.commit_id, file)) - set(found)
                continue
            if crc32_of(wanted.target) == file.crc32:
                wanted.is_done = True
                with self._counting:
                    self.local_bytes += file.size
                return True
            text = f"this node's copy of {file.path} is damaged; looking for another"
            self._context.journal.notice(text, warning=True)
        return False

    def _exchange(self, wanted: list[Wanted], pieces: list[Piece], told: TellHoldings) -> None:
        for piece in pieces:
            if piece.of.is_done or piece.first == self._index:
                self._server.offer([piece.key], piece.of.target if piece.of.is_done else None)
        if (holders := self._tell(told)) is None:
            return
        for each, nodes in zip(wanted, holders, strict=False):
            each.holders = [node for node in nodes if node != self._index]
        lacking = [piece for piece in pieces if self._lacks(piece.of)]
        own = [piece for piece in lacking if piece.first == self._index]
        # No node's own pieces wait for another's, or two might wait for each other.
        first = in_background(lambda: self._get_first(own), "restore")
        try:
            self._from_peers([piece for piece in lacking if piece.first != self._index])
        finally:
            first.result()
        with self._client() as client:
            for each in filter(self._lacks, wanted):
                each.is_done = each.is_sound or client.get_file(
                    each.holders, each.commit_id, each.file, each.target
                )

    def _tell(self, told: TellHoldings) -> list[list[int]] | None:
        """Return each file's holders once all nodes have told theirs, or None if they do not."""
        network = self._context.network
        with contextlib.closing(network.dial(0)) as client:
            for _ in Deadline(self._context.job.timing.stall_s).polls(stop=self._stop):
                reply: Holders | None = client.ask(told) if self._index else network.ask_self(told)
                if reply and reply.nodes is not None:
                    return reply.nodes
        if self._stop.is_set():
            raise Stopped("Stopped on request.")
        return None

    def _get_first(self, pieces: list[Piece]) -> None:
        store = self._output.store
        try:
            self._from_peers([piece for piece in pieces if piece.of.holders])
            left = [piece for piece in pieces if piece.start not in piece.of.checksums]
            if left:
                size_bytes = sum(piece.end - piece.start for piece in left)
                step = transfers.span_bytes(store, size_bytes)
                jobs = (job for piece in left for job in self._jobs_for(piece, step))
                limit_s = self._output.transfer_limit_s(size_bytes) + len(left)
                within(limit_s, lambda: run_all(store.concurrency, jobs), store.url)
        finally:
            self._server.withdraw(only_awaited=True)

    def _jobs_for(self, piece: Piece, step: int) -> Iterator[Job]:
        wanted = piece.of
        remote = FileInfo(checkpoint_path(wanted.commit_id, wanted.file.path), wanted.file.size, "")

        def copy(start: int, end: int) -> int:
            with contextlib.suppress(NotFound, SourceChanged):  # the checksum then tells
                store, until = self._output.store, end or None
                found = transfers.download(store, remote, wanted.target, start, until, self._stop)
                with self._counting:
                    self.origin_bytes += end - start
                return found
            return ~wanted.file.crc32 & 0xFFFFFFFF

        done = functools.partial(self._arrived, piece)
        return transfers.span_jobs(piece.start, piece.end, step, copy, done)

    def _arrived(self, piece: Piece, checksum: int) -> None:
        piece.of.checksums[piece.start] = checksum
        if piece.first == self._index:
            self._server.offer([piece.key], piece.of.target)

    def _from_peers(self, pieces: list[Piece]) -> None:
        waiting = collections.deque(pieces)

        def pull(_: int) -> None:
            with self._client() as client, contextlib.suppress(IndexError):
                while piece := waiting.popleft():
                    wanted = piece.of
                    ask = ReadCopy(wanted.commit_id, wanted.file, piece.start, piece.end)
                    turn = self._index % (len(wanted.holders) or 1)
                    nodes = [piece.first, *wanted.holders[turn:], *wanted.holders[:turn]]
                    others = (node for node in nodes if node != self._index)
                    found = (client.get_piece(node, ask, wanted.target) for node in others)
                    if (checksum := next((c for c in found if c is not None), None)) is not None:
                        self._arrived(piece, checksum)

        in_parallel(pull, range(min(self._streams, len(pieces))))

    @contextlib.contextmanager
    def _client(self) -> Iterator[CopyClient]:
        with contextlib.closing(CopyClient(self._context.network, self._stop)) as client:
            yield client
        with self._counting:
            self.peer_bytes += client.received_bytes
