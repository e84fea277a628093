"""Reading the units that fall to this node from the source, as many requests side by side."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator

from nodestage.errors import TransientError
from nodestage.node.cache.ledger import Part
from nodestage.node.staging.unpack import Unpacker
from nodestage.node.transfer import copier
from nodestage.node.transfer.copy_pool import CopyPool
from nodestage.node.transfer.manifest import Manifest, Unit, UnitKind
from nodestage.node.transfer.origin import OriginReader
from nodestage.node.transfer.part_tracker import LACKING, PartTracker
from nodestage.node.transfer.spans import SpanCopier
from nodestage.node.transfer.tree import TreeWriter
from nodestage.stores import FileInfo
from nodestage.stores.workers import Gathering, Job, Workers
from nodestage.system.cgroups import usable_cpus

_MOST_COPIERS = 8
_FILES_WORTH_COPIERS = 2000
_MOST_UNPACKED_AT_ONCE = 32


class UnitReader:
    def __init__(
        self,
        manifest: Manifest,
        origin: OriginReader,
        tree: TreeWriter,
        tracker: PartTracker,
        basename: str,
        make_unpacker: Callable[[FileInfo], Unpacker],
    ) -> None:
        self._manifest = manifest
        self._origin = origin
        self._store = store = origin.store
        self._tree = tree
        self._tracker = tracker
        self._make_unpacker = make_unpacker
        self._archives = set(manifest.archives)
        self._queued: set[int] = set()
        self._taken: set[int] = set()
        self._spans = SpanCopier(origin, tree, basename, manifest.source_bytes)
        worthwhile = store.is_local and manifest.files >= _FILES_WORTH_COPIERS
        self._copiers = CopyPool(min(usable_cpus(), _MOST_COPIERS) if worthwhile else 0)
        self._copying = Workers(store.concurrency, origin.requests)
        # Relayed archives pass by once, so all nodes take them one at a time, in order.
        at_once = min(origin.requests, store.concurrency.most, _MOST_UNPACKED_AT_ONCE)
        self._unpacking = Workers.fixed(1 if origin.relayed else at_once)

    @property
    def failures(self) -> list[BaseException]:
        return [*self._copying.failures, *self._unpacking.failures]

    @property
    def busy(self) -> bool:
        return self._copying.busy or self._unpacking.busy

    def read(self, numbers: list[int]) -> None:
        """Queue these units, unless they are queued. Call it often, even with none."""
        new = [number for number in numbers if number not in self._queued]
        self._queued.update(new)
        if plain := [number for number in new if number not in self._archives]:
            self._copying.add(job for number in self._spread(plain) for job in self._jobs(number))
        if packed := [number for number in new if number in self._archives]:
            self._unpacking.add(functools.partial(self._unpack, number) for number in packed)
        self._copying.grow()

    def close(self, wait: bool) -> None:
        self._copying.close(wait)
        self._unpacking.close(wait)
        for number in self._taken.copy():
            self._release(number)
        self._copiers.close()

    def _spread(self, units: list[int]) -> list[int]:
        """Order the units so that threads work far apart: writes to one file or folder queue."""
        stride = -(-len(units) // min(self._origin.requests, _MOST_COPIERS))
        return [unit for start in range(stride) for unit in units[start::stride]]

    def _take(self, number: int) -> bool:
        if self._tracker.take(number):
            self._taken.add(number)
            return True
        self._queued.discard(number)
        return False

    def _release(self, number: int) -> None:
        self._taken.discard(number)
        self._tracker.release(number)

    def _record(self, part: Part) -> None:
        self._tracker.record(part)
        self._release(part.unit)

    def _unpack(self, number: int) -> None:
        if self._take(number):
            unpacker = self._make_unpacker(FileInfo(*self._manifest.unit(number).files[0]))
            unpacker.run(number, self._tracker.cursors[number], self._tracker.record)
            self._release(number)

    def _jobs(self, number: int) -> Iterable[Job]:
        if not self._take(number):
            return ()
        unit = self._manifest.unit(number)
        if unit.kind is UnitKind.FILES:
            return self._jobs_for_files(number, unit)
        file = FileInfo(*unit.files[0])
        path, start, length = self._spans.path_of(file), unit.offset, unit.size_bytes
        if unit.kind is UnitKind.WHOLE:
            return [functools.partial(self._copy_whole, number, file)]

        def done(checksum: int) -> None:
            self._record(Part(number, [(path, start, length, checksum)]))

        return self._spans.jobs(file, start, start + length, done)

    def _jobs_for_files(self, number: int, unit: Unit) -> Iterator[Job]:
        files = [FileInfo(*file) for file in unit.files]
        kept = self._tracker.kept.get(number) or [LACKING] * len(files)
        lacking = [index for index, checksum in enumerate(kept) if checksum == LACKING]

        def done(checksums: list[int]) -> None:
            pairs, path_of = zip(files, checksums, strict=True), self._spans.path_of
            self._record(Part(number, [(path_of(f), 0, f.size or 0, c) for f, c in pairs]))

        def copy_from_path() -> None:
            checksums = list(kept)
            found = self._copy_from_path([unit.files[index] for index in lacking])
            slow = (
                self._spans.copy(files[i], 0, files[i].size or 0) for i in lacking[len(found) :]
            )
            for index, checksum in zip(lacking, [*found, *slow], strict=True):
                checksums[index] = checksum
            done(checksums)

        if self._store.is_local or not lacking:
            yield copy_from_path
            return
        gathering = Gathering(kept, len(lacking), done)
        for index in lacking:
            file = files[index]
            yield from self._spans.jobs(file, 0, file.size or 0, gathering.setter(index))

    def _copy_whole(self, number: int, file: FileInfo) -> None:
        self._record(Part(number, self._spans.copy_whole(file)))

    def _copy_from_path(self, files: list[tuple[str, int | None, str]]) -> list[int]:
        """Copy local files fast, and return the CRC-32s. After an error, the slow way retries."""
        if len(files) < 2:
            return []
        self._tree.prepare_for((path, size or 0) for path, size, _ in files)
        try:
            with self._origin.request(sum(size or 0 for _, size, _ in files)):
                found = self._copiers.copy(self._store.url, str(self._tree.root), files)
        except (OSError, TransientError):
            return []
        if found[-1] == copier.CHANGED:
            raise self._store.changed(files[len(found) - 1][0])
        return found
