"""Following the files in which ranks log their metrics, in bounded time and memory."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from nodestage.node.metrics.formats import reader_for
from nodestage.protocol.curves import Curves, Points
from nodestage.system.deadline import Deadline

MOST_POINTS = 200
_MOST_SERIES, _MOST_FILES, _LONGEST_NAME = 32, 256, 60
_MOST_RECORDS_WITH_NOTHING = 1000  # after so many at its start, a file holds no metrics
_TAIL_BYTES = 256
_LARGEST = 1e38
_EVENTS_TIME = re.compile(r"tfevents\.(\d{10})\.[^/]*$")
_SPLIT_FOLDERS = ("train", "validation", "val", "eval", "test")  # Keras has a file in each


class _Series:
    """Keeps every n-th point and the last, and doubles n whenever that is too many."""

    def __init__(self) -> None:
        self.points: Points = []
        self._every = 1
        self._since_kept = 0

    def add(self, step: float, value: float) -> None:
        points = self.points
        if self._since_kept:
            points.pop()
        while points and points[-1][0] >= step:  # the script has gone back to a checkpoint
            points.pop()
        self._since_kept = (self._since_kept + 1) % self._every if points else 0
        points.append((step, value))
        if len(points) > MOST_POINTS and not self._since_kept:
            self.points, self._every = _every_other(points), self._every * 2


def _every_other(points: Points) -> Points:
    return [*points[:-1:2], points[-1]]


@dataclass
class _File:
    offset: int = 0
    tail: bytes = b""  # what was read last; if that changes, the file has been written anew
    empty_records: int = 0
    series: dict[str, _Series] = field(default_factory=dict)
    diverged: dict[str, bool] = field(default_factory=dict)  # by the last value of each series

    @property
    def is_something_else(self) -> bool:
        return not self.series and self.empty_records >= _MOST_RECORDS_WITH_NOTHING


class CurveReader:
    def __init__(self) -> None:
        self._files: dict[str, _File] = {}  # the oldest first

    def read(self, paths: Iterable[str], limit: Deadline) -> None:
        """Read what is new in the files, until the limit."""
        new: list[tuple[float, str]] = []
        for path in paths:
            if path not in self._files:
                with contextlib.suppress(OSError):
                    new.append((_begun_at(path), path))
        for _, path in sorted(new)[: _MOST_FILES - len(self._files)]:
            self._files[path] = _File()
        for path in reversed(self._files):
            with contextlib.suppress(OSError):
                self._read(path, limit)

    def _read(self, path: str, limit: Deadline) -> None:
        known, read = self._files[path], reader_for(path)
        folder = os.path.basename(os.path.dirname(path))
        with open(path, "rb") as file:
            if _tail(file.fileno(), known.offset) != known.tail:
                known = self._files[path] = _File()
            if not read or known.is_something_else:
                return
            file.seek(known.offset)
            for step, values in read(file):
                known.empty_records += not values
                for name, value in values.items():
                    name = f"{folder}/{name}" if folder in _SPLIT_FOLDERS else name
                    has_room = name in known.series or len(known.series) < _room_for(name)
                    if has_room and abs(step) < _LARGEST and abs(value) < _LARGEST:  # and no NaN
                        known.series.setdefault(name, _Series()).add(step, value)
                    if name in known.series:
                        known.diverged[name] = not abs(value) < _LARGEST
                if limit.expired or known.is_something_else:
                    break
            known.offset, known.tail = file.tell(), _tail(file.fileno(), file.tell())

    def curves(self) -> Curves:
        """Join the files' series. A later file takes over from its own first step."""
        joined: dict[str, Points] = {}
        for file in self._files.values():
            for name, series in file.series.items():
                name = name[-_LONGEST_NAME:]
                if name in joined or len(joined) < _room_for(name):
                    earlier = [p for p in joined.get(name, []) if p[0] < series.points[0][0]]
                    joined[name] = earlier + [(x, float(f"{y:.6g}")) for x, y in series.points]
        for name in joined:
            while len(joined[name]) > MOST_POINTS + 1:
                joined[name] = _every_other(joined[name])
        ends = {n[-_LONGEST_NAME:]: d for f in self._files.values() for n, d in f.diverged.items()}
        return Curves(joined, [name for name in joined if ends[name]])


def _begun_at(path: str) -> float:
    """An event file has that in its name, which a restore keeps."""
    return float(found[1]) if (found := _EVENTS_TIME.search(path)) else os.stat(path).st_mtime


def _tail(fd: int, end: int) -> bytes:
    return os.pread(fd, min(end, _TAIL_BYTES), max(end - _TAIL_BYTES, 0))


def _room_for(name: str) -> int:
    """Leave room for the losses, which may come after a figure for each of a model's layers."""
    return _MOST_SERIES + 8 * ("loss" in name.lower())
