"""The part of a rank's output that goes to the journal, and from there to Prefect."""

from __future__ import annotations

import collections
import time

from nodestage.node.journal import Journal
from nodestage.protocol.events import RankOutput

# For all ranks together. Rank 0 gets more than the others, as most scripts print from it.
_LINES_PER_S, _BURST_LINES = 100.0, 2000
_FIRST_RANK_SHARE = 0.25
_LEAST_BURST_LINES = 100  # a traceback fits
_LONGEST_LINE = 2000
_LAST_LINES = 10


class LogFeed:
    """Passes on one rank's lines at a bounded rate, and says how many it left out."""

    def __init__(self, journal: Journal, rank: int, ranks: int) -> None:
        share = max(1 / ranks, _FIRST_RANK_SHARE if rank == 0 else 0)
        self._journal = journal
        self._rank = rank
        self._per_s = _LINES_PER_S * share
        self._allowance = self._burst = max(_BURST_LINES * share, _LEAST_BURST_LINES)
        self._filled_at = time.monotonic()
        self._left_out = 0
        self._last: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)

    def add(self, lines: list[str]) -> None:
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._filled_at) * self._per_s, self._burst)
        self._filled_at = now
        # After a cut, lines come in runs that make sense, and not one at a time.
        allowed = (
            0 if self._left_out and self._allowance < 2 * self._per_s else int(self._allowance)
        )
        if shown := lines[:allowed]:
            self._allowance -= len(shown)
            self._emit(shown)
        self._left_out += len(lines[allowed:])
        self._last.extend(lines[allowed:])

    def close(self) -> None:
        """Show the last lines, even if the allowance is used up."""
        if last := list(self._last):
            self._left_out -= len(last)
            self._emit(last)

    def _emit(self, lines: list[str]) -> None:
        gap = [f"[{self._left_out:,} lines are only in the log file]"] if self._left_out else []
        cut = [line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}…" for line in lines]
        self._journal.emit(RankOutput(self._rank, gap + cut))
        self._left_out = 0
        self._last.clear()
