"""Counting the space that an entry takes as it fills, and asking for more before it runs out."""

from __future__ import annotations

import os
import threading

from nodestage.node.cache.cache import Cache
from nodestage.node.cache.entry import Entry
from nodestage.node.cache.eviction import NOTHING, NoSpace, Space
from nodestage.system.deadline import Deadline, Interval

# A compressed tar does not say how large it is, so its space is taken in steps of this size.
_AHEAD = Space(256 << 20, 10_000)
_RECORD_EVERY_S = 1.0


class Reservation:
    def __init__(self, cache: Cache, entry: Entry, room_s: float, stop: threading.Event) -> None:
        self._cache = cache
        self._room_s = room_s
        self._stop = stop
        self._entry = entry
        self._block_bytes = min(os.statvfs(entry.folder).f_frsize, 4096)
        self._lock = threading.Lock()
        self._granted = NOTHING
        self._recording = Interval(_RECORD_EVERY_S)
        self._counts = True
        self.used = NOTHING
        self.expected = NOTHING

    def on_disk(self, size_bytes: int) -> int:
        return -(-size_bytes // self._block_bytes) * self._block_bytes

    def expect(self, more: Space) -> None:
        """Make sure, before writing any of it, that this much will fit on top of what is there."""
        with self._lock:
            self.expected = self.used + more
            if not self._granted.holds(self.expected):
                self._reserve(self.expected, self.expected)

    def expect_file(self, size_bytes: int) -> None:
        """Refuse a large file that cannot fit, before anything is evicted for it."""
        if size_bytes > _AHEAD.bytes:
            self.expect(Space(self.on_disk(size_bytes), 1))

    def spend(self, size_bytes: int, inodes: int) -> None:
        """Count what is about to be written. Negative figures give space back."""
        if not self._counts:
            return
        with self._lock:
            after = Space(self.used.bytes + size_bytes, self.used.inodes + inodes)
            if not self._granted.holds(after):
                self._reserve(after, after + _AHEAD)
            self.used = after
            if self._recording.due():
                self.record()

    def report(self, used: Space) -> None:
        """Leave the counting to a writer that also removes files, and that keeps to its room."""
        self._counts, self.used = False, used
        if self._recording.due():
            self.record()

    def record(self) -> None:
        """Let other agents see how much of the reservation is written."""
        self._entry.update(disk_bytes=self.used.bytes, inodes=self.used.inodes)

    def _reserve(self, needed: Space, wished: Space) -> None:
        """Get the room. If other runs have it, wait while they stage, as they may soon end."""
        standstill = Deadline(self._room_s)
        for _ in standstill.polls(0.5, self._stop):
            try:
                self._granted = self._cache.reserve(self._entry, self.used, needed, wished)
                return
            except NoSpace as error:
                shortage = error
            if not (others := self._cache.others_in_the_way(self._entry, self.used, needed)):
                break
            standstill.restart_on_progress([(usage.key, usage.taken) for usage in others])
        shortage.may_pass = bool(self.used.bytes and any(each.promised.bytes for each in others))
        raise shortage
