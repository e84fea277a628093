"""What one rank has printed, on the node's disk until it is uploaded."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from nodestage.stores.segments import segment_name
from nodestage.system.units import format_size

# A bucket is sent the open segment anew at each upload, so it is closed once it has the least size.
# That grows with the job's ranks, whose segments all lie in one folder.
_SMALL_SEGMENT_BYTES, _SEGMENT_BYTES_PER_RANK, _LARGE_SEGMENT_BYTES = 32 << 10, 1 << 10, 1 << 20
# With this much on the node, an upload does not wait for its usual time.
_UPLOAD_AT_BYTES = 16 << 20
_MOST_ON_A_SHORT_DISK_BYTES = 4 << 20


class RankLog:
    """A log in segments, each of which leaves the node once it is closed and uploaded.

    A save matters more than printed lines. So on a disk that is short of room, a rank that prints
    faster than `output` takes it first waits, and then has lines left out.
    """

    def __init__(
        self, path: Path, disk_is_short: Callable[[], bool], wait_s: float, ranks: int
    ) -> None:
        self.name = path.name
        self.path = path  # of the open segment
        self.size_bytes = 0  # of the whole log
        self.left_out_bytes = 0
        self._disk_is_short = disk_is_short
        self._wait_s = wait_s
        self._least_segment_bytes = min(
            max(ranks * _SEGMENT_BYTES_PER_RANK, _SMALL_SEGMENT_BYTES), _LARGE_SEGMENT_BYTES
        )
        self._most_bytes = _MOST_ON_A_SHORT_DISK_BYTES
        self._file = path.open("ab", buffering=0)
        self._open_from = self._held_from = 0  # offsets
        self._closed: dict[Path, int] = {}  # the segments on the disk, with their sizes
        self._gap_bytes = 0  # left out since the last write
        self._changed = threading.Condition()

    @property
    def held_bytes(self) -> int:
        return self.size_bytes - self._held_from

    @property
    def wants_upload(self) -> bool:
        held = self.held_bytes
        return held >= _UPLOAD_AT_BYTES or (held >= _LARGE_SEGMENT_BYTES and self._disk_is_short())

    def _has_room(self) -> bool:
        return self.held_bytes < self._most_bytes or not self._disk_is_short()

    def expect_last_lines(self) -> None:
        """Take what the rank left in its pipe at once. It has exited, and they may say why."""
        with self._changed:
            self._most_bytes = 2 * _MOST_ON_A_SHORT_DISK_BYTES
            self._changed.notify_all()

    def write(self, lines: bytes) -> None:
        with self._changed:
            has_room = self._changed.wait_for(
                self._has_room, 0 if self._gap_bytes else self._wait_s
            )
            written = self._append(lines) if has_room and self._mark_gap() else 0
            self._gap_bytes += len(lines) - written
            self.left_out_bytes += len(lines) - written

    def _append(self, content: bytes) -> int:
        with contextlib.suppress(OSError):  # a full disk must not block the rank's pipe
            self.size_bytes += (written := self._file.write(content))
            return written
        return 0

    def _mark_gap(self) -> bool:
        """Say in the log what it lacks at this point, if anything. Return whether that is done."""
        if self._gap_bytes:
            mark = f"[{format_size(self._gap_bytes)} left out: the node's disk was short of room]\n"
            if self._append(mark.encode()):
                self._gap_bytes = 0
        return not self._gap_bytes

    def close(self) -> None:
        with self._changed:
            self._mark_gap()
            self._file.close()

    def segments(self) -> list[Path]:
        """Close the open segment if it is large enough, and return those that are closed."""
        with self._changed, contextlib.suppress(OSError):
            size_bytes = self.size_bytes - self._open_from
            if size_bytes >= self._least_segment_bytes and not self._file.closed:
                path = self.path.with_name(segment_name(self.name, self.size_bytes))
                earlier, self._file = self._file, path.open("ab", buffering=0)
                self._closed[self.path] = size_bytes
                self.path, self._open_from = path, self.size_bytes
                earlier.close()
        return list(self._closed)

    def drop(self, segment: Path) -> None:
        """Remove the oldest closed segment, which is uploaded."""
        segment.unlink(missing_ok=True)
        with self._changed:
            self._held_from += self._closed.pop(segment)
            self._changed.notify_all()
