"""An entry's record of what has been written, with a checksum for every piece of every file.

While the entry is being filled, it tells a later try what to keep. Once the entry is published,
it is what `cache verify` checks against. One JSON object per line, each a finished part.
"""

from __future__ import annotations

import hashlib
import json
import os
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

# Part of the stored format: every file is checksummed in pieces of this size.
PIECE_BYTES = 32 << 20
FINISHED = -1


class Piece(NamedTuple):
    path: str
    offset: int
    length: int
    crc32: int


@dataclass
class Part:
    pieces: list[Piece] = field(default_factory=list)
    links: list[tuple[str, str]] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    # A part unpacked from an archive names it, and the place in it from which to go on.
    archive: str | None = None
    cursor: int = 0


@dataclass
class Contents:
    """What the tree must hold once all parts are applied."""

    sizes: dict[str, int]
    links: dict[str, str]
    folders: set[str]
    digest: str  # the same for the same tree, whatever source and order it came from


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()

    def append(self, part: Part) -> None:
        line = json.dumps(vars(part), separators=(",", ":")) + "\n"
        with self._lock, self._path.open("a") as file:
            file.write(line)

    def parts(self) -> Iterator[Part]:
        """Stops at a line that a crash cut short."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for line in file:
                try:
                    fields = json.loads(line)
                except ValueError:
                    return
                fields["pieces"] = [Piece(*piece) for piece in fields["pieces"]]
                yield Part(**fields)

    def keep_intact(self, tree: Path) -> None:
        """Forget all that `tree` does not really hold. Parts are not synced as they are written."""
        aside = Ledger(self._path.with_suffix(".new"))
        aside._path.write_bytes(b"")
        broken_archives = set()
        for part in self.parts():
            intact = [piece for piece in part.pieces if is_intact(tree, piece)]
            if part.archive is not None and len(intact) < len(part.pieces):
                broken_archives.add(part.archive)  # an archive can only go on from one place
            if part.archive not in broken_archives:
                part.pieces = intact
                aside.append(part)
        os.replace(aside._path, self._path)

    def contents(self) -> Contents:
        sizes: dict[str, int] = {}
        marks: dict[str, int] = {}
        links: dict[str, str] = {}
        folders: set[str] = set()
        for part in self.parts():
            folders.update(part.folders)
            for path, offset, length, crc32 in part.pieces:
                if offset == 0 and part.archive is not None:  # a later member replaces an earlier
                    sizes[path] = marks[path] = 0
                    links.pop(path, None)
                sizes[path] = max(sizes.get(path, 0), offset + length)
                marks[path] = marks.get(path, 0) + _mark(path, offset, length, crc32)
            for path, target in part.links:
                links[path] = target
                sizes.pop(path, None)
                marks.pop(path, None)
        total = sum(marks.values()) + sum(_mark(*link) for link in links.items())
        return Contents(sizes, links, folders, f"{total % 2**64:016x}")

    def damaged_files(self, tree: Path) -> list[str]:
        """Read every byte of a published tree, and name the files that differ or are missing."""
        contents = self.contents()
        damaged = set()
        for part in self.parts():
            for piece in part.pieces:
                if piece.offset == 0 and part.archive is not None:
                    damaged.discard(piece.path)
                size = contents.sizes.get(piece.path)
                if size is not None and not (
                    is_intact(tree, piece) and (tree / piece.path).stat().st_size == size
                ):
                    damaged.add(piece.path)
        damaged.update(path for path in contents.links if not (tree / path).is_symlink())
        return sorted(damaged)


def _mark(*fields: object) -> int:
    text = "\0".join(map(str, fields)).encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big")


def is_intact(tree: Path, piece: Piece) -> bool:
    try:
        with open(f"{tree}/{piece.path}", "rb", buffering=0) as file:
            data = os.pread(file.fileno(), piece.length, piece.offset)
    except OSError:
        return False
    return len(data) == piece.length and zlib.crc32(data) == piece.crc32
