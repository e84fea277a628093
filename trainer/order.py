"""Which samples a rank sees in a step, and how each is augmented.

Both follow from (seed, epoch, sample) alone. The step number is therefore the loader's whole
state, and it holds for any number of ranks.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nodestage.trainer.data.index import Ints

_MASK = 2**64 - 1
_HASHED_AT_ONCE = 1 << 16
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64. NumPy's generators may change between versions; this cannot."""
    x = x + _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _hashes(seed: int, epoch: int, stream: int, samples: Ints) -> NDArray[np.uint64]:
    key = np.zeros(1, np.uint64)
    for part in (seed, epoch, stream):
        key = _mix(key ^ np.uint64(part & _MASK))
    return _mix(key + samples.astype(np.uint64) * _GOLDEN)


def uniforms(seed: int, epoch: int, samples: Ints, count: int) -> NDArray[np.float64]:
    """`count` rows of numbers in [0, 1), with one column per sample."""
    rows = [_hashes(seed, epoch, 1 + row, samples) >> np.uint64(11) for row in range(count)]
    return np.stack(rows) / 2.0**53


def share(size: int, rank: int, world: int) -> slice:
    """A rank's part of `size` things. The parts differ by at most one, and may be empty."""
    base, extra = divmod(size, world)
    start = rank * base + min(rank, extra)
    return slice(start, start + base + (rank < extra))


@dataclass(frozen=True)
class Batch:
    epoch: int
    samples: Ints
    counted: int  # the first so many count; the rest only make up a least size
    global_size: int


@dataclass(frozen=True)
class Order:
    """With `shares`, the nodes hold that many samples each, and this is the order on `node`.

    Every step then takes from each node in proportion, so all run out in the same step.
    """

    samples: int
    batch_size: int
    seed: int
    shares: tuple[int, ...] = ()
    node: int = 0

    def most_for_a_rank(self, world: int) -> int:
        held = self.shares[self.node] if self.shares else self.samples
        return -(-min(-(-held * self.batch_size // self.samples), self.batch_size) // world)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // self.batch_size)

    def _bounds(self, step: int) -> tuple[int, int]:
        """Every sample is used. The last two steps even out a remainder under half a batch,
        which would otherwise jolt the weights and the batch statistics just before validation.
        """
        start, last = step * self.batch_size, self.steps_per_epoch - 1
        remainder = self.samples - last * self.batch_size
        if last and 2 * remainder < self.batch_size and step >= last - 1:
            middle = self.samples - (self.batch_size + remainder) // 2
            return (start, middle) if step < last else (middle, self.samples)
        return start, min(start + self.batch_size, self.samples)

    def _shuffled(self, epoch: int, count: int) -> NDArray[np.uint32]:
        # Shares hold their classes at the same places, so one order for all nodes would give
        # them all the same classes in each step.
        stream, keys = -self.node, np.empty(count, np.uint64)
        for first in range(0, count, _HASHED_AT_ONCE):
            samples = np.arange(first, min(first + _HASHED_AT_ONCE, count))
            keys[first : first + _HASHED_AT_ONCE] = _hashes(self.seed, epoch, stream, samples)
        # No two keys are equal, as the hash is one to one, so any way of sorting gives one order.
        ranking = np.argsort(keys)
        del keys
        return ranking.astype(np.uint32)

    def training(
        self, first_step: int, rank: int, world: int, least: int, parts: int = 1
    ) -> Iterator[Batch]:
        """A rank's batches from that step on, without end, and `parts` of them a step.

        With shares, `rank` and `world` count within this node.
        """
        shares = np.array(self.shares or [self.samples])
        epoch, step = divmod(first_step, self.steps_per_epoch)
        while True:
            shuffled = self._shuffled(epoch, int(shares[self.node]))
            for step in range(step, self.steps_per_epoch):  # noqa: B020
                starts, ends = (shares * bound // self.samples for bound in self._bounds(step))
                whole = shuffled[starts[self.node] : ends[self.node]]
                ranks = whole[share(len(whole), rank, world)]
                spare = whole[::-1] if len(whole) else shuffled[:least]
                for part in range(parts):
                    own = ranks[share(len(ranks), part, parts)]
                    filler = np.resize(spare, max(0, least - len(own)))
                    samples = np.concatenate([own, filler]).astype(np.int64)
                    yield Batch(epoch, samples, len(own), int((ends - starts).sum()))
            epoch, step = epoch + 1, 0


def validation_batches(samples: int, most: int, rank: int, world: int) -> list[Batch]:
    """Over all ranks, each sample exactly once. A rank may get none."""
    own = np.arange(samples)[share(samples, rank, world)]
    chunks = [own[start : start + most] for start in range(0, len(own), most)]
    return [Batch(0, chunk, len(chunk), len(chunk)) for chunk in chunks]
