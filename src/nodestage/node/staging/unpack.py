"""Unpacking one archive straight from the source into the tree."""

from __future__ import annotations

import io
import os
import posixpath
import tempfile
from collections.abc import Iterable, Iterator

from nodestage.errors import NodestageError, Stopped, TransientError
from nodestage.node.cache.ledger import FINISHED, Ledger, Part
from nodestage.node.cache.room import NoRoom
from nodestage.node.staging import archives
from nodestage.node.staging.archives import Member
from nodestage.node.staging.origin import Origin
from nodestage.node.staging.streams import Chunks, seekable
from nodestage.node.staging.tree import Tree, check_link, inside_path
from nodestage.stores import FileInfo

DEEPEST_NESTING = 4
_HEAD_BYTES = 512
_PART_FILES = 1000
_PART_BYTES = 8 << 20


class Unpacker:
    def __init__(
        self,
        origin: Origin,
        file: FileInfo,
        tree: Tree,
        ledger: Ledger,
        sources: dict[str, str] | None,
    ) -> None:
        """To unpack inner archives too, give `sources`: by path, what each file came from."""
        self._origin = origin
        self._file = file
        self._tree = tree
        self._ledger = ledger
        self._sources = sources
        self._part = Part(archive=file.path)
        self._part_bytes = 0

    def run(self, cursor: int) -> None:
        """Unpack from `cursor` on. An archive inside a folder becomes a folder of its name."""
        into = archives.without_suffix(inside_path(self._file.path))
        try:
            for member in self._members(cursor, into):
                self._apply(member, into, self._file.path, 1)
                # The ledger applies a part's links after its files, so a link ends its part.
                if (
                    len(self._part.pieces) >= _PART_FILES
                    or self._part_bytes >= _PART_BYTES
                    or self._part.links
                ):
                    self._finish_part(member.cursor)
        except (NoRoom, Stopped, TransientError):
            raise
        except NodestageError as error:
            url = self._origin.store.url_of(self._file.path)
            raise type(error)(f"Cannot unpack {url}: {error}") from error
        self._finish_part(FINISHED)

    def _members(self, cursor: int, into: str) -> Iterator[Member]:
        origin, file = self._origin, self._file
        if file.size is None:
            yield from self._spooled(origin.read(file, 0, None), cursor, into)
            return
        head = b"".join(origin.read(file, 0, min(_HEAD_BYTES, file.size)))

        def open_at(start: int) -> Chunks:
            if start < len(head):
                yield head[start:]
            yield from origin.read(file, max(start, len(head)), file.size)

        with seekable(open_at, file.size) as stream:
            yield from self._read(stream, head, cursor, into)

    def _spooled(self, chunks: Iterable[bytes], cursor: int, into: str) -> Iterator[Member]:
        """For an archive that cannot be read at will: one inside another, or of unknown size."""
        budget = self._tree.budget
        size_bytes = 0
        with tempfile.TemporaryFile(dir=self._tree.root.parent) as spool:
            for chunk in chunks:
                budget.spend(len(chunk), 0)
                size_bytes += spool.write(chunk)
            spool.seek(0)
            with open(spool.fileno(), "rb", closefd=False) as stream:
                head = os.pread(spool.fileno(), _HEAD_BYTES, 0)
                yield from self._read(stream, head, cursor, into)
        budget.spend(-size_bytes, 0)

    def _read(
        self, stream: io.BufferedReader, head: bytes, cursor: int, into: str
    ) -> Iterator[Member]:
        def announce(files: list[tuple[str, int]]) -> None:
            paths = ((posixpath.join(into, inside_path(name)), size) for name, size in files)
            self._tree.budget.expect(self._tree.space_for(paths))

        def warn(sign: str) -> None:
            name = f"the archive for {into}/" if into else self._origin.store.url
            self._origin.warn(
                f"{name} {sign}, so it may be an unfinished download. Check its size."
            )

        return archives.members(stream, head, cursor, announce, warn)

    def _apply(self, member: Member, into: str, source: str, depth: int) -> None:
        if self._origin.halt.is_set():
            raise Stopped("Stopped on request.")
        path = posixpath.join(into, inside_path(member.name)).rstrip("/")
        if member.kind == "folder":
            self._part.folders.append(path)
        elif member.kind == "link":
            check_link(path, member.target)
            self._part.links.append((path, member.target))
        elif member.kind == "hard link":
            target = posixpath.join(into, inside_path(member.target))
            self._part.pieces += self._tree.hard_link(path, target)
        elif member.chunks is None:
            raise NodestageError(f"{member.name!r} is a device or a pipe. Leave it out.")
        elif self._sources is not None and archives.is_archive(path):
            self._unpack_inner(path, member.chunks, depth + 1)
        else:
            self._claim(path, source)
            pieces = self._tree.write(path, member.chunks)
            self._part.pieces += pieces
            self._part_bytes += sum(piece.length for piece in pieces)

    def _claim(self, path: str, source: str) -> None:
        if self._sources is not None and self._sources.setdefault(path, source) != source:
            both = " and ".join(s or "the source itself" for s in (self._sources[path], source))
            raise NodestageError(f"{path!r} would come from both {both}. Remove or rename one.")

    def _unpack_inner(self, path: str, chunks: Iterable[bytes], depth: int) -> None:
        if depth > DEEPEST_NESTING:
            raise NodestageError(
                f"{path!r} lies more than {DEEPEST_NESTING} archives deep. Pack it flatter."
            )
        into = archives.without_suffix(path)
        try:
            for member in self._spooled(chunks, 0, into):
                self._apply(member, into, path, depth)
        except (NoRoom, Stopped, TransientError):
            raise
        except NodestageError as error:
            raise type(error)(f"in {path!r}: {error}") from error

    def _finish_part(self, cursor: int) -> None:
        self._part.cursor = cursor
        self._ledger.append(self._part)
        self._part, self._part_bytes = Part(archive=self._file.path), 0
