"""A rank's training and validation batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from nodestage.protocol.codec import digest
from nodestage.trainer import arrivals
from nodestage.trainer.data.dataset import Data, Split
from nodestage.trainer.data.shard_set import ShardSet
from nodestage.trainer.learner import DeviceBatch
from nodestage.trainer.loader import Loader
from nodestage.trainer.order import Batch, SampleOrder, validation_batches
from nodestage.trainer.preprocessing import Preprocessing, Tuning
from nodestage.trainer.recipe import Position
from nodestage.trainer.shard_feed import ShardFeed
from nodestage.trainer.signature import DataSignature


class Feed:
    """Decides which samples this rank gets, and makes the loaders for them."""

    def __init__(
        self,
        data: Data,
        position: Position,
        preprocessing: Preprocessing,
        tuning: Tuning,
        *,
        batch_size: int,
        seed: int,
        least: int,
        parts: int = 1,
        say: Callable[[str], None] = print,
    ) -> None:
        """Each step's batch is split into `parts`. A training batch has at `least` that size."""
        self._data, self._position = data, position
        self._preprocessing, self._tuning = preprocessing, tuning
        self._least, self._parts, self._say = least, parts, say
        train = data.train
        shares = train.shares if train else ()
        samples = train.samples if train else batch_size
        self._order = SampleOrder(samples, batch_size, seed, shares, position.node if shares else 0)
        self._most_validated = -(-batch_size // (position.world * parts))
        self._validator: Loader | None = None
        order_digest = train.digest if train else None
        if train and isinstance(train.index, ShardSet):
            order_digest = digest([order_digest, self._shard_feed(train.index).mixed])
        self.signature = DataSignature(
            classes=data.classes,
            batch_size=batch_size,
            steps_per_epoch=self._order.steps_per_epoch,
            shares=list(shares),
            samples=order_digest,
            seed=seed,
            image_size=preprocessing.size,
            flip=preprocessing.flip,
            shrink=data.shrink or 0,
        )

    def _shard_feed(self, shards: ShardSet) -> ShardFeed:
        order = self._order
        return ShardFeed(
            shards,
            self._position,
            order.batch_size,
            order.steps_per_epoch,
            order.seed,
            self._least,
            self._parts,
            self._say,
        )

    def _loader(
        self, split: Split, batches: Iterator[Batch], seed: int | None, most_samples: int
    ) -> Loader:
        assert split.index is not None
        return Loader(
            split.index,
            batches,
            self._preprocessing,
            seed=seed,
            most_samples=most_samples,
            tuning=self._tuning,
        )

    def training(self, first_step: int, end_step: int | None = None) -> Loader:
        """Start a loader of the training batches. A stream is not read beyond `end_step`."""
        split, order = self._data.train, self._order
        assert split and split.index
        if isinstance(split.index, ShardSet):
            feed = self._shard_feed(split.index)
            return self._loader(
                split, feed.training(first_step, end_step), order.seed, feed.most_samples
            )
        rank, world = self._among_readers(split)
        batches = order.training(first_step, rank, world, self._least, self._parts)
        if split.stream:
            count = None if end_step is None else (end_step - first_step) * self._parts
            batches = arrivals.of_files(split.stream, split.index, itertools.islice(batches, count))
        most = max(-(-order.most_for_a_rank(world) // self._parts), self._least)
        return self._loader(split, batches, order.seed, most)

    def validation(self) -> Iterator[DeviceBatch]:
        """Yield this rank's part of the validation split. Ranks may differ in their batches."""
        split, most = self._data.val, self._most_validated
        if split is None or split.index is None:
            return
        if isinstance(split.index, ShardSet):
            yield from self._streamed(split, self._shard_feed(split.index).validation(most))
            return
        batches = validation_batches(len(split.index), most, *self._among_readers(split))
        if split.stream and batches:
            yield from self._streamed(
                split, arrivals.of_files(split.stream, split.index, iter(batches))
            )
            return
        # The loader is kept for the next pass only if this one ends, as it cannot be rewound.
        loader, self._validator = self._validator, None
        for _ in batches:
            loader = loader or self._loader(split, itertools.cycle(batches), None, most)
            yield loader.take()
        self._validator = loader

    def _streamed(self, split: Split, batches: arrivals.Arrivals | None) -> Iterator[DeviceBatch]:
        """Validate with a new loader, so that no file is held between passes."""
        loader = self._loader(split, batches, None, self._most_validated) if batches else None
        while loader and (taken := loader.take()).batch.counted:
            yield taken

    def _among_readers(self, split: Split) -> tuple[int, int]:
        """This rank's number among those that read the same samples, and how many they are."""
        at = self._position
        return (at.local_rank, at.local_world) if split.shares else (at.rank, at.world)
