"""Who reads what from the source, and who takes from whom. Pure, and alike on every node."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

# More readers would add requests at the source, and no speed that it could give.
MOST_READERS = 32


def upstreams(node: int, count: int) -> list[int]:
    """Return the nodes 1, 2, 4… places back. A part reaches all in log2(count) hops."""
    return [(node - 2**power) % count for power in range((count - 1).bit_length())]


def choose_readers(able: Sequence[int], units: int, requests: int | None) -> list[int]:
    """Choose who reads the source, spread out so that no node is far from all of them."""
    count = min(len(able), units, MOST_READERS, requests or MOST_READERS)
    return [able[number * len(able) // count] for number in range(count)]


@dataclass(frozen=True)
class Roles:
    count: int
    seeds: Sequence[int]  # they hold the whole dataset already
    readers: Sequence[int]
    read_early: int = 0  # the first node has read so many units, from the first on

    def source_of(self, unit: int, excluded: Container[int]) -> int:
        """Return the node that is responsible for a unit, when some have been given up."""
        if unit < self.read_early and 0 not in excluded:
            return 0
        for group in (self.seeds, self.readers, range(self.count)):
            if group and group[unit % len(group)] not in excluded:
                return group[unit % len(group)]
            if left := [node for node in group if node not in excluded]:
                return left[unit // len(group) % len(left)]
        raise AssertionError("a node never gives up on itself")
