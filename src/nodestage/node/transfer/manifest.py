"""A source's listing as one version of a dataset, cut into units of work.

The cut depends on the listing alone, so every node and every run numbers the units alike. The
manifest stays on disk, a JSON line per unit and one of totals at the end.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import uuid
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple

from nodestage.node.cache.eviction import Space
from nodestage.node.cache.ledger import PIECE_BYTES
from nodestage.node.transfer.tree import BLOCK_BYTES, inside_path
from nodestage.protocol.codec import Json
from nodestage.stores import FileInfo, Listing
from nodestage.stores.base import CHUNK_BYTES

_UNIT_FILES = 256
_UNIT_BYTES = 8 << 20
_LEAST_UNITS = 256  # if there are files enough, so that many readers have work
# What opening a manifest raises if it was cut short or garbled.
DAMAGED = (ValueError, LookupError, TypeError)

Kind = Literal["files", "piece", "whole", "archive"]


class Unit(NamedTuple):
    """Some small `files`; a `piece` of a large one, or a `whole` one; or an `archive`."""

    kind: Kind
    files: list[tuple[str, int | None, str]]  # as FileInfo
    offset: int = 0

    @property
    def size_bytes(self) -> int:
        total = sum(size or 0 for _, size, _ in self.files)
        return min(total - self.offset, PIECE_BYTES) if self.kind == "piece" else total


def fingerprint(listing: Listing, ranges: bool) -> str:
    """Names this version. A source that cannot show a change gets a new name every time."""
    if not listing.files.versioned:
        return uuid.uuid4().hex[:16]
    state = hashlib.sha256(json.dumps([ranges, sorted(listing.empty_folders)]).encode())
    listing.files.add_to(state)
    return state.hexdigest()[:16]


def cut_units(
    files: Iterable[FileInfo], count: int, ranges: bool, unpacks: Callable[[str], bool]
) -> Iterator[Unit]:
    most_files = max(1, min(_UNIT_FILES, count // _LEAST_UNITS))
    small: list[tuple[str, int | None, str]] = []
    small_bytes = 0
    for file in files:
        path, size, _ = file
        packed = unpacks(path)
        alone = packed or size is None or size > PIECE_BYTES
        if small and (alone or len(small) >= most_files or small_bytes + (size or 0) > _UNIT_BYTES):
            yield Unit("files", small)
            small, small_bytes = [], 0
        if not alone:
            small.append(file)
            small_bytes += size or 0
        elif packed or size is None or not ranges:
            yield Unit("archive" if packed else "whole", [file])
        else:
            yield from (Unit("piece", [file], at) for at in range(0, size, PIECE_BYTES))
    if small:
        yield Unit("files", small)


class Manifest:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets = array("q", [0])
        self.crc32 = 0
        file.seek(0)
        for line in file:
            self.crc32 = zlib.crc32(line, self.crc32)
            self._offsets.append(self._offsets[-1] + len(line))
        self.count = len(self._offsets) - 2
        totals = json.loads(self._line(self.count))
        self.files: int = totals["files"]
        self.source_bytes: int = totals["source_bytes"]
        self.space = Space(*totals["space"])  # with an archive taken at its own size
        self.archives: list[int] = totals["archives"]
        self.empty_folders: list[str] = totals["empty_folders"]

    @classmethod
    def build(cls, units: Iterable[Unit], empty_folders: list[str], folder: Path) -> Manifest:
        totals: Json = {"files": 0, "source_bytes": 0, "archives": []}
        folders: set[str] = set()
        blocks = 0

        def lines() -> Iterator[bytes]:
            nonlocal blocks
            for number, unit in enumerate(units):
                totals["source_bytes"] += unit.size_bytes
                totals["archives"] += [number] * (unit.kind == "archive")
                if not unit.offset:
                    totals["files"] += len(unit.files)
                    blocks += sum(-(-(size or 0) // BLOCK_BYTES) for _, size, _ in unit.files)
                    folders.update(path.rpartition("/")[0] for path, _, _ in unit.files)
                yield json.dumps(unit, separators=(",", ":")).encode() + b"\n"
            folders.discard("")
            totals["space"] = [
                (blocks + len(folders)) * BLOCK_BYTES,
                totals["files"] + len(folders),
            ]
            totals["empty_folders"] = list(map(inside_path, empty_folders))
            yield json.dumps(totals).encode() + b"\n"

        return cls.from_chunks(lines(), folder)

    @classmethod
    def from_chunks(cls, chunks: Iterable[bytes], folder: Path) -> Manifest:
        """In a file with no name, which even a kill cannot leave behind."""
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        file.writelines(chunks)
        return cls(file)

    @classmethod
    def stored_at(cls, path: Path) -> Manifest | None:
        try:
            return cls(path.open("rb"))
        except (FileNotFoundError, *DAMAGED):
            return None

    def store_at(self, path: Path) -> None:
        with path.with_suffix(".new").open("wb") as file:
            file.writelines(self.chunks())
        os.replace(file.name, path)

    @property
    def size_bytes(self) -> int:
        return self._offsets[-1]

    def chunks(self) -> Iterator[bytes]:
        for at in range(0, self.size_bytes, CHUNK_BYTES):
            yield os.pread(self._file.fileno(), CHUNK_BYTES, at)

    def _line(self, number: int) -> bytes:
        start, end = self._offsets[number : number + 2]
        return os.pread(self._file.fileno(), end - start, start)

    def unit(self, number: int) -> Unit:
        return Unit(*json.loads(self._line(number)))

    def units(self) -> Iterator[Unit]:
        return map(self.unit, range(self.count))

    def listed(self) -> Iterator[FileInfo]:
        return (FileInfo(*file) for unit in self.units() if not unit.offset for file in unit.files)
