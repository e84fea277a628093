"""Unpacking one archive straight from the source into the tree."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator

from nodestage.errors import NodestageError, Stopped, TransientError
from nodestage.node.archives import formats
from nodestage.node.archives.limits import DEEPEST_NESTING, Expansion
from nodestage.node.archives.members import ArchiveMember, MemberKind
from nodestage.node.archives.sniffing import HEAD_BYTES
from nodestage.node.archives.streams import Chunks, chunks_of, seekable
from nodestage.node.cache.eviction import NoSpace
from nodestage.node.cache.ledger import FINISHED, RANGE_BYTES, Part, Range, cursor_within, place_of
from nodestage.node.staging.contents import Checksum, refuse_stand_in
from nodestage.node.staging.selection import Selection
from nodestage.node.transfer.origin import OriginReader
from nodestage.node.transfer.tree import TreeWriter, check_link, inside_path
from nodestage.stores import FileInfo
from nodestage.stores.base import CHUNK_BYTES
from nodestage.system.checksums import crc32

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
        checksum: Checksum | None,
    ) -> None:
        """`sources` says by path what each file came from, where several could collide."""
        self._origin = origin
        self._file = file
        self._tree = tree
        self._selection = selection.for_archive(crc32(os.fsencode(file.path)))
        self._sources = sources
        self._checksum = checksum
        self._expansion = Expansion(file.size or 0)

    def run(self, unit: int, cursor: int, record: Callable[[Part], None]) -> None:
        """Unpack from `cursor` on. An archive inside a folder becomes a folder of its name."""
        into = formats.without_suffix(inside_path(self._file.path))
        self._record = record
        self._begin_part(unit, cursor)
        cursor, self._ranges_done = place_of(cursor)
        self._at = cursor  # of the member that is next
        # Shares are assigned in order, so a resumed node must meet the earlier members again.
        self._done_to = cursor if self._selection.partitioner else 0
        members = self._members(cursor - self._done_to, into)
        try:
            for member in members:
                self._replaying = member.cursor <= self._done_to
                self._apply(member, into, self._file.path, 1)
                self._at, self._ranges_done = member.cursor, 0
                if self._part_is_full() and not self._replaying:
                    self._finish_part(member.cursor)
        except (NoSpace, Stopped, TransientError):
            raise
        except NodestageError as error:
            url = self._origin.store.url_of(self._file.path)
            raise type(error)(f"Cannot unpack {url}: {error}") from error
        finally:
            members.close()  # which frees its requests
        self._verify()
        self._finish_part(FINISHED)

    def _verify(self) -> None:
        """Read whatever unpacking has not passed through the checksum in order, and compare it."""
        if checksum := self._checksum:
            if self._file.size is not None:
                rest = self._origin.stream(self._file, checksum.at, may_jump=False)
                for _ in checksum.passing(rest, checksum.at):
                    pass
            checksum.verify()

    def _checked(self, chunks: Iterable[bytes], start: int) -> Iterable[bytes]:
        return self._checksum.passing(chunks, start) if self._checksum else chunks

    def _members(self, cursor: int, into: str) -> Generator[ArchiveMember]:
        origin, file = self._origin, self._file
        if file.size is None:
            with contextlib.closing(origin.read(file, 0, None)) as chunks:
                yield from self._spooled(self._measured(self._checked(chunks, 0)), cursor, into)
            return
        head = b"".join(self._checked(origin.read(file, 0, min(HEAD_BYTES, file.size)), 0))

        def open_at(start: int) -> Chunks:
            if start < len(head):
                yield head[start:]
            start = max(start, len(head))
            with contextlib.closing(
                origin.stream(file, start, may_jump=self._selection.narrows)
            ) as rest:
                yield from self._checked(rest, start)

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

        name = self._file.path
        may_be_plain = self._selection.always and name and not formats.is_archive(name)
        if may_be_plain and not formats.is_packed(stream, head):
            refuse_stand_in(self._origin.store, self._file, name, head)
            size = self._file.size or 0
            return iter(
                [ArchiveMember("", MemberKind.FILE, 1, chunks=chunks_of(stream), size=size)]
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
                self._note_source(path, source if member.name else "")
                self._write(path, member, member.chunks, depth)
        elif selection.allows(path) and not self._replaying:
            self._apply_link(member, path, into)

    def _write(self, path: str, member: ArchiveMember, chunks: Iterator[bytes], depth: int) -> None:
        """Write a member. Peers get a huge one range by range, while it is being unpacked."""
        tree, done = self._tree, self._ranges_done if depth == 1 else 0
        tree.reservation.expect_file(member.size - done * RANGE_BYTES)
        divisible = depth == 1 and member.name and not member.has_checksum
        if not divisible or member.size <= RANGE_BYTES or self._selection.partitioner:
            self._note(tree.write(path, chunks))
        else:
            if not done and self._part.start != self._at:
                self._finish_part(self._at)
            per_range = RANGE_BYTES // CHUNK_BYTES  # all of a member's chunks but the last are full
            content = itertools.islice(chunks, done * per_range, None)
            for number in range(done, math.ceil(member.size / RANGE_BYTES)):
                if number > done:
                    self._finish_part(cursor_within(self._at, number))
                piece = itertools.islice(content, per_range)
                offset = number * RANGE_BYTES
                self._note(
                    tree.write_at(path, offset, piece) if number else tree.write(path, piece)
                )
        if member.is_executable:
            tree.make_executable(path)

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
        executables = []
        for name, data, cursor, is_executable in member.files:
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
                if is_executable:
                    executables.append(path)
        self._write_small(batch)
        for path in executables:
            self._tree.make_executable(path)

    def _write_small(self, batch: list[tuple[str, memoryview]]) -> None:
        self._tree.write_small(batch)
        self._note([(path, 0, len(data), crc32(data)) for path, data in batch])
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
