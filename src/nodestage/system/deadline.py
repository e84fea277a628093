"""Time limits, and the waits that they bound."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")
Clock = Callable[[], float]

_SHORTEST_PAUSE_S = 0.01
_LONGEST_TICK_S = 2.0


class Deadline:
    """A time limit that starts now. The default limit never expires."""

    def __init__(self, limit_s: float = math.inf, clock: Clock = time.monotonic) -> None:
        self.limit_s = limit_s
        self._clock = clock
        self._began = clock()
        self._marker: object = None

    @property
    def elapsed_s(self) -> float:
        return self._clock() - self._began

    @property
    def remaining_s(self) -> float:
        return max(self.limit_s - self.elapsed_s, 0.0)

    @property
    def expired(self) -> bool:
        return self.elapsed_s > self.limit_s

    def restart(self) -> None:
        self._began = self._clock()

    def restart_on_progress(self, marker: object) -> bool:
        """Restart if `marker` differs from the last one given, and return whether it did."""
        if changed := marker != self._marker:
            self._marker = marker
            self.restart()
        return changed

    def polls(
        self, longest_pause_s: float = 0.2, stop: threading.Event | None = None
    ) -> Iterator[None]:
        """Yield at once, and then after each pause, until the limit expires or `stop` is set.

        A pause is a tenth of the time waited so far: a short wait ends promptly, and a long one
        costs little. After the last pause there is always one more look, so a process that was
        suspended past its limit does not give up on something that has happened meanwhile.
        """
        stop = stop or threading.Event()
        while True:
            expired = self.expired
            yield
            if expired and self.expired:  # the caller may have restarted it
                return
            pause_s = _SHORTEST_PAUSE_S + self.elapsed_s / 10
            if stop.wait(min(pause_s, longest_pause_s, self.remaining_s)):
                return

    def wait_for(
        self,
        condition: Callable[[], T],
        longest_pause_s: float = 0.2,
        stop: threading.Event | None = None,
    ) -> T | None:
        """Return the first true value of `condition`, or None if the wait ends without one."""
        return next(filter(None, (condition() for _ in self.polls(longest_pause_s, stop))), None)


class Interval:
    """Tells when work that is repeated every `period_s` is due."""

    def __init__(
        self, period_s: float, *, at_once: bool = True, clock: Clock = time.monotonic
    ) -> None:
        self.period_s = period_s
        self._clock = clock
        self._last = -math.inf if at_once else clock()

    def due(self) -> bool:
        """Return true at most once in each period."""
        now = self._clock()
        if due := now - self._last >= self.period_s:
            self._last = now
        return due


class AwakeClock:
    """A clock that stands still while this process does, as in a suspended job.

    It has to be read at least every two seconds: a longer gap counts as a suspension.
    """

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._read_at = clock()
        self._awake_s = 0.0

    def __call__(self) -> float:
        now = self._clock()
        self._awake_s += min(now - self._read_at, _LONGEST_TICK_S)
        self._read_at = now
        return self._awake_s
