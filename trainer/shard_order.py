"""Decides which of a node's shards each step reads, and how much of each. It does no IO.

The shards open one after another, and each stays open until `mixed` more have. A step takes from
all open shards in proportion. Steps are measured in bytes, which the listing gives. So every node
takes the same steps, and a resume needs no shard but the open ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nodestage.streaming.dealing import MIXED, files_for
from nodestage.trainer.order import Ints, uniforms

_STEPS_HELD = 6  # whose batches are ready or being read, and whose shards are held meanwhile


def shards_mixed(window_bytes: int | None, largest_bytes: int, per_step: float) -> int:
    """How many shards may be open. There are few choices, so that a resume gets the same.

    A node finishes `per_step` shards in a step.
    """
    if window_bytes is None:
        return MIXED
    fit = window_bytes // largest_bytes - _STEPS_HELD * per_step - 2  # and two are on their way
    return next((count for count in (MIXED, 8, 4, 2) if count <= fit), 1)


class Stretch(NamedTuple):
    """What a step takes from a shard, as fractions of its shuffled samples."""

    shard: int
    start: float
    end: float

    def rows(self, shuffled: Ints, phase: float) -> Ints:
        """`phase` is the shard's own, from 0 to 1, so that not all round up in the same step."""
        count = len(shuffled)
        return shuffled[int(count * self.start + phase) : int(count * self.end + phase)]


class EpochOfShards:
    """One node's epoch."""

    def __init__(
        self,
        sizes: Sequence[int],
        ranks: Sequence[int],
        node: int,
        *,
        mixed: int,
        steps: int,
        seed: int,
        epoch: int,
    ) -> None:
        self.shards = files_for(node, sizes, ranks, seed, epoch)
        self._mixed = mixed
        # The last ones close together, so that the epoch does not end on a single shard.
        self._end = len(self.shards) + mixed // 4
        rates = np.zeros(self._end)
        for opens, shard in enumerate(self.shards):
            rates[opens : self._closes(opens)] += sizes[shard] / (self._closes(opens) - opens)
        done = np.concatenate([[0], np.cumsum(rates)])
        self._times = np.interp(np.linspace(0, done[-1], steps + 1), done, np.arange(len(done)))
        self._times[-1] = self._end

    def _closes(self, opens: int) -> int:
        return min(opens + self._mixed, self._end)

    def places(self, step: int) -> range:
        """The places in `shards` of those that are open in this step."""
        start, end = self._times[step : step + 2]
        return range(max(int(start) - self._mixed + 1, 0), min(int(np.ceil(end)), len(self.shards)))

    def stretches(self, step: int) -> list[Stretch]:
        times = self._times[step : step + 2].tolist()
        return [
            Stretch(
                self.shards[at],
                *(min(max((t - at) / (self._closes(at) - at), 0), 1) for t in times),
            )
            for at in self.places(step)
        ]


def sample_ids(shard: int, count: int) -> Ints:
    """Number a shard's samples, apart from those of any other."""
    return np.arange(count, dtype=np.int64) + (shard << 32)


def shuffle(ids: Ints, seed: int, epoch: int) -> tuple[Ints, float]:
    """Return a shard's samples in this epoch's order, and its phase."""
    # Another seed than the crops', which are drawn from the same numbers.
    (keys,) = uniforms(~seed, epoch, ids, 1)
    return ids[np.argsort(keys, kind="stable")], float(keys[0])
