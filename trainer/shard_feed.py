"""A rank's batches of a split that is streamed as shards."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from nodestage.errors import NodestageError
from nodestage.streaming.connection import Connection
from nodestage.streaming.dealing import MIXED, files_for
from nodestage.trainer.arrivals import Arrivals, HeldBatch
from nodestage.trainer.data.shard_set import ShardSet
from nodestage.trainer.order import Batch, Ints
from nodestage.trainer.recipe import Position
from nodestage.trainer.shard_order import EpochOfShards, sample_ids, shards_mixed, shuffle

_ANNOUNCED = 32  # shards, of which the agent brings in as many as its window allows
_LARGEST_BATCH = 4  # times the usual one
_SHAPES = 16  # a batch is padded to a multiple of this part of the usual one


@dataclass(frozen=True)
class ShardFeed:
    shards: ShardSet
    position: Position
    batch_size: int
    steps_per_epoch: int
    seed: int
    least: int
    parts: int
    say: Callable[[str], None]

    @functools.cached_property
    def mixed(self) -> int:
        placement, sizes, ranks = self.shards.files.placement, self.shards.sizes, self.shards.ranks
        per_step = len(sizes) * max(ranks) / sum(ranks) / self.steps_per_epoch
        return shards_mixed(placement.window_bytes if placement else None, max(sizes), per_step)

    @property
    def _usual(self) -> int:
        return -(-self.batch_size // (self.position.world * self.parts))

    @property
    def most_samples(self) -> int:
        return _LARGEST_BATCH * self._usual + 2 * self.mixed + self.least

    def training(self, first_step: int, end_step: int | None) -> Arrivals:
        return Arrivals(self.shards.files, functools.partial(self._training, first_step, end_step))

    def _epoch(self, epoch: int) -> EpochOfShards:
        return EpochOfShards(
            self.shards.sizes,
            self.shards.ranks,
            self.position.node,
            mixed=self.mixed,
            steps=self.steps_per_epoch,
            seed=self.seed,
            epoch=epoch,
        )

    def _training(
        self, first_step: int, end_step: int | None, connection: Connection
    ) -> Iterator[HeldBatch]:
        shards, per_epoch, plan_of = (
            self.shards,
            self.steps_per_epoch,
            functools.lru_cache(2)(self._epoch),
        )
        is_judged, announced = self.position.rank > 0, 0
        shuffled: dict[int, tuple[Ints, float]] = {}
        for step in itertools.islice(itertools.count(), first_step, end_step):
            epoch, within = divmod(step, per_epoch)
            plan = plan_of(epoch)
            if not within:
                shuffled, announced = {}, announced and announced - len(plan_of(epoch - 1).shards)
            opened = plan.places(within).stop
            upcoming: list[int] = []
            if announced < opened + _ANNOUNCED // 2:
                is_last = end_step is not None and (epoch + 1) * per_epoch >= end_step
                order = plan.shards + ([] if is_last else plan_of(epoch + 1).shards)
                upcoming = order[max(announced, opened) : opened + _ANNOUNCED]
                announced = min(opened + _ANNOUNCED, len(order))
            stretches = plan.stretches(within)
            in_use = [each.shard for each in stretches]
            files = shards.open(connection, in_use, upcoming)
            shuffled = {
                s: shuffled.get(s) or shuffle(sample_ids(s, shards.count(s)), self.seed, epoch)
                for s in in_use
            }
            if not is_judged and len(in_use) >= min(self.mixed, len(plan.shards)):
                is_judged = True
                self._judge_mixing(in_use)
            whole = np.concatenate([each.rows(*shuffled[each.shard]) for each in stretches])
            spare = whole[::-1] if len(whole) else shuffled[in_use[0]][0]
            own = whole[self.position.local_rank :: self.position.local_world]
            for part in range(self.parts):
                batch = self._padded(epoch, own[part :: self.parts], spare, in_use)
                yield HeldBatch(batch, files if part == self.parts - 1 else [])

    def _padded(self, epoch: int, own: Ints, spare: Ints, in_use: list[int]) -> Batch:
        """Pad a batch to one of few sizes, as cuDNN and `torch.compile` prepare for each anew."""
        grain = max(self._usual // _SHAPES, 1)
        size = max(-(-len(own) // grain) * grain, self.least)
        if size > self.most_samples:
            densest = self.shards.path(max(in_use, key=self.shards.density))
            raise NodestageError(
                f"A step would take {len(own):,} samples on one rank, for the usual "
                f"{self._usual:,}: shards such as {densest} hold far more samples for their size "
                "than the others. Mix the samples when you write the shards, or use another "
                "`placement`."
            )
        samples = np.concatenate([own, np.resize(spare, size - len(own))])
        return Batch(epoch, samples, len(own), self.batch_size)

    def _judge_mixing(self, in_use: list[int]) -> None:
        each = [self.shards.classes_in(shard) for shard in in_use]
        seen, total = len(set().union(*each)), len(self.shards.classes.names)
        is_sorted = len(each) == 1 or seen > 1.5 * max(map(len, each))
        if is_sorted and seen < min(total, self.batch_size) / 2:
            self.say(
                f"warning: the {len(in_use)} shard(s) that a node mixes hold {seen:,} of {total:,} "
                "classes, which costs accuracy. Shuffle the samples when you write the shards"
                + ", or give the stream more room"
                * (self.mixed < MIXED)
            )

    def validation(self, most: int) -> Arrivals | None:
        """Each rank reads whole shards by itself. None if it gets none."""
        rank, world = self.position.rank, self.position.world
        own = files_for(rank, self.shards.sizes, [1] * world, None, 0)

        def make(connection: Connection) -> Iterator[HeldBatch]:
            for at, shard in enumerate(own):
                files = self.shards.open(connection, [shard], () if at else own[1:])
                ids = sample_ids(shard, self.shards.count(shard))
                for start in range(0, len(ids), most):
                    some = ids[start : start + most]
                    is_last = start + most >= len(ids)
                    yield HeldBatch(Batch(0, some, len(some), len(some)), files * is_last)

        return Arrivals(self.shards.files, make) if own else None
