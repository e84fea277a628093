"""A manifest's files by number, packed so that millions take little memory."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from nodestage.node.cache.ledger import RANGE_BYTES, Part, Range
from nodestage.node.transfer.manifest import Manifest, UnitKind
from nodestage.node.transfer.part_tracker import LACKING
from nodestage.node.transfer.tree import BLOCK_BYTES, inside_path
from nodestage.protocol.streaming import NAMES, SIZES
from nodestage.stores import FileInfo


def why_not_streamed(manifest: Manifest) -> str | None:
    """Say why the source's files cannot be had one by one, if that is so."""
    if manifest.archives:
        return "it has to be unpacked"
    if manifest.files == 1:
        return "it is one file"
    if any(file.size is None or not file.version for file in manifest.listed()):
        return "its server does not give each file's size and date"
    return None


class _Texts:
    def __init__(self) -> None:
        self.packed = bytearray()
        self._ends = array("q", [0])

    def append(self, text: str) -> None:
        self.packed += os.fsencode(text) + b"\0"
        self._ends.append(len(self.packed))

    def __getitem__(self, number: int) -> str:
        return os.fsdecode(bytes(self.packed[self._ends[number] : self._ends[number + 1] - 1]))


class FileTable:
    """Each file's name and size, and the checksums of those of its ranges that are on the disk.

    A *group* is what one node is the home of: a large file, or a unit of small ones.
    """

    def __init__(self, manifest: Manifest) -> None:
        self.sizes = array("q")
        self.costs = array("q")  # the bytes that each takes on a disk
        self.units = array("i")  # each one's first
        self.groups = array("i")
        self.kinds: list[UnitKind] = []  # by group
        self._firsts = array("i")  # each group's first file
        self._group_of_unit = array("i")
        self._first_ranges = array("q", [0])
        self._listed, self._versions = _Texts(), _Texts()
        for number, unit in enumerate(manifest.units()):
            if not unit.offset:
                self._firsts.append(len(self.sizes))
                self.kinds.append(unit.kind)
                for path, size, version in unit.files:
                    self._add(path, size or 0, version, number)
            self._group_of_unit.append(len(self.kinds) - 1)
        self._firsts.append(len(self.sizes))
        self._checksums = array("q", [LACKING]) * self._first_ranges[-1]

    def _add(self, path: str, size_bytes: int, version: str, unit: int) -> None:
        self._listed.append(path)
        self._versions.append(version)
        self.sizes.append(size_bytes)
        self.costs.append(-(-size_bytes // BLOCK_BYTES) * BLOCK_BYTES)
        self.units.append(unit)
        self.groups.append(len(self.kinds) - 1)
        self._first_ranges.append(self._first_ranges[-1] + (-(-size_bytes // RANGE_BYTES) or 1))

    def __len__(self) -> int:
        return len(self.sizes)

    def path(self, file: int) -> str:
        return inside_path(self._listed[file])

    def info(self, file: int) -> FileInfo:
        return FileInfo(self._listed[file], self.sizes[file], self._versions[file])

    def kind(self, file: int) -> UnitKind:
        return self.kinds[self.groups[file]]

    def files_in(self, group: int) -> range:
        return range(self._firsts[group], self._firsts[group + 1])

    def group_costs(self) -> list[int]:
        bounds = zip(self._firsts, self._firsts[1:], strict=False)
        return [sum(self.costs[first:end]) for first, end in bounds]

    def range_count(self, file: int) -> int:
        return self._first_ranges[file + 1] - self._first_ranges[file]

    def range_at(self, file: int, number: int) -> Range:
        offset = number * RANGE_BYTES
        length = min(self.sizes[file] - offset, RANGE_BYTES)
        return self.path(file), offset, length, self._checksums[self._first_ranges[file] + number]

    def lacking(self, file: int) -> list[int]:
        first = self._first_ranges[file]
        own = self._checksums[first : self._first_ranges[file + 1]]
        return [number for number, checksum in enumerate(own) if checksum == LACKING]

    def is_begun(self, file: int) -> bool:
        return len(self.lacking(file)) < self.range_count(file)

    def note(self, file: int, number: int, checksum: int) -> None:
        self._checksums[self._first_ranges[file] + number] = checksum

    def forget(self, file: int) -> None:
        for number in range(self.range_count(file)):
            self.note(file, number, LACKING)

    def note_earlier(self, parts: Iterable[Part], kept: dict[int, array[int]]) -> None:
        """Take in what the entry holds already: its ledger's parts, and `PartTracker.kept`."""
        for part in parts:
            if part.unit >= 0:
                group = self._group_of_unit[part.unit]
                is_small = self.kinds[group] is UnitKind.FILES
                for index, (_, offset, _, checksum) in enumerate(part.ranges):
                    file = self._firsts[group] + index * is_small
                    self.note(file, offset // RANGE_BYTES, checksum)
        for unit, checksums in kept.items():
            for file, checksum in zip(
                self.files_in(self._group_of_unit[unit]), checksums, strict=True
            ):
                self.note(file, 0, checksum)

    def parts_with(self, file: int) -> Iterator[Part]:
        """Yield the ledger's parts that this file belongs to, if they are complete."""
        unit, kind = self.units[file], self.kind(file)
        files = self.files_in(self.groups[file])
        ranges = self._checksums[self._first_ranges[files[0]] : self._first_ranges[files[-1] + 1]]
        if kind is UnitKind.RANGE:
            done = (number for number, checksum in enumerate(ranges) if checksum != LACKING)
            yield from (Part(unit + number, [self.range_at(file, number)]) for number in done)
        elif LACKING not in ranges:
            yield Part(
                unit, [self.range_at(f, n) for f in files for n in range(self.range_count(f))]
            )

    def write_listing(self, folder: Path) -> None:
        names = _Texts()
        for file in range(len(self)):
            names.append(self.path(file))
        (folder / NAMES).write_bytes(names.packed)
        (folder / SIZES).write_bytes(self.sizes)
