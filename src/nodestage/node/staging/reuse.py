"""Taking unchanged files over from an older version, as hard links. That copy is not altered."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterator
from dataclasses import replace

from nodestage.node.cache.entry import Entry
from nodestage.node.cache.ledger import Part, PartHead
from nodestage.node.transfer.manifest import Manifest, Unit, UnitKind
from nodestage.node.transfer.part_tracker import LACKING, PartTracker
from nodestage.node.transfer.tree import TreeWriter
from nodestage.protocol.peers import ListedFile

# A file as it was listed, where in it the unit starts, and the unit's parts or the file's CRC-32.
_Held = tuple[bytes, int, ListedFile, list[Part] | int]


def take_over(
    older: Entry,
    entry: Entry,
    manifest: Manifest,
    tree: TreeWriter,
    tracker: PartTracker,
    basename: str,
) -> int:
    """Link in what has not changed, and return the bytes saved.

    Both manifests are in order, so they are walked together.
    """
    if (before := Manifest.stored_at(older.manifest)) is None:
        return 0
    held = _held_files(older, before)
    # Of a source that is one file, whose server may have renamed it.
    names = before.details.file_name or basename, manifest.details.file_name or basename
    # An archive's members are partitioned by themselves, whatever became of the other files.
    old, new = (
        s and replace(s, owners_digest="") for s in (older.facts().share, entry.facts().share)
    )
    same_share = old == new
    current, saved_bytes = next(held, None), 0
    for number, unit in enumerate(manifest.units()):
        found: list[list[Part] | int | None] = []
        for file in unit.files:
            place = (_sort_key(file[0]), unit.offset)
            while current and current[:2] < place:
                current = next(held, None)
            same = current and current[:2] == place and current[2] == tuple(file) and file[2]
            found.append(current[3] if current and same else None)
        untouched = number in tracker.missing and number not in tracker.kept
        if (
            untouched
            and not tracker.cursors.get(number)
            and (same_share or unit.kind is not UnitKind.ARCHIVE)
        ):
            saved_bytes += _link_unit(older, tree, tracker, number, unit, found, names)
    return saved_bytes


def _sort_key(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")


def _held_files(older: Entry, manifest: Manifest) -> Iterator[_Held]:
    offsets: dict[int, list[int]] = {}
    for offset, line in older.ledger.lines():
        offsets.setdefault(PartHead.decode(line).unit, []).append(offset)
    for number, unit in enumerate(manifest.units()):
        parts = [Part.decode(next(older.ledger.lines(at))[1]) for at in offsets.get(number, [])]
        for index, (path, size, version) in enumerate(unit.files if parts else []):
            what = parts[0].ranges[index][3] if unit.kind is UnitKind.FILES else parts
            yield _sort_key(path), unit.offset, (path, size, version), what


def _link_unit(
    older: Entry,
    tree: TreeWriter,
    tracker: PartTracker,
    number: int,
    unit: Unit,
    found: list[list[Part] | int | None],
    names: tuple[str, str],
) -> int:
    def link(path: str, size: int | None) -> bool:
        source, path = f"{older.data}/{path or names[0]}", path or names[1]
        try:
            if size not in (None, os.lstat(source).st_size):
                return False
            return tree.link_in(source, path)
        except (FileNotFoundError, PermissionError):  # purged, or a file system without links
            return False

    if unit.kind is UnitKind.FILES:
        kept = tracker.kept[number] = array("q", [LACKING] * len(found))
        for index, ((path, size, _), crc32) in enumerate(zip(unit.files, found, strict=True)):
            if isinstance(crc32, int) and link(path, size):
                kept[index] = crc32
        return sum(f[1] or 0 for f, crc32 in zip(unit.files, kept, strict=True) if crc32 != LACKING)
    if not isinstance(parts := found[0], list) or (parts[0].start is None) == (
        unit.kind is UnitKind.ARCHIVE
    ):
        return 0
    if unit.kind is UnitKind.ARCHIVE:
        linked = all(link(path, None) for path in {r[0] for part in parts for r in part.ranges})
    else:
        path, size, _ = unit.files[0]
        linked = link(path and parts[0].ranges[0][0], size)
        if not path:
            parts = [replace(p, ranges=[(names[1], *r[1:]) for r in p.ranges]) for p in parts]
    for part in parts if linked else ():
        tracker.record(replace(part, unit=number))
    return unit.size_bytes * linked
