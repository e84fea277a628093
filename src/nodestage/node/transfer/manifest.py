"""A source's listing as one version of a dataset, cut into units of work.

The cut depends on the listing alone, so every node and every run numbers the units alike. The
manifest stays on disk, a JSON line per unit and one of totals at the end.
"""

from __future__ import annotations

import enum
import hashlib
import json
import os
import tempfile
import uuid
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from nodestage.node.cache.eviction import Space
from nodestage.node.cache.ledger import RANGE_BYTES
from nodestage.node.transfer.tree import BLOCK_BYTES, inside_path
from nodestage.protocol.codec import decode, encode
from nodestage.protocol.peers import ListedFile, ListingDetails
from nodestage.stores import FileInfo, Listing
from nodestage.stores.base import CHUNK_BYTES

_UNIT_FILES = 256
_UNIT_BYTES = 8 << 20
_LEAST_UNITS = 256  # if there are files enough, so that many readers have work
# What opening a manifest raises if it was cut short or garbled.
DAMAGED = (ValueError, LookupError, TypeError)


class UnitKind(str, enum.Enum):
    """What a unit holds. The values are stored."""

    FILES = "files"  # some small ones
    RANGE = "piece"  # of a large file
    WHOLE = "whole"  # a large file that can only be read from its start
    ARCHIVE = "archive"


class Unit(NamedTuple):
    """What one request to the source, or one unpacking, brings in."""

    kind: UnitKind
    files: list[ListedFile]
    offset: int = 0

    @property
    def size_bytes(self) -> int:
        total = sum(size or 0 for _, size, _ in self.files)
        return min(total - self.offset, RANGE_BYTES) if self.kind is UnitKind.RANGE else total


@dataclass
class _Totals:
    """A manifest's last line. Names and order are fixed."""

    files: int
    source_bytes: int
    archives: list[int]  # the units' numbers
    space: tuple[int, int]  # bytes and inodes on a disk, with an archive taken at its own size
    empty_folders: list[str]
    details: ListingDetails = field(default_factory=ListingDetails)  # left out if it has none


def fingerprint(listing: Listing) -> str:
    """Name this version. A source that cannot show a change gets a new name every time."""
    if not listing.files.versioned:
        return uuid.uuid4().hex[:16]
    ranges = not listing.details.lacks_ranges
    state = hashlib.sha256(json.dumps([ranges, sorted(listing.empty_folders)]).encode())
    if name := listing.details.commit or listing.details.file_name:
        state.update(name.encode())
    listing.files.add_to(state)
    return state.hexdigest()[:16]


def cut_units(
    files: Iterable[FileInfo], count: int, ranges: bool, unpacks: Callable[[str], bool]
) -> Iterator[Unit]:
    """Cut a listing of `count` files into units. `ranges` says if the store can read ranges."""
    most_files = max(1, min(_UNIT_FILES, count // _LEAST_UNITS))
    small: list[ListedFile] = []
    small_bytes = 0
    for file in files:
        path, size, _ = file
        packed = unpacks(path)
        alone = packed or size is None or size > RANGE_BYTES
        if small and (alone or len(small) >= most_files or small_bytes + (size or 0) > _UNIT_BYTES):
            yield Unit(UnitKind.FILES, small)
            small, small_bytes = [], 0
        if not alone:
            small.append(file)
            small_bytes += size or 0
        elif packed or size is None or not ranges:
            yield Unit(UnitKind.ARCHIVE if packed else UnitKind.WHOLE, [file])
        else:
            yield from (Unit(UnitKind.RANGE, [file], at) for at in range(0, size, RANGE_BYTES))
    if small:
        yield Unit(UnitKind.FILES, small)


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
        totals = decode(_Totals, json.loads(self._line(self.count)))
        self.files = totals.files
        self.source_bytes = totals.source_bytes
        self.space = Space(*totals.space)
        self.archives = totals.archives
        self.empty_folders = totals.empty_folders
        self.details = totals.details

    @classmethod
    def build(
        cls, units: Iterable[Unit], empty_folders: list[str], details: ListingDetails, folder: Path
    ) -> Manifest:
        totals = _Totals(0, 0, [], (0, 0), [])
        folders: set[str] = set()
        blocks = 0

        def lines() -> Iterator[bytes]:
            nonlocal blocks
            for number, unit in enumerate(units):
                totals.source_bytes += unit.size_bytes
                totals.archives += [number] * (unit.kind is UnitKind.ARCHIVE)
                if not unit.offset:
                    totals.files += len(unit.files)
                    blocks += sum(-(-(size or 0) // BLOCK_BYTES) for _, size, _ in unit.files)
                    folders.update(path.rpartition("/")[0] for path, _, _ in unit.files)
                yield json.dumps(unit, separators=(",", ":")).encode() + b"\n"
            folders.discard("")
            totals.space = (blocks + len(folders)) * BLOCK_BYTES, totals.files + len(folders)
            totals.empty_folders = list(map(inside_path, empty_folders))
            record = encode(totals) | {"details": details.to_stored()}
            if not record["details"]:
                del record["details"]
            yield json.dumps(record).encode() + b"\n"

        return cls.from_chunks(lines(), folder)

    @classmethod
    def from_chunks(cls, chunks: Iterable[bytes | memoryview], folder: Path) -> Manifest:
        """Keep it in a file with no name, which even a kill cannot leave behind."""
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
        kind, files, offset = json.loads(self._line(number))
        return Unit(UnitKind(kind), files, offset)

    def units(self) -> Iterator[Unit]:
        return map(self.unit, range(self.count))

    def listed(self) -> Iterator[FileInfo]:
        return (FileInfo(*file) for unit in self.units() if not unit.offset for file in unit.files)
