"""What one node still lacks, and which of its threads is getting it."""

from __future__ import annotations

import threading
from array import array

from nodestage.node.cache.ledger import FINISHED, Ledger, Part, PartHead
from nodestage.node.transfer.manifest import Manifest
from nodestage.protocol.peers import PartId
from nodestage.system.deadline import Deadline

LACKING = -1


class PartTracker:
    def __init__(self, manifest: Manifest, ledger: Ledger) -> None:
        self.complete = threading.Event()
        self.missing = set(range(manifest.count))
        self.cursors = dict.fromkeys(manifest.archives, 0)  # of the archives that are missing
        # For a unit of files that is here in part: each file's CRC-32, or LACKING.
        self.kept: dict[int, array[int]] = {}
        self._ledger = ledger
        self._taken: set[int] = set()
        self._since_busy = Deadline()
        self._lock = threading.Lock()
        for _, line in ledger.lines():
            head = PartHead.decode(line)
            self._note(head.unit, head.cursor)
        if not self.missing:
            self.complete.set()

    def _note(self, unit: int, cursor: int) -> None:
        if cursor != FINISHED:
            self.cursors[unit] = cursor
            return
        self.missing.discard(unit)
        self.cursors.pop(unit, None)
        self.kept.pop(unit, None)

    def next_id(self, unit: int) -> PartId:
        return unit, self.cursors.get(unit)

    def take(self, unit: int, id_: PartId | None = None) -> bool:
        """Take a missing unit for this thread; with an id, only if it needs that part next."""
        with self._lock:
            if (
                unit in self.missing
                and unit not in self._taken
                and id_ in (None, self.next_id(unit))
            ):
                self._taken.add(unit)
                return True
            return False

    def release(self, unit: int) -> None:
        with self._lock:
            self._taken.discard(unit)
            self._since_busy.restart()
            if not self.missing and not self._taken:
                self.complete.set()

    def record(self, part: Part) -> None:
        self._ledger.append(part)
        with self._lock:
            self._note(part.unit, part.cursor)

    def untaken(self) -> list[int]:
        with self._lock:
            return sorted(self.missing - self._taken)

    def waiting_archives(self) -> list[int]:
        with self._lock:
            return [unit for unit in self.cursors if unit not in self._taken]

    @property
    def idle_s(self) -> float:
        """How long no thread has had a unit."""
        return 0.0 if self._taken else self._since_busy.elapsed_s
