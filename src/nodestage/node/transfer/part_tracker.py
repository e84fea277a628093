"""What one node still lacks, and which of its threads is getting it."""

from __future__ import annotations

import threading
import time
from array import array

from nodestage.node.cache.ledger import FINISHED, Ledger, Part, head_of, part_id
from nodestage.node.transfer.manifest import Manifest

LACKING = -1


class PartTracker:
    def __init__(self, manifest: Manifest, ledger: Ledger) -> None:
        self.complete = threading.Event()
        self.missing = set(range(manifest.count))
        self.cursors = dict.fromkeys(manifest.archives, 0)  # of the archives that are missing
        # For a unit of files that is here in part: each file's CRC-32, or LACKING.
        self.kept: dict[int, array[int]] = {}
        self._ledger = ledger
        self._claimed: set[int] = set()
        self._busy_at = time.monotonic()
        self._lock = threading.Lock()
        for _, line in ledger.lines():
            head = head_of(line)
            self._note(head["unit"], head["cursor"])
        if not self.missing:
            self.complete.set()

    def _note(self, unit: int, cursor: int) -> None:
        if cursor != FINISHED:
            self.cursors[unit] = cursor
            return
        self.missing.discard(unit)
        self.cursors.pop(unit, None)
        self.kept.pop(unit, None)

    def next_id(self, unit: int) -> str:
        return part_id(unit, self.cursors.get(unit))

    def claim(self, unit: int, id_: str | None = None) -> bool:
        """With an id, only if that is the part which the unit needs next."""
        with self._lock:
            if (
                unit in self.missing
                and unit not in self._claimed
                and id_ in (None, self.next_id(unit))
            ):
                self._claimed.add(unit)
                return True
            return False

    def let_go(self, unit: int) -> None:
        with self._lock:
            self._claimed.discard(unit)
            self._busy_at = time.monotonic()
            if not self.missing and not self._claimed:
                self.complete.set()

    def record(self, part: Part) -> None:
        self._ledger.append(part)
        with self._lock:
            self._note(part.unit, part.cursor)

    def unclaimed(self) -> list[int]:
        with self._lock:
            return sorted(self.missing - self._claimed)

    def waiting_archives(self) -> list[tuple[int, str]]:
        with self._lock:
            return [(u, self.next_id(u)) for u in self.cursors if u not in self._claimed]

    @property
    def idle_s(self) -> float:
        return 0.0 if self._claimed else time.monotonic() - self._busy_at
