"""Sharing out an epoch's files among readers. It follows from its arguments alone."""

from __future__ import annotations

import heapq
import random
from collections.abc import Sequence

# The listing is cut into this many stretches, and so many files in a row come from all of them.
# Shards are often written class by class, and a plain shuffle would leave whole classes out.
MIXED = 12


def files_for(
    reader: int, sizes: Sequence[int], weights: Sequence[int], seed: int | None, epoch: int
) -> list[int]:
    """Return a reader's files in order. Each reader gets bytes in proportion to its weight.

    With no `seed`, they are in the listing's order.
    """
    # Of all its methods, only `random` is promised to give the same in every Python.
    draw = random.Random(f"{seed} {epoch}").random if seed is not None else lambda: 0.0
    count = 1 if seed is None else min(MIXED, len(sizes))
    stretches = [
        range(len(sizes) * n // count, len(sizes) * (n + 1) // count) for n in range(count)
    ]
    loads = sorted((0.0, draw(), each) for each in range(len(weights)))
    places = []
    for stretch in sorted(stretches, key=lambda _: draw()):
        own = []
        for file in sorted(stretch, key=lambda _: draw()):
            load, tie, taker = loads[0]
            heapq.heapreplace(loads, (load + max(sizes[file], 1) / weights[taker], tie, taker))
            own += [file] * (taker == reader)
        phase = [draw() for _ in weights][reader]
        places += [((n + phase) / len(own), file) for n, file in enumerate(own)]
    return [file for _, file in sorted(places)]
