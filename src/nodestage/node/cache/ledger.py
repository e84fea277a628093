"""An entry's record of what has been written, with a checksum for every range of every file.

While the entry is being filled, it tells a later try what to keep, and peers what they can have.
Once the entry is published, it is what `cache verify` checks against. A line is a finished part:
a JSON head, a tab, and a JSON list of ranges. The heads alone give the totals.
"""

from __future__ import annotations

import json
import os
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from nodestage.protocol.peers import PartId
from nodestage.system import checksums

# Part of the stored format: every file is checksummed in ranges of this size.
RANGE_BYTES = 32 << 20
FINISHED = -1
NO_UNIT = -1  # of a part that a node adds by itself
_RANGES_OF_A_MEMBER = 1 << 32

Range = tuple[str, int, int, int]  # path, offset, length, CRC-32


def cursor_within(cursor: int, ranges: int) -> int:
    """Name the place so many ranges into the archive's member at `cursor`. It is below FINISHED."""
    return FINISHED - cursor * _RANGES_OF_A_MEMBER - ranges


def place_of(cursor: int) -> tuple[int, int]:
    """Return the member's own cursor, and how many of its ranges lie before this place."""
    return (cursor, 0) if cursor >= 0 else divmod(FINISHED - cursor, _RANGES_OF_A_MEMBER)


class PartHead(NamedTuple):
    """The first half of a ledger's line: a `Part` without its ranges. Names and order are fixed."""

    unit: int
    links: list[tuple[str, str]]
    folders: list[str]
    start: int | None
    cursor: int
    replaces: bool
    totals: tuple[int, int, int]  # files, bytes, and the sum of the ranges' hashes

    @classmethod
    def decode(cls, line: bytes) -> PartHead:
        return cls(**json.loads(line[: line.index(b"\t")]))


@dataclass
class Part:
    """What is recorded for a unit of the manifest, or for some members of an archive."""

    unit: int
    ranges: list[Range] = field(default_factory=list)
    links: list[tuple[str, str]] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    # In an archive, the places at which this part starts and the next does. None for plain files.
    start: int | None = None
    cursor: int = FINISHED
    replaces: bool = False  # it writes a path that an earlier part wrote

    @property
    def id(self) -> PartId:
        return self.unit, self.start

    def encode(self) -> bytes:
        ranges = self.ranges
        totals = sum(not r[1] for r in ranges), sum(r[2] for r in ranges), _range_sum(ranges)
        head = PartHead(
            self.unit, self.links, self.folders, self.start, self.cursor, self.replaces, totals
        )._asdict()
        return f"{json.dumps(head)}\t{json.dumps(ranges, separators=(',', ':'))}\n".encode()

    @classmethod
    def decode(cls, line: bytes) -> Part:
        head = PartHead.decode(line)
        ranges = list(map(tuple, json.loads(line.partition(b"\t")[2])))
        return cls(
            head.unit, ranges, head.links, head.folders, head.start, head.cursor, head.replaces
        )


@dataclass
class Contents:
    """What the tree must hold once all parts are applied."""

    files: int
    bytes: int
    links: dict[str, str]
    folders: set[str]
    digest: str  # the same for the same tree, whatever source and order it came from


RangeCheck = Callable[[Path, Range], bool]


class Ledger:
    grown = threading.Condition()  # notified when this process appends to any ledger

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()

    def append(self, part: Part) -> None:
        line = part.encode()
        with self._lock, self.path.open("ab") as file:
            file.write(line)
        with self.grown:
            self.grown.notify_all()

    def lines(self, offset: int = 0) -> Iterator[tuple[int, bytes]]:
        """Yield each line with its offset, up to one that is, or that a crash left, unfinished."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"]\n") or b"\0" in line:
                    return
                yield offset, line
                offset += len(line)

    def parts(self) -> Iterator[Part]:
        return (Part.decode(line) for _, line in self.lines())

    def keep_intact(self, tree: Path, check: RangeCheck) -> list[Part]:
        """Forget all that `tree` does not really hold. Parts are not synced as they are written.

        Returns what is left of the plain parts that were damaged.
        """
        aside = Ledger(self.path.with_suffix(".new"))
        aside.path.write_bytes(b"")
        remnants, broken = [], set()
        for part in self.parts():
            intact = [range_ for range_ in part.ranges if check(tree, range_)]
            if len(intact) < len(part.ranges):
                broken.add(part.unit)  # an archive can only go on from one place
                if part.start is None:
                    remnants.append(Part(part.unit, intact))
            if part.unit not in broken:
                aside.append(part)
        os.replace(aside.path, self.path)
        return remnants

    def sizes(self) -> dict[str, int]:
        """Return every file's size. That takes much memory, so a plain fill does without it."""
        return {path: size for path, (size, _) in self._final().items()}

    def _final(self) -> dict[str, tuple[int, int]]:
        final: dict[str, tuple[int, int]] = {}
        for part in self.parts():
            for range_ in part.ranges:
                path, offset, length, _ = range_
                anew = offset == 0 and part.start is not None  # a later member replaces an earlier
                size, hash_sum = (0, 0) if anew else final.get(path, (0, 0))
                final[path] = (max(size, offset + length), hash_sum + _range_sum([range_]))
            for path, _ in part.links:
                final.pop(path, None)
        return final

    def contents(self) -> Contents:
        totals, replaced = [0, 0, 0], False
        links: dict[str, str] = {}
        folders: set[str] = set()
        for _, line in self.lines():
            head = PartHead.decode(line)
            totals = [sum(pair) for pair in zip(totals, head.totals, strict=True)]
            links.update(head.links)
            folders.update(head.folders)
            replaced |= head.replaces
        if replaced:
            final = self._final()
            links = {path: target for path, target in links.items() if path not in final}
            totals = [len(final), *(sum(each[n] for each in final.values()) for n in (0, 1))]
        hash_sum = totals[2] + _hash_sum(f"{path}\0{target}" for path, target in links.items())
        return Contents(totals[0], totals[1], links, folders, f"{hash_sum % 2**64:016x}")

    def damaged_files(self, tree: Path) -> list[str]:
        """Read every byte of a published tree, and name the files that differ or are missing."""
        sizes, damaged = self.sizes(), set()
        for part in self.parts():
            for range_ in part.ranges:
                path = range_[0]
                if range_[1] == 0 and part.start is not None:
                    damaged.discard(path)
                if path in sizes and not (
                    is_intact(tree, range_) and (tree / path).stat().st_size == sizes[path]
                ):
                    damaged.add(path)
        damaged.update(path for path in self.contents().links if not (tree / path).is_symlink())
        return sorted(damaged)


def _range_sum(ranges: Iterable[Range]) -> int:
    return _hash_sum([f"{path}\0{offset}\0{length}\0{crc}" for path, offset, length, crc in ranges])


def _hash_sum(texts: Iterable[str]) -> int:
    """Add up the texts' hashes, so that their order does not matter."""
    hashes = [blake2b(t.encode("utf-8", "surrogateescape"), digest_size=8).digest() for t in texts]
    return sum(struct.unpack(f">{len(hashes)}Q", b"".join(hashes)))


def is_long_enough(tree: Path, range_: Range) -> bool:
    path, offset, length, _ = range_
    try:
        return os.stat(f"{tree}/{path}").st_size >= offset + length
    except OSError:
        return False


def is_intact(tree: Path, range_: Range) -> bool:
    path, offset, length, crc32 = range_
    try:
        with open(f"{tree}/{path}", "rb", buffering=0) as file:
            data = os.pread(file.fileno(), length, offset)
    except OSError:
        return False
    return len(data) == length and checksums.crc32(data) == crc32
