"""Reading small files while a long listing goes on, before there is a manifest to put them in."""

from __future__ import annotations

import functools
import os
from array import array
from collections.abc import Callable
from pathlib import Path

from nodestage.node.context import Context
from nodestage.node.staging.selection import Selection
from nodestage.node.transfer.copier import write_file
from nodestage.node.transfer.manifest import Manifest, UnitKind
from nodestage.node.transfer.meter import Meter
from nodestage.node.transfer.origin import OriginReader
from nodestage.node.transfer.part_tracker import LACKING, PartTracker
from nodestage.node.transfer.tree import BLOCK_BYTES, TreeWriter, inside_path
from nodestage.stores import FileInfo, Store
from nodestage.stores.base import CHUNK_BYTES
from nodestage.stores.workers import Workers
from nodestage.system.checksums import crc32
from nodestage.system.files import Lock, remove_tree

_MOST_FILES = 200_000  # whose checksums are held in memory
_MOST_BYTES = 32 << 30
_SPARE_FRACTION = 0.25  # of the room that is free without evicting anything


class HeadStart:
    """The files lie in a run's folder, under numbers. A failure only ends the head start."""

    def __init__(
        self,
        context: Context,
        store: Store,
        selection: Selection,
        meter: Meter,
        is_cold: Callable[[], bool],
    ) -> None:
        """`is_cold` says whether no node has any of the data, and so all of it must be read."""
        self._context = context
        self._selection = selection
        self._origin = OriginReader(store, meter, context.job, readers=1)
        self._is_cold = is_cold
        self._workers = Workers(store.concurrency, self._origin.requests)
        self._folder: Path | None = None
        self._lock: Lock | None = None
        self._left_bytes: float | None = None  # until the first page
        self._count = 0
        self._read: dict[FileInfo, tuple[int, int]] = {}  # each with its number and its CRC-32

    def add(self, files: list[FileInfo]) -> None:
        if self._left_bytes is None:
            self._left_bytes = 0
            if self._is_cold():
                self._begin()
        jobs = []
        for file in files:
            if self._selection.wants(file.path) and self._left_bytes > 0:
                size = file.size or 0
                is_small = 0 < size <= CHUNK_BYTES and not self._selection.unpacks(file.path)
                if is_small and self._count < _MOST_FILES:
                    self._count += 1
                    self._left_bytes -= size + BLOCK_BYTES
                    jobs.append(functools.partial(self._copy, file, self._count))
        self._workers.add(jobs)

    def _begin(self) -> None:
        cache = self._context.cache
        self._folder, self._lock = cache.scratch.open_run([f"early-{os.urandom(8).hex()}"])
        spare = cache.spare()
        self._left_bytes = min(
            _MOST_BYTES, min(spare.bytes, spare.inodes * BLOCK_BYTES) * _SPARE_FRACTION
        )

    def _copy(self, file: FileInfo, number: int) -> None:
        content = self._origin.read_whole(file)
        write_file(f"{self._folder}/{number}", content)
        self._read[file] = number, crc32(content)

    def units_read(self, manifest: Manifest) -> int:
        """Stop, and return how many units it takes to hold all that has been read."""
        self._workers.close()
        count, left = 0, len(self._read)
        for unit in manifest.units():
            if not left or not (found := sum(FileInfo(*f) in self._read for f in unit.files)):
                break
            count, left = count + 1, left - found
        return count

    def hand_over(self, manifest: Manifest, tree: TreeWriter, tracker: PartTracker) -> int:
        """Move the files into an entry's tree, and return their bytes."""
        self._workers.close()
        size_bytes = 0
        for number, unit in enumerate(manifest.units()):
            if not self._read:
                break
            if unit.kind is not UnitKind.FILES or number not in tracker.missing:
                continue
            found = [self._read.pop(FileInfo(*file), None) for file in unit.files]
            if any(found) and number not in tracker.kept:
                pairs = zip(unit.files, found, strict=True)
                moves = [(inside_path(f[0]), f[1] or 0, held[0]) for f, held in pairs if held]
                for path, size, name in moves:
                    tree.move_in(f"{self._folder}/{name}", path, size)
                tracker.kept[number] = array("q", (held[1] if held else LACKING for held in found))
                size_bytes += sum(size for _, size, _ in moves)
        return size_bytes

    def close(self) -> None:
        self._origin.halt.set()
        self._workers.close()
        self._read.clear()
        if self._folder and self._lock:
            remove_tree(self._folder)
            self._lock.close()
            self._folder = None
