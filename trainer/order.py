"""Decides which samples a rank sees in a step, and the random numbers that augment them.

Both follow from (seed, epoch, sample) alone. The step number is therefore the loader's whole
state, and it holds for any number of ranks.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_MASK = 2**64 - 1
_HASHED_AT_ONCE = 1 << 16
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash with SplitMix64. NumPy's generators may change between versions; this cannot."""
    x = x + _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@functools.lru_cache(16)
def _keys(seed: int, epoch: int, streams: range) -> NDArray[np.uint64]:
    key = _mix(_mix(np.array([seed & _MASK], np.uint64)) ^ np.uint64(epoch & _MASK))
    return _mix(key ^ np.array([[stream & _MASK] for stream in streams], np.uint64))


def _hashes(seed: int, epoch: int, streams: range, samples: Ints) -> NDArray[np.uint64]:
    """A row of hashes for each independent stream, with one column per sample."""
    return _mix(_keys(seed, epoch, streams) + samples.astype(np.uint64) * _GOLDEN)


def uniforms(seed: int, epoch: int, samples: Ints, count: int) -> NDArray[np.float64]:
    """Return `count` rows of numbers in [0, 1), with one column per sample."""
    return (_hashes(seed, epoch, range(1, 1 + count), samples) >> np.uint64(11)) / 2.0**53


def even_slice(size: int, rank: int, world: int) -> slice:
    """A rank's part of `size` things. The parts differ by at most one, and may be empty."""
    base, extra = divmod(size, world)
    start = rank * base + min(rank, extra)
    return slice(start, start + base + (rank < extra))


@dataclass(frozen=True)
class Batch:
    epoch: int
    samples: Ints
    counted: int  # how many count towards the loss; the rest are padding
    global_size: int  # the counted samples of this step, over all ranks


@dataclass(frozen=True)
class SampleOrder:
    """The shuffled order of the training samples, cut into steps.

    With `shares`, the nodes hold that many samples each, and this is the order on `node`.
    Every step then takes from each node in proportion, so all run out in the same step.
    """

    samples: int
    batch_size: int
    seed: int
    shares: tuple[int, ...] = ()
    node: int = 0

    def most_for_a_rank(self, world: int) -> int:
        """The largest batch that one of `world` ranks can get."""
        held = self.shares[self.node] if self.shares else self.samples
        return -(-min(-(-held * self.batch_size // self.samples), self.batch_size) // world)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // self.batch_size)

    def _bounds(self, step: int) -> tuple[int, int]:
        """Where a step begins and ends in its epoch's order.

        Every sample is used. The last two steps even out a remainder under half a batch, which
        would otherwise disturb the weights and the batch statistics just before validation.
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
        stream, keys = range(-self.node, 1 - self.node), np.empty(count, np.uint64)
        for first in range(0, count, _HASHED_AT_ONCE):
            samples = np.arange(first, min(first + _HASHED_AT_ONCE, count))
            keys[first : first + _HASHED_AT_ONCE] = _hashes(self.seed, epoch, stream, samples)[0]
        # No two keys are equal, as the hash is one to one, so any way of sorting gives one order.
        ranking = np.argsort(keys)
        del keys
        return ranking.astype(np.uint32)

    def training(
        self, first_step: int, rank: int, world: int, least: int, parts: int = 1
    ) -> Iterator[Batch]:
        """Yield a rank's batches from that step on, without end, and `parts` of them a step.

        With shares, `rank` and `world` count within this node.
        """
        shares = np.array(self.shares or [self.samples])
        epoch, step = divmod(first_step, self.steps_per_epoch)
        while True:
            shuffled = self._shuffled(epoch, int(shares[self.node]))
            for step in range(step, self.steps_per_epoch):  # noqa: B020
                starts, ends = (shares * bound // self.samples for bound in self._bounds(step))
                whole = shuffled[starts[self.node] : ends[self.node]]
                ranks = whole[even_slice(len(whole), rank, world)]
                spare = whole[::-1] if len(whole) else shuffled[:least]
                for part in range(parts):
                    own = ranks[even_slice(len(ranks), part, parts)]
                    padding = np.resize(spare, max(0, least - len(own)))
                    samples = np.concatenate([own, padding]).astype(np.int64)
                    yield Batch(epoch, samples, len(own), int((ends - starts).sum()))
            epoch, step = epoch + 1, 0


def validation_batches(samples: int, most: int, rank: int, world: int) -> list[Batch]:
    """A rank's validation batches. Each sample goes to one rank, and a rank may get none."""
    own = np.arange(samples)[even_slice(samples, rank, world)]
    slices = [own[start : start + most] for start in range(0, len(own), most)]
    return [Batch(0, each, len(each), len(each)) for each in slices]
