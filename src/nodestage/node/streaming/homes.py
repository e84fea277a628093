"""Which node reads each file from the source and keeps it. Pure, and alike on every node."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Sequence

NO_HOME = -1

# The rest of a node's room is for files that stay, and each of those saves a read in every epoch.
_WINDOW_FRACTION = 0.25
_LEAST_WINDOW_FILES = 18  # the trainer mixes 12 shards, and some more are on their way
_LEAST_FILES_PER_RANK = 3


def window_bytes(room_bytes: int, largest_bytes: int, ranks: int) -> int:
    """Return how much of a node's room is for the files that pass through."""
    files = max(_LEAST_WINDOW_FILES, _LEAST_FILES_PER_RANK * ranks)
    return min(room_bytes, max(int(room_bytes * _WINDOW_FRACTION), files * largest_bytes))


def choose_homes(costs: Sequence[int], readers: Sequence[int], keep: Sequence[float]) -> array[int]:
    """Return each group's home among the `readers`, where node N may keep `keep[N]` bytes.

    A group goes to the reader whose turn it is, and only then to one with room to spare. So a
    little more or less room moves few groups, and the next run finds most where it wants them.
    """
    homes, left = array("i", [NO_HOME]) * len(costs), list(keep)
    # Scattered, so that every stretch of an epoch has its part of the files that stay.
    order = sorted(range(len(costs)), key=lambda group: zlib.crc32(b"%d" % group))
    for group in order:
        if costs[group] <= left[node := readers[group % len(readers)]]:
            homes[group] = node
            left[node] -= costs[group]
    roomy = sorted(readers, key=left.__getitem__)
    for group in order:
        if homes[group] == NO_HOME:
            while roomy and left[roomy[-1]] < costs[group]:
                roomy.pop()
            if roomy:
                homes[group] = roomy[-1]
                left[roomy[-1]] -= costs[group]
    return homes
