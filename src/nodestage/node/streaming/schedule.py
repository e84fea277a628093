"""Deciding which of a stream's files to fetch next, and which to evict for them. It does no IO."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

_ABSENT, _BEGUN, _COMING, _HERE = range(4)  # a file that is begun takes space, and is not whole
_MOST_COMING = 4096


@dataclass(eq=False)
class Reader:
    """What one rank, worker or peer has asked for."""

    held: set[int] = field(default_factory=set)
    ahead: dict[int, None] = field(default_factory=dict)  # upcoming, and here or coming
    ahead_bytes: int = 0  # of the window
    upcoming: collections.OrderedDict[int, None] = field(default_factory=collections.OrderedDict)


@dataclass
class Moves:
    evict: list[int] = field(default_factory=list)  # before anything is fetched
    fetch: list[int] = field(default_factory=list)  # in this order


class Schedule:
    """Some files *stay* for as long as the stream lasts. The others pass through the *window*.

    First come the files that readers wait for, then those that they will want, and then, while
    the link is idle, the `background`. A file that is held is never evicted.
    """

    def __init__(
        self,
        costs: Sequence[int],
        stays: bytearray,
        room_bytes: float,
        window_bytes: float,
        background: Iterable[int],
    ) -> None:
        self.used_bytes = self.coming_bytes = 0
        self.count_here = 0
        self.stays = stays
        self._costs = costs
        self._room_bytes = room_bytes
        self._window_bytes = window_bytes
        self._background = collections.deque[Iterator[int]]([iter(background)])
        self._states = bytearray(len(costs))
        self._uses = collections.Counter[int]()  # by readers, and by its own transfer
        self._busy_bytes = 0  # of the window
        self._coming = 0
        self._idle = collections.OrderedDict[int, None]()  # the longest unused is the first
        self._awaited: dict[int, None] = {}  # held, and not yet coming
        self._readers: list[Reader] = []

    def found(self, file: int, *, whole: bool) -> None:
        """Take note of a file that an earlier run has left."""
        self._states[file] = _HERE if whole else _BEGUN
        self.count_here += whole
        self.used_bytes += self._costs[file]
        if not self.stays[file]:
            self._idle[file] = None

    def is_here(self, file: int) -> bool:
        return self._states[file] == _HERE

    def lacks_room_for(self, files: Iterable[int]) -> bool:
        """Whether the last `moves` had to leave one of these held files out."""
        return any(file in self._awaited for file in files)

    def join(self) -> Reader:
        self._readers.append(reader := Reader())
        return reader

    def leave(self, reader: Reader) -> None:
        self.release(reader, list(reader.held))
        for file in reversed(list(reader.ahead)):
            self._drop_ahead(reader, file)
        self._readers.remove(reader)

    def announce(self, reader: Reader, files: Iterable[int]) -> None:
        reader.upcoming.update((file, None) for file in files if file not in reader.ahead)

    def hold(self, reader: Reader, files: Iterable[int]) -> None:
        for file in files:
            if file not in reader.held:
                reader.held.add(file)
                self._use(file)
                reader.upcoming.pop(file, None)
                if file in reader.ahead:
                    self._drop_ahead(reader, file)
                if self._states[file] < _COMING:
                    self._awaited[file] = None

    def release(self, reader: Reader, files: Iterable[int]) -> None:
        for file in reader.held.intersection(files):
            reader.held.remove(file)
            self._end_use(file)

    def arrived(self, file: int) -> None:
        self._states[file] = _HERE
        self.count_here += 1
        self._coming, self.coming_bytes = self._coming - 1, self.coming_bytes - self._costs[file]
        self._end_use(file)

    def moves(self, ahead_bytes: float, background_bytes: float) -> Moves:
        """Decide, such that no more is coming at once than those bytes, or else one file."""
        moves = Moves()
        self._make_room(0, moves)
        for file in list(self._awaited):
            if self._make_room(self._new_bytes(file), moves, urgent=True):
                self._fetch(file, moves)
        if not self._awaited:
            self._look_ahead(ahead_bytes, moves)
            self._fill_in(background_bytes, moves)
        return moves

    def _may_fetch(self, most_bytes: float) -> bool:
        return self.coming_bytes <= most_bytes and self._coming < _MOST_COMING

    def _look_ahead(self, most_bytes: float, moves: Moves) -> None:
        """Serve the readers in turn. Each may take as much of the window as it leaves free.

        So some is always left for a reader that comes later, such as a pass of validation.
        """
        readers = sorted((r for r in self._readers if r.upcoming), key=lambda r: len(r.ahead))
        turns = collections.deque(readers)
        while turns and self._may_fetch(most_bytes):
            reader = turns[0]
            file = next(iter(reader.upcoming))
            is_taken = self._fits_ahead(reader, file) and self._take_ahead(reader, file, moves)
            if not (is_taken and reader.upcoming):
                turns.popleft()
            elif len(turns) > 1 and len(reader.ahead) >= len(turns[1].ahead):
                turns.rotate(-1)

    def _fits_ahead(self, reader: Reader, file: int) -> bool:
        if self.stays[file] or self._uses[file]:
            return True
        return reader.ahead_bytes + self._costs[file] <= self._window_bytes - self._busy_bytes

    def _take_ahead(self, reader: Reader, file: int, moves: Moves) -> bool:
        self._use(file)
        if self._states[file] < _COMING:
            if not self._make_room(self._new_bytes(file), moves):
                self._end_use(file)
                return False
            self._fetch(file, moves)
        del reader.upcoming[file]
        reader.ahead[file] = None
        reader.ahead_bytes += self._window_cost(file)
        return True

    def _fill_in(self, most_bytes: float, moves: Moves) -> None:
        while self._background and self._may_fetch(most_bytes):
            if (file := next(self._background[0], None)) is None:
                self._background.popleft()
            elif self.stays[file] and self._states[file] < _COMING:
                if not self._make_room(self._new_bytes(file), moves):
                    self._background.appendleft(iter([file]))
                    return
                self._fetch(file, moves)

    def _new_bytes(self, file: int) -> int:
        return self._costs[file] * (self._states[file] == _ABSENT)

    def _window_cost(self, file: int) -> int:
        return 0 if self.stays[file] else self._costs[file]

    def _fetch(self, file: int, moves: Moves) -> None:
        self._awaited.pop(file, None)
        self.used_bytes += self._new_bytes(file)
        self._states[file] = _COMING
        self._coming, self.coming_bytes = self._coming + 1, self.coming_bytes + self._costs[file]
        self._use(file)
        moves.fetch.append(file)

    def _make_room(self, size_bytes: int, moves: Moves, urgent: bool = False) -> bool:
        """Evict idle files. For one that is awaited, even those that are upcoming or stay."""
        while self.used_bytes + size_bytes > self._room_bytes:
            if self._idle:
                file, _ = self._idle.popitem(last=False)
                self.count_here -= self._states[file] == _HERE
                self._states[file] = _ABSENT
                self.used_bytes -= self._costs[file]
                moves.evict.append(file)
            elif not urgent or self._coming or not (self._give_up_one() or self._look_less_far()):
                return False
        return True

    def _give_up_one(self) -> bool:
        """Widen the window for good, by a file that was to stay."""
        file = len(self.stays)
        while (file := self.stays.rfind(1, 0, file)) >= 0:
            if self._states[file] != _ABSENT and not self._uses[file]:
                self.stays[file], self._idle[file] = 0, None
                self._window_bytes += self._costs[file]
                return True
        return False

    def _look_less_far(self) -> bool:
        if not (reader := max(self._readers, key=lambda r: len(r.ahead))).ahead:
            return False
        self._drop_ahead(reader, file := next(reversed(reader.ahead)))
        reader.upcoming[file] = None
        reader.upcoming.move_to_end(file, last=False)
        return True

    def _drop_ahead(self, reader: Reader, file: int) -> None:
        del reader.ahead[file]
        reader.ahead_bytes -= self._window_cost(file)
        self._end_use(file)

    def _use(self, file: int) -> None:
        self._uses[file] += 1
        if self._uses[file] == 1:
            self._busy_bytes += self._window_cost(file)
            self._idle.pop(file, None)

    def _end_use(self, file: int) -> None:
        self._uses[file] -= 1
        if not self._uses[file]:
            del self._uses[file]
            self._busy_bytes -= self._window_cost(file)
            self._awaited.pop(file, None)
            if self._states[file] != _ABSENT and not self.stays[file]:
                self._idle[file] = None
