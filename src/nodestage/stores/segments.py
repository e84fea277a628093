"""Storing a file that grows, such as a log, without sending its beginning again and again.

The writer cuts it into segments: NAME is the first, and NAME.from-OFFSET each later one. At a
path they are appended to NAME. Other stores cannot append, so there they lie side by side until
`join` makes NAME of them. Segments may overlap, so every call can be repeated after a kill.
"""

from __future__ import annotations

import collections
import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nodestage.errors import NotFound, SourceChanged
from nodestage.stores.base import CHUNK_BYTES, FileInfo, WritableStore
from nodestage.stores.retries import retrying
from nodestage.system.parallel import in_parallel

_MOST_AT_ONCE = 16
_SEGMENT = re.compile(r"(.*)\.from-(\d{12,})", re.DOTALL)


def segment_name(name: str, offset: int) -> str:
    return f"{name}.from-{offset:012d}" if offset else name


def _parse(name: str) -> tuple[str, int]:
    found = _SEGMENT.fullmatch(name)
    return (found[1], int(found[2])) if found else (name, 0)


def whole_name(name: str) -> str:
    return _parse(name)[0]


def put(store: WritableStore, folder: str, segment: Path) -> None:
    """Store a segment under its own name, or append what is new of it. Put them in order."""
    name, offset = _parse(segment.name)
    if offset and not segment.stat().st_size:
        return
    if not (store.is_local and _append(store.url_of(f"{folder}/{name}"), segment, offset)):
        retrying(lambda: store.put(f"{folder}/{segment.name}", segment))


def _append(target: str, segment: Path, offset: int) -> bool:
    """Return False if the file does not reach `offset`, or cannot be written in place."""
    with contextlib.suppress(OSError), open(target, "r+b") as file, segment.open("rb") as source:
        if (end := file.seek(0, os.SEEK_END)) >= offset:
            source.seek(end - offset)
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
            return True
    return False


class _Piece(NamedTuple):
    """As much of a segment as one request reads."""

    segment: FileInfo
    offset: int  # the segment's
    start: int  # this and the end count from the whole file's beginning
    end: int


class StoredFile:
    """A file as it was when its folder was listed, joined or not. It is read in flat memory."""

    def __init__(self, store: WritableStore, path: str, segments: dict[int, FileInfo]) -> None:
        self._store = store
        self._path = path
        self._at_once = 1 if store.is_local else min(store.concurrency.most, _MOST_AT_ONCE)
        self._later = [segment.path for offset, segment in segments.items() if offset]
        self._pieces: list[_Piece] = []
        self.size_bytes = 0
        for offset, segment in sorted(segments.items()):
            end = offset + (segment.size or 0)
            for start in range(max(offset, self.size_bytes), end, CHUNK_BYTES):
                self._pieces.append(_Piece(segment, offset, start, min(start + CHUNK_BYTES, end)))
            self.size_bytes = max(self.size_bytes, end)

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        pieces = [p._replace(start=max(p.start, start)) for p in self._pieces if p.end > start]
        for at in range(0, len(pieces), self._at_once):
            yield from in_parallel(self._read, pieces[at : at + self._at_once])

    def start_of_last_lines(self, count: int) -> int:
        """Return the offset of the last so many lines. It reads little more than those."""
        if not count:
            return self.size_bytes
        for piece in reversed(self._pieces):
            content = self._read(piece)
            at = len(content) - (piece.end == self.size_bytes)  # a final newline begins no line
            while (at := content.rfind(b"\n", 0, max(at, 0))) >= 0:
                if not (count := count - 1):
                    return piece.start + at + 1
        return 0

    def _read(self, piece: _Piece) -> bytes:
        def get(file: FileInfo, offset: int) -> bytes:
            span = piece.start - offset, piece.end - offset
            content = retrying(lambda: b"".join(self._store.read(file, *span)))
            return content[: piece.end - piece.start]

        try:
            with contextlib.suppress(SourceChanged):  # it has grown since
                return get(piece.segment, piece.offset)
            return get(piece.segment._replace(size=None), piece.offset)
        except NotFound:  # it has been joined since
            return get(FileInfo(self._path, None, ""), 0)

    def join(self, temporary: Path) -> bool:
        """Make one file of the segments. Return False if `temporary` has too little room for it."""
        if not self._later:
            return True
        if shutil.disk_usage(temporary).free < 2 * self.size_bytes:
            return False
        with tempfile.NamedTemporaryFile(dir=temporary) as whole:
            whole.writelines(self.chunks())
            whole.flush()
            retrying(lambda: self._store.put(self._path, Path(whole.name)))
        in_parallel(self._remove, self._later, self._at_once)
        return True

    def _remove(self, path: str) -> None:
        retrying(lambda: self._store.remove(path))


def files_in(store: WritableStore, folder: str) -> dict[str, StoredFile]:
    """Return the folder's files by their whole names, from one listing."""
    found: dict[str, dict[int, FileInfo]] = collections.defaultdict(dict)
    for file in retrying(lambda: store.files_in(folder)):
        name, offset = _parse(file.path)
        found[name][offset] = FileInfo(f"{folder}/{file.path}", file.size, "")
    return {name: StoredFile(store, f"{folder}/{name}", each) for name, each in found.items()}


def join(store: WritableStore, path: str, temporary: Path) -> bool:
    """Make one file of a path's segments. Return False if `temporary` has too little room."""
    folder, _, name = path.rpartition("/")
    file = files_in(store, folder).get(name)
    return file is None or file.join(temporary)
