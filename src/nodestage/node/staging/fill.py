"""Bringing an entry from empty or half-filled to published."""

from __future__ import annotations

import contextlib
import errno
from array import array
from collections.abc import Callable

from nodestage.errors import NodestageError
from nodestage.node.cache.entry import Entry
from nodestage.node.cache.eviction import NOTHING, NoSpace, Space
from nodestage.node.cache.ledger import NO_UNIT, Part, Range, RangeCheck
from nodestage.node.cache.reservation import Reservation
from nodestage.node.context import Context
from nodestage.node.staging import reuse
from nodestage.node.staging.contents import ContentCheck
from nodestage.node.staging.head_start import HeadStart
from nodestage.node.staging.selection import Selection
from nodestage.node.staging.unit_reader import UnitReader
from nodestage.node.staging.unpack import Unpacker
from nodestage.node.transfer.flusher import flushing
from nodestage.node.transfer.manifest import Manifest, UnitKind
from nodestage.node.transfer.origin import OriginReader
from nodestage.node.transfer.part_tracker import LACKING, PartTracker
from nodestage.node.transfer.swarm import Swarm
from nodestage.node.transfer.tree import TreeWriter
from nodestage.stores import FileInfo
from nodestage.system.deadline import Deadline
from nodestage.system.units import format_seconds, format_size

_TICK_S = 0.1


