"""Finding how many requests a store should have under way.

More connections help until the link, the server or this machine is full, and then each one only
gets slower. So the limit is twice the number that would carry the present rate if each were as
fast as they have been at their best. It doubles while that helps, and settles a little past there.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass

from nodestage.system.deadline import Clock, Deadline

_FEWEST, _FEWEST_THROTTLED = 8, 2
_FEWEST_SMALL = 32  # each small request is mostly waiting, even on a store next door
_PER_SECOND_OF_LATENCY = 1000  # a store that is 100 ms away starts at 100
_GAIN, _SHRINK = 2.0, 0.75
_SHORTEST_ROUND_S = 0.05
_SMALL_REQUEST_BYTES = 1 << 20


@dataclass
class _Round:
    """What has moved since the limit was last set."""

    since: Deadline
    events: int = 0
    requests: int = 0
    size_bytes: int = 0
    busy_s: float = 0.0  # summed over the connections

    @property
    def is_of_small_requests(self) -> bool:
        return self.size_bytes < self.requests * _SMALL_REQUEST_BYTES


class Concurrency:
    def __init__(self, most: int, *, adapts: bool = True, clock: Clock = time.monotonic) -> None:
        self.most = most
        self.for_latency = 0  # as many as the store's distance alone calls for
        self.throttled = False  # the server has said that it gets too many requests
        self.pause = Deadline(0, clock)  # that it has asked for
        self._adapts = adapts
        self._clock = clock
        self._wanted = 0.0
        self._latency_s = float("inf")
        self._best_bytes_per_s = self._best_requests_per_s = 0.0  # of one connection
        self._round = _Round(Deadline(clock=clock))
        self._in_use = self._users = 0
        self._freed = threading.Condition(threading.Lock())

    @property
    def limit(self) -> int:
        wanted = max(_FEWEST, self.for_latency, round(self._wanted))
        return min(self.most, wanted) if self._adapts else self.most

    @property
    def share(self) -> int:
        """The part of the limit for each of the transfers that go on side by side."""
        return -(-self.limit // max(self._users, 1))

    def allow(self, most: int) -> None:
        """Raise the ceiling to what a job asks for."""
        if not self.throttled:
            self.most = max(self.most, most)

    def add_user(self, change: int) -> None:
        with self._freed:
            self._users += change

    @contextlib.contextmanager
    def slots(self, count: int = 1) -> Generator[None]:
        """Wait until so many more requests may be under way. A lone caller never waits."""
        with self._freed:
            while self._in_use and self._in_use + count > self.limit:
                self._freed.wait(1.0)  # one that needs many may have been woken in our place
            if not self._in_use:
                self._round = _Round(Deadline(clock=self._clock))
            self._in_use += count
        try:
            yield
        finally:
            with self._freed:
                self._in_use -= count
                self._freed.notify(count)

    def answered_after(self, seconds: float) -> None:
        """Note how long the store took to begin an answer."""
        if self._adapts and seconds < self._latency_s:
            self._latency_s = seconds
            self.for_latency = round(seconds * _PER_SECOND_OF_LATENCY)

    def moved(self, size_bytes: int, busy_s: float, requests: int = 0) -> None:
        """Note some bytes, the time that their connections took, and the requests that ended."""
        if not self._adapts:
            return
        with self._freed:
            round_, before = self._round, self.limit
            round_.events += 1
            round_.requests += requests
            round_.size_bytes += size_bytes
            round_.busy_s += busy_s
            if round_.events >= before and round_.since.elapsed_s >= _SHORTEST_ROUND_S:
                fewest = _FEWEST_SMALL if round_.is_of_small_requests else 0
                self._wanted = max(self._needed(round_) * _GAIN, before * _SHRINK, fewest)
                self._round = _Round(Deadline(clock=self._clock))
                self._freed.notify(max(self.limit - before, 0))

    def _needed(self, round_: _Round) -> float:
        """Return how many connections at their best would have done the round's work."""
        bytes_per_s = round_.size_bytes / round_.busy_s
        self._best_bytes_per_s = max(self._best_bytes_per_s, bytes_per_s)
        efficiency = bytes_per_s / (self._best_bytes_per_s or 1)
        if round_.is_of_small_requests:
            requests_per_s = round_.requests / round_.busy_s
            self._best_requests_per_s = max(self._best_requests_per_s, requests_per_s)
            efficiency = max(efficiency, requests_per_s / self._best_requests_per_s)
        return min(round_.busy_s / round_.since.elapsed_s, self.limit) * efficiency

    def throttle(self, wait_s: float) -> None:
        """Make no request for so long, and then half as many at once."""
        with self._freed:
            if not self.pause.remaining_s:  # or else it is the same refusal, of another request
                self.most = min(self.most, max(self.limit // 2, _FEWEST_THROTTLED))
            self.throttled = True
            self.pause = Deadline(max(wait_s, self.pause.remaining_s), self._clock)


@functools.cache
def concurrency_of(host: str, most: int) -> Concurrency:
    """Return what all of this process's transfers to and from one host share."""
    return Concurrency(most)
