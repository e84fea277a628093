"""Bringing an entry from empty or half-filled to published."""

from __future__ import annotations

import errno
import functools
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from nodestage.errors import NodestageError, Stopped
from nodestage.node.cache.cache import Cache
from nodestage.node.cache.entry import Entry
from nodestage.node.cache.ledger import FINISHED, PIECE_BYTES, Part
from nodestage.node.cache.room import NoRoom, Space
from nodestage.node.staging.archives import is_archive
from nodestage.node.staging.budget import Budget
from nodestage.node.staging.manifest import Span, cut_parts, missing_spans
from nodestage.node.staging.origin import Origin
from nodestage.node.staging.tree import Tree, inside_path
from nodestage.node.staging.unpack import Unpacker
from nodestage.stores import FileInfo, Listing
from nodestage.units import format_size


class Filler:
    """The caller holds the entry's lease and its `filling` lock."""

    def __init__(self, cache: Cache, entry: Entry, origin: Origin, unpack: str) -> None:
        self._cache = cache
        self._entry = entry
        self._origin = origin
        self._unpack = unpack
        self._budget = Budget(cache, entry)
        self._tree = Tree(entry.partial, self._budget)

    def fill(self, listing: Listing, stop: threading.Event) -> None:
        entry = self._entry
        try:
            entry.ledger.keep_intact(entry.partial)
            self._tree.start(entry.ledger.contents())
            self._run(self._plan(listing), stop)
            entry.ledger.append(Part(folders=[inside_path(f) for f in listing.empty_folders]))
            contents = entry.ledger.contents()
            if not contents.sizes:
                raise NodestageError(f"{self._origin.store.url} holds no files. Pack it again.")
            self._tree.seal(contents)
            self._budget.record()
            sizes = contents.sizes
            entry.update(files=len(sizes), bytes=sum(sizes.values()), digest=contents.digest)
            entry.publish()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            needed = max(self._budget.expected.bytes, self._budget.used.bytes)
            free = max(self._cache.free().bytes, 0)
            raise NoRoom(
                f"needs at least {format_size(needed)}, and the disk or this user's quota filled "
                f"up on the way, with {format_size(free)} free. Free some space, and run again."
            ) from error

    def _unpacks(self, file: FileInfo) -> bool:
        if file.path:
            return self._unpack == "nested" and is_archive(file.path)
        return self._unpack != "never" and is_archive(self._origin.store.basename)

    def _plan(self, listing: Listing) -> list[Callable[[], None]]:
        """The work that is left. Raises NoRoom if it is already plain that it cannot fit."""
        store, ledger = self._origin.store, self._entry.ledger
        done: set[tuple[str, int]] = set()
        cursors: dict[str, int] = {}
        for part in ledger.parts():
            if part.archive is None:
                done.update((piece.path, piece.offset) for piece in part.pieces)
            else:
                cursors[part.archive] = part.cursor
        files = sorted(listing.files)
        packed = [f for f in files if self._unpacks(f) and cursors.get(f.path) != FINISHED]
        plain = [(f, inside_path(f.path or store.basename)) for f in files if not self._unpacks(f)]
        spans = list(missing_spans(plain, done, store.ranges))

        lengths = [(span.path, (span.end or 0) - span.start) for span in spans]
        packed_bytes = sum(file.size or 0 for file in packed)
        unopened_bytes = sum(file.size or 0 for file in packed if file.path not in cursors)
        self._budget.expect(self._tree.space_for(lengths) + Space(unopened_bytes, 0))
        self._origin.total_bytes = sum(file.size or 0 for file in files)
        left_bytes = packed_bytes + sum(length for _, length in lengths)
        self._origin.kept_bytes = self._origin.total_bytes - left_bytes

        sources = None
        if self._unpack == "nested":
            sources = {path: "" for _, path in plain}
            sources |= {c.path: p.archive for p in ledger.parts() if p.archive for c in p.pieces}
        work: list[Callable[[], None]] = []
        for file in packed:
            unpacker = Unpacker(self._origin, file, self._tree, ledger, sources)
            work.append(functools.partial(unpacker.run, cursors.get(file.path, 0)))
        work += [functools.partial(self._copy, p, done) for p in cut_parts(spans, store.readers)]
        return work

    def _copy(self, spans: list[Span], done: set[tuple[str, int]]) -> None:
        part = Part()
        try:
            for file, path, start, end in spans:
                chunks = self._origin.read(file, start, end)
                if end is None or (start == 0 and end == file.size and end < PIECE_BYTES):
                    pieces = self._tree.write(path, chunks)
                else:
                    pieces = self._tree.write_at(path, start, chunks)
                part.pieces += [p for p in pieces if (p.path, p.offset) not in done]
        finally:
            if part.pieces:
                self._entry.ledger.append(part)

    def _run(self, work: list[Callable[[], None]], stop: threading.Event) -> None:
        pool = ThreadPoolExecutor(self._origin.store.readers, thread_name_prefix="copy")
        try:
            pending = {pool.submit(job) for job in work}
            while pending:
                finished, pending = wait(pending, 0.2, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                if stop.is_set():
                    raise Stopped("Stopped on request.")
        finally:
            self._origin.halt.set()
            pool.shutdown(cancel_futures=True)
