"""Bringing an entry from empty or half-filled to published."""

from __future__ import annotations

import contextlib
import errno
import threading
from array import array
from concurrent.futures import Future, ThreadPoolExecutor

from nodestage.errors import NodestageError, Stopped, TransientError
from nodestage.node.cache.cache import Cache
from nodestage.node.cache.entry import Entry
from nodestage.node.cache.eviction import NoSpace, Space
from nodestage.node.cache.ledger import Part, Range
from nodestage.node.cache.reservation import Reservation
from nodestage.node.staging import reuse
from nodestage.node.staging.selection import Selection
from nodestage.node.staging.unpack import Unpacker
from nodestage.node.transfer import copier
from nodestage.node.transfer.copy_pool import CopyPool
from nodestage.node.transfer.flusher import flushing
from nodestage.node.transfer.manifest import Manifest, Unit, UnitKind
from nodestage.node.transfer.origin import OriginReader
from nodestage.node.transfer.part_tracker import LACKING, PartTracker
from nodestage.node.transfer.swarm import Swarm
from nodestage.node.transfer.tree import TreeWriter, inside_path
from nodestage.protocol.peers import ListedFile
from nodestage.stores import FileInfo
from nodestage.system.cgroups import usable_cpus
from nodestage.system.deadline import Deadline
from nodestage.system.units import format_seconds, format_size

_MOST_COPIERS = 8
_FILES_WORTH_COPIERS = 2000