class Filler:
    """Fills one entry. The caller holds its lease and its `filling` lock."""

    def __init__(
        self,
        context: Context,
        entry: Entry,
        manifest: Manifest,
        origin: OriginReader,
        selection: Selection,
    ) -> None:
        self._cache = context.cache
        self._entry = entry
        self._manifest = manifest
        self._origin = origin
        self._selection = selection
        self._basename = manifest.details.file_name or origin.store.basename
        self._reservation = Reservation(self._cache, entry, context.job.timing.room_s, context.stop)
        self._check = ContentCheck(selection.dataset, manifest, origin, self._basename)
        self.tree = TreeWriter(entry.partial, self._reservation)
        self._sources: dict[str, str] | None = None
        self._said_throttled = False
        self.tracker: PartTracker

    def prepare(self, older: Entry | None, head_start: HeadStart | None, check: RangeCheck) -> None:
        """Keep an earlier try's files that pass `check`, an older version's and the listing's."""
        entry, manifest = self._entry, self._manifest
        remnants = entry.ledger.keep_intact(entry.partial, check)
        sizes = entry.ledger.sizes()
        tracker = self.tracker = PartTracker(manifest, entry.ledger)
        loose = (part for part in entry.loose.parts() if part.unit in tracker.missing)
        remnants += (part for part in loose if check(entry.partial, part.ranges[0]))
        entry.loose.path.unlink(missing_ok=True)
        by_unit: dict[int, list[Range]] = {}
        for part in remnants:
            by_unit.setdefault(part.unit, []).extend(part.ranges)
        for number, ranges in by_unit.items():
            if (unit := manifest.unit(number)).kind is UnitKind.FILES:
                found = {range_[0]: range_[3] for range_ in ranges}
                paths = (path or self._basename for path, _, _ in unit.files)
                tracker.kept[number] = array("q", (found.get(path, LACKING) for path in paths))
                sizes |= {range_[0]: range_[2] for range_ in ranges}
        self.tree.start(sizes)
        left = (manifest.unit(n).size_bytes for n in tracker.missing) if sizes else ()
        done_bytes = manifest.source_bytes - sum(left) if sizes else 0
        if older:
            done_bytes += reuse.take_over(
                older, entry, manifest, self.tree, tracker, self._origin.store.basename
            )
        if head_start:
            done_bytes += head_start.hand_over(manifest, self.tree, tracker)
        self._origin.meter.expect(done_bytes, manifest.source_bytes)

    def fill(self, swarm: Swarm, stop_if_asked: Callable[[], None], stall_s: float) -> None:
        """Bring in what is missing, and publish the entry. Fails after `stall_s` with no progress.

        A read from a mount has no time-out of its own, and may be a recall from tape.
        """
        manifest = self._manifest
        try:
            # An archive holds at least its own size, unless only some of it is wanted.
            self.begin(NOTHING if manifest.archives and self._selection.narrows else manifest.space)
            self._note_sources()
            with flushing(self.tree):
                self._run(swarm, stop_if_asked, Deadline(stall_s))
            self.publish(stop_if_asked)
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
                self.end()

    def begin(self, space: Space) -> None:
        """Make sure of this much room, with what the entry has already."""
        if space != NOTHING:
            more = space - self._reservation.used
            self._reservation.expect(Space(max(more.bytes, 0), max(more.inodes, 0)))
        self._manifest.store_at(self._entry.manifest)

    def check_file(self, file: FileInfo) -> None:
        self._check.check_file(self.tree.root, file)

    def publish(self, stop_if_asked: Callable[[], None] = lambda: None) -> None:
        """Check the tree, to which nothing is missing, and rename it into place."""
        entry, manifest = self._entry, self._manifest
        self._check.check(self.tree.root, stop_if_asked)
        if manifest.details.file_name and not manifest.archives:  # scripts may use either name
            link = self._origin.store.basename, self._basename
            entry.ledger.append(Part(NO_UNIT, links=[link]))
        contents = entry.ledger.contents()
        if not contents.files and not contents.links:
            raise NodestageError(self._selection.why_empty(self._origin.store.url))
        self.tree.seal(contents, manifest.empty_folders)
        self._reservation.record()
        entry.update(files=contents.files, bytes=contents.bytes, digest=contents.digest)
        entry.publish()

    def end(self) -> None:
        """Record the entry's size, so that whoever evicts what is left knows it."""
        self._reservation.record()

    def _note_sources(self) -> None:
        """Note where each file comes from, since archives that become folders may collide."""
        if not (self._selection.nested or self._selection.always) or not self._manifest.archives:
            return
        names = {n: self._manifest.unit(n).files[0][0] for n in self._manifest.archives}
        self._sources = {file.path: "" for file in self._manifest.listed()}
        for part in self._entry.ledger.parts():
            if names.get(part.unit):
                self._sources |= {range_[0]: names[part.unit] for range_ in part.ranges}

    def _unpacker(self, file: FileInfo) -> Unpacker:
        checksum = self._check.checksum_for(file)
        return Unpacker(self._origin, file, self.tree, self._selection, self._sources, checksum)

    def _run(self, swarm: Swarm, stop_if_asked: Callable[[], None], standstill: Deadline) -> None:
        """Read the units that fall to this node, while the swarm brings in the others."""
        manifest, origin, tracker = self._manifest, self._origin, self.tracker
        reader = UnitReader(manifest, origin, self.tree, tracker, self._basename, self._unpacker)
        stuck = False
        try:
            swarm.join(tracker, self.tree, manifest, self._basename)
            while tracker.missing:
                reader.read(swarm.units_to_read())
                tracker.complete.wait(_TICK_S)
                stop_if_asked()
                for error in (*reader.failures, *swarm.failures):
                    raise error
                self._note_pause()
                if standstill.restart_on_progress(self._progress_marker()) or not reader.busy:
                    standstill.restart()
                elif stuck := standstill.expired:
                    raise NodestageError(
                        f"reading {origin.store.url} has got nowhere for "
                        f"{format_seconds(standstill.limit_s)}. Check that it and "
                        "`cluster.scratch` answer on this node. "
                        "What was copied is kept for the next run."
                    )
        finally:
            if tracker.missing:  # or else the relay may still be serving others
                origin.halt.set()
            reader.close(wait=not stuck)
            swarm.leave(wait=not stuck)

    def _note_pause(self) -> None:
        """Warn once of a server's rate limit, and keep its wait from counting as a stall."""
        meter, store = self._origin.meter, self._origin.store
        if left_s := store.concurrency.pause.remaining_s:
            meter.note_progress()
            if not self._said_throttled:
                self._said_throttled = True
                meter.warn(
                    f"the server of {store.url} limits its requests. Waiting "
                    f"{format_seconds(left_s)}, and then making fewer and longer ones"
                )

    def _progress_marker(self) -> tuple[int, Space, int]:
        return self._origin.meter.progress_marker, self._reservation.used, len(self.tracker.missing)
