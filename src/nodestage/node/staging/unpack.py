"""Unpacking one archive straight from the source into the tree."""

from __future__ import annotations

import io
import os
import posixpath
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator

from nodestage.errors import NodestageError, Stopped, TransientError
from nodestage.node.archives import formats
from nodestage.node.archives.limits import DEEPEST_NESTING, Expansion
from nodestage.node.archives.members import ArchiveMember, MemberKind
from nodestage.node.archives.sniffing import HEAD_BYTES
from nodestage.node.archives.streams import Chunks, seekable
from nodestage.node.cache.eviction import NoSpace
from nodestage.node.cache.ledger import FINISHED, Part, Range
from nodestage.node.staging.selection import Selection
from nodestage.node.transfer.origin import OriginReader
from nodestage.node.transfer.tree import TreeWriter, check_link, inside_path
from nodestage.stores import FileInfo

_PART_FILES = 1000
_PART_BYTES = 8 << 20
_UNUSUAL = re.compile(r"^[./]|/[./]|\0|^$").search


class Unpacker:
    def __init__(
        self,
        origin: OriginReader,
        file: FileInfo,
        tree: TreeWriter,
        selection: Selection,
        sources: dict[str, str] | None,
    ) -> None:
        """`sources` says by path what each file came from, where several could collide."""
        self._origin = origin
        self._file = file
        self._tree = tree
        self._selection = selection.for_archive(zlib.crc32(os.fsencode(file.path)))
        self._sources = sources
        self._expansion = Expansion(file.size or 0)

    def run(self, unit: int, cursor: int, record: Callable[[Part], None]) -> None:
        """Unpack from `cursor` on. An archive inside a folder becomes a folder of its name."""
        into = formats.without_suffix(inside_path(self._file.path))
        self._record = record
        self._begin_part(unit, cursor)
        # Shares are assigned in order, so a resumed node must meet the earlier members again.
        self._done_to = cursor if self._selection.partitioner else 0
        try:
            for member in self._members(cursor - self._done_to, into):
                self._replaying = member.cursor <= self._done_to
                self._apply(member, into, self._file.path, 1)
                if self._part_is_full() and not self._replaying:
                    self._finish_part(member.cursor)
        except (NoSpace, Stopped, TransientError):
            raise
        except NodestageError as error:
            url = self._origin.store.url_of(self._file.path)
            raise type(error)(f"Cannot unpack {url}: {error}") from error
        self._finish_part(FINISHED)

    def _members(self, cursor: int, into: str) -> Iterator[ArchiveMember]:
        origin, file = self._origin, self._file
        if file.size is None:
            yield from self._spooled(self._measured(origin.read(file, 0, None)), cursor, into)
            return
        head = b"".join(origin.read(file, 0, min(HEAD_BYTES, file.size)))

        def open_at(start: int) -> Chunks:
            if start < len(head):
                yield head[start:]
            yield from origin.stream(file, max(start, len(head)))

        with seekable(open_at, file.size) as stream:
            yield from self._read(stream, head, cursor, into)

    def _measured(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._expansion.packed_bytes += len(chunk)
            yield chunk

    def _spooled(self, chunks: Iterable[bytes], cursor: int, into: str) -> Iterator[ArchiveMember]:
        """Read through a temporary file an archive that is inside another, or of unknown size."""
        reservation = self._tree.reservation
        size_bytes = 0
        with tempfile.TemporaryFile(dir=self._tree.root.parent) as spool:
            for chunk in chunks:
                reservation.spend(len(chunk), 0)
                size_bytes += spool.write(chunk)
            spool.seek(0)
            with open(spool.fileno(), "rb", closefd=False) as stream:
                head = os.pread(spool.fileno(), HEAD_BYTES, 0)
                yield from self._read(stream, head, cursor, into)
        reservation.spend(-size_bytes, 0)

    def _read(
        self, stream: io.BufferedReader, head: bytes, cursor: int, into: str
    ) -> Iterator[ArchiveMember]:
        def announce(files: list[tuple[str, int]]) -> None:
            paths = ((posixpath.join(into, inside_path(name)), size) for name, size in files)
            if not self._selection.narrows:
                self._tree.reservation.expect(self._tree.space_for(paths))

        def warn(sign: str) -> None:
            name = f"the archive for {into}/" if into else self._origin.store.url
            self._origin.meter.warn(
                f"{name} {sign}, so it may be an unfinished download. Check its size."
            )

        return formats.members(stream, head, cursor, self._expansion, announce, warn)

    def _apply(self, member: ArchiveMember, into: str, source: str, depth: int) -> None:
        if self._origin.halt.is_set():
            raise Stopped("Stopped on request.")
        if member.kind is MemberKind.SMALL_FILES:
            self._apply_small(member, into, source, depth)
            return
        selection, path = (
            self._selection,
            posixpath.join(into, inside_path(member.name)).rstrip("/"),
        )
        if member.kind is MemberKind.FOLDER:
            self._part.folders += [] if selection.narrows else [path]
        elif member.kind is MemberKind.SPECIAL:
            if selection.allows(path):
                raise NodestageError(f"{member.name!r} is a device or a pipe. Leave it out.")
        elif member.chunks and selection.nested and formats.is_archive(path):
            if selection.allows(path, packed=True):
                self._unpack_inner(path, member.chunks, depth + 1)
        elif member.chunks:
            if selection.keeps(path, member.size) and not self._replaying:
                self._note_source(path, source)
                self._tree.reservation.expect_file(member.size)
                self._note(self._tree.write(path, member.chunks))
        elif selection.allows(path) and not self._replaying:
            self._apply_link(member, path, into)

    def _apply_link(self, member: ArchiveMember, path: str, into: str) -> None:
        if self._selection.partitioner:
            raise NodestageError(
                f"{path!r} is a link, and its target may fall to another node. Pack the file "
                "itself (tar -h --hard-dereference), or name the link in `exclude`."
            )
        if member.kind is MemberKind.LINK:
            check_link(path, member.target)
            self._part.links.append((path, member.target))
        else:
            target = posixpath.join(into, inside_path(member.target))
            self._note(ranges := self._tree.hard_link(path, target))
            self._expansion.add(sum(range_[2] for range_ in ranges))  # peers get it as a copy
            self._part.replaces |= path == target

    def _apply_small(self, member: ArchiveMember, into: str, source: str, depth: int) -> None:
        selection, prefix = self._selection, f"{into}/" if into else ""
        batch: list[tuple[str, memoryview]] = []
        for name, data, cursor in member.files:
            if depth == 1:
                self._replaying = cursor <= self._done_to
            name = name.removeprefix("./")
            path = prefix + (inside_path(name) if _UNUSUAL(name) else name)
            if selection.nested and formats.is_archive(path):
                self._write_small(batch)
                self._apply(
                    ArchiveMember(name, MemberKind.FILE, cursor, chunks=iter([bytes(data)])),
                    into,
                    source,
                    depth,
                )
            elif (
                not selection.narrows or selection.keeps(path, len(data))
            ) and not self._replaying:
                if self._sources is not None:
                    self._note_source(path, source)
                batch.append((path, data))
        self._write_small(batch)

    def _write_small(self, batch: list[tuple[str, memoryview]]) -> None:
        self._tree.write_small(batch)
        self._note([(path, 0, len(data), zlib.crc32(data)) for path, data in batch])
        batch.clear()

    def _note(self, ranges: list[Range]) -> None:
        self._part.ranges += ranges
        self._part_bytes += sum(range_[2] for range_ in ranges)

    def _note_source(self, path: str, source: str) -> None:
        if self._sources is not None and self._sources.setdefault(path, source) != source:
            both = " and ".join(s or "the source itself" for s in (self._sources[path], source))
            raise NodestageError(f"{path!r} would come from both {both}. Remove or rename one.")

    def _unpack_inner(self, path: str, chunks: Iterable[bytes], depth: int) -> None:
        if depth > DEEPEST_NESTING:
            raise NodestageError(
                f"{path!r} lies more than {DEEPEST_NESTING} archives deep. Pack it flatter."
            )
        into = formats.without_suffix(path)
        try:
            for member in self._spooled(chunks, 0, into):
                self._apply(member, into, path, depth)
        except (NoSpace, Stopped, TransientError):
            raise
        except NodestageError as error:
            raise type(error)(f"in {path!r}: {error}") from error

    def _part_is_full(self) -> bool:
        # The ledger applies a part's links after its files, so a link ends its part.
        part = self._part
        return (
            len(part.ranges) >= _PART_FILES or self._part_bytes >= _PART_BYTES or bool(part.links)
        )

    def _begin_part(self, unit: int, start: int) -> None:
        self._part, self._part_bytes = Part(unit, start=start), 0
        self._replaced_before = self._tree.replaced

    def _finish_part(self, cursor: int) -> None:
        part = self._part
        part.cursor = cursor
        part.replaces |= bool(part.links) or self._tree.replaced != self._replaced_before
        self._record(part)
        self._begin_part(part.unit, cursor)