class Filler:
    """Fills one entry. The caller holds its lease and its `filling` lock."""

    def __init__(
        self,
        cache: Cache,
        entry: Entry,
        manifest: Manifest,
        origin: OriginReader,
        selection: Selection,
    ) -> None:
        self._cache = cache
        self._entry = entry
        self._manifest = manifest
        self._origin = origin
        self._selection = selection
        self._basename = origin.store.basename
        self._reservation = Reservation(cache, entry)
        self.tree = TreeWriter(entry.partial, self._reservation)
        worthwhile = origin.store.is_local and manifest.files >= _FILES_WORTH_COPIERS
        self._copiers = CopyPool(min(usable_cpus(), _MOST_COPIERS) if worthwhile else 0)
        self._sources: dict[str, str] | None = None
        self.tracker: PartTracker

    def prepare(self, older: Entry | None) -> None:
        """Keep what an earlier try finished, and what an older version has in common."""
        entry, manifest = self._entry, self._manifest
        remnants = entry.ledger.keep_intact(entry.partial)
        sizes = entry.ledger.sizes()
        tracker = self.tracker = PartTracker(manifest, entry.ledger)
        for part in remnants:
            if (unit := manifest.unit(part.unit)).kind is UnitKind.FILES:
                found = {range_[0]: range_[3] for range_ in part.ranges}
                paths = (path or self._basename for path, _, _ in unit.files)
                tracker.kept[part.unit] = array("q", (found.get(path, LACKING) for path in paths))
                sizes |= {range_[0]: range_[2] for range_ in part.ranges}
        self.tree.start(sizes)
        left = (manifest.unit(n).size_bytes for n in tracker.missing) if sizes else ()
        done_bytes = manifest.source_bytes - sum(left) if sizes else 0
        if older:
            done_bytes += reuse.take_over(
                older, entry, manifest, self.tree, tracker, self._basename
            )
        self._origin.meter.expect(done_bytes, manifest.source_bytes)

    def fill(self, swarm: Swarm, stop: threading.Event, stall_s: float) -> None:
        """Bring in what is missing, and publish the entry. Fails after `stall_s` with no progress.

        A read from a mount has no time-out of its own, and may be a recall from tape.
        """
        entry, manifest, used = self._entry, self._manifest, self._reservation.used
        try:
            # An archive holds at least its own size, unless only some of it is wanted.
            if not (manifest.archives and self._selection.narrows):
                more = manifest.space - used
                self._reservation.expect(Space(max(more.bytes, 0), max(more.inodes, 0)))
            manifest.store_at(entry.manifest)
            self._note_sources()
            with flushing(entry.folder, lambda: self._reservation.used.bytes):
                self._run(swarm, stop, Deadline(stall_s))
            contents = entry.ledger.contents()
            if not contents.files and not contents.links:
                raise NodestageError(self._selection.why_empty(self._origin.store.url))
            self.tree.seal(contents, manifest.empty_folders)
            self._reservation.record()
            entry.update(files=contents.files, bytes=contents.bytes, digest=contents.digest)
            entry.publish()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            needed = max(self._reservation.expected.bytes, self._reservation.used.bytes)
            free = max(self._cache.free().bytes, 0)
            raise NoSpace(
                f"needs at least {format_size(needed)}, and the disk or this user's quota filled "
                f"up on the way, with {format_size(free)} free. Free some space, and run again."
            ) from error
        finally:
            with contextlib.suppress(OSError):
                self._reservation.record()  # so that whoever evicts what is left knows its size

    def _note_sources(self) -> None:
        """Note where each file comes from, since archives that become folders may collide."""
        if not self._selection.nested or not self._manifest.archives:
            return
        names = {n: self._manifest.unit(n).files[0][0] for n in self._manifest.archives}
        self._sources = {file.path: "" for file in self._manifest.listed()}
        for part in self._entry.ledger.parts():
            if names.get(part.unit):
                self._sources |= {range_[0]: names[part.unit] for range_ in part.ranges}

    def _run(self, swarm: Swarm, stop: threading.Event, standstill: Deadline) -> None:
        """Read the units that fall to this node, while the swarm brings in the others."""
        pool = ThreadPoolExecutor(self._origin.requests, thread_name_prefix="read")
        # Relayed archives pass by once, so all nodes take them one at a time, in order.
        in_turn = ThreadPoolExecutor(1, thread_name_prefix="unpack")
        relayed = set(self._manifest.archives if self._origin.relayed else ())
        reading: dict[int, Future[None]] = {}
        failures: list[BaseException] = []

        def finished(number: int, work: Future[None]) -> None:
            if not work.cancelled() and (error := work.exception()):
                failures.append(error)
            del reading[number]

        stuck = False
        try:
            swarm.join(self.tracker, self.tree, self._manifest, self._basename)
            while self.tracker.missing:
                for number in self._in_order(swarm.units_to_read(), relayed):
                    if number not in reading and not failures:
                        lane = in_turn if number in relayed else pool
                        reading[number] = work = lane.submit(self._read, number)
                        work.add_done_callback(lambda done, n=number: finished(n, done))  # type: ignore[misc]
                self.tracker.complete.wait(0.2)
                if stop.is_set():
                    raise Stopped("Stopped on request.")
                for error in (*failures, *swarm.failures):
                    raise error
                if standstill.restart_on_progress(self._progress_marker()) or not reading:
                    standstill.restart()
                elif stuck := standstill.expired:
                    raise NodestageError(
                        f"reading {self._origin.store.url} has got nowhere for "
                        f"{format_seconds(standstill.limit_s)}. Check that it and "
                        "`cluster.scratch` answer on this node. "
                        "What was copied is kept for the next run."
                    )
        finally:
            if self.tracker.missing:  # or else the relay may still be serving others
                self._origin.halt.set()
            pool.shutdown(wait=not stuck, cancel_futures=True)
            in_turn.shutdown(wait=not stuck, cancel_futures=True)
            swarm.leave(wait=not stuck)
            self._copiers.close()

    def _progress_marker(self) -> tuple[int, Space, int]:
        return self._origin.meter.progress_marker, self._reservation.used, len(self.tracker.missing)

    def _in_order(self, units: list[int], relayed: set[int]) -> list[int]:
        """Order the units so that threads work far apart: writes to one file or folder queue."""
        free = [unit for unit in units if unit not in relayed]
        stride = -(-len(free) // min(self._origin.requests, _MOST_COPIERS))
        spread = [unit for start in range(stride) for unit in free[start::stride]]
        return [unit for unit in units if unit in relayed] + spread

    def _read(self, number: int) -> None:
        if not self.tracker.take(number):
            return
        try:
            unit = self._manifest.unit(number)
            file = FileInfo(*unit.files[0])
            if unit.kind is UnitKind.ARCHIVE:
                unpacker = Unpacker(self._origin, file, self.tree, self._selection, self._sources)
                unpacker.run(number, self.tracker.cursors[number], self.tracker.record)
            elif unit.kind is UnitKind.FILES:
                self.tracker.record(
                    Part(number, self._read_files(unit, self.tracker.kept.get(number)))
                )
            else:
                end = unit.offset + unit.size_bytes if unit.kind is UnitKind.RANGE else file.size
                chunks, path = self._origin.read(file, unit.offset, end), self._path_of(file.path)
                if unit.kind is UnitKind.RANGE:
                    self.tracker.record(Part(number, self.tree.write_at(path, unit.offset, chunks)))
                else:
                    self.tracker.record(Part(number, self.tree.write(path, chunks)))
        finally:
            self.tracker.release(number)

    def _path_of(self, listed: str) -> str:
        return inside_path(listed or self._basename)

    def _read_files(self, unit: Unit, kept: array[int] | None) -> list[Range]:
        checksums = list(kept or [LACKING] * len(unit.files))
        lacking = [index for index, crc32 in enumerate(checksums) if crc32 == LACKING]
        found = self._copy_from_path([unit.files[index] for index in lacking])
        for index, crc32 in zip(lacking, found, strict=False):
            checksums[index] = crc32
        for index in lacking[len(found) :]:
            file = FileInfo(*unit.files[index])
            chunks = self._origin.read(file, 0, file.size)
            checksums[index] = self.tree.write(self._path_of(file.path), chunks)[0][3]
        tidy = str if self._origin.store.is_local else inside_path
        return [
            (tidy(path or self._basename), 0, size or 0, crc32)
            for (path, size, _), crc32 in zip(unit.files, checksums, strict=True)
        ]

    def _copy_from_path(self, files: list[ListedFile]) -> list[int]:
        """Copy local files fast, and return the CRC-32s. After an error, the slow way retries."""
        store = self._origin.store
        if not store.is_local or len(files) < 2:
            return []
        self.tree.prepare_for((path, size or 0) for path, size, _ in files)
        try:
            with self._origin.request(sum(size or 0 for _, size, _ in files)):
                found = self._copiers.copy(store.url, str(self.tree.root), files)
        except (OSError, TransientError):
            return []
        if found[-1] == copier.CHANGED:
            raise store.changed(files[len(found) - 1][0])
        return found
