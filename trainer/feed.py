"""A rank's training and validation batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from nodestage.trainer.data.dataset import Data, Split
from nodestage.trainer.learner import DeviceBatch
from nodestage.trainer.loader import Loader
from nodestage.trainer.order import SampleOrder, validation_batches
from nodestage.trainer.preprocessing import Preprocessing, Tuning
from nodestage.trainer.recipe import Position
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
    ) -> None:
        """Each step's batch is split into `parts`. A training batch has at `least` that size."""
        self._data, self._position = data, position
        self._preprocessing, self._tuning = preprocessing, tuning
        self._least, self._parts = least, parts
        train = data.train
        shares = train.shares if train else ()
        samples = train.samples if train else batch_size
        self._order = SampleOrder(samples, batch_size, seed, shares, position.node if shares else 0)
        self._most_validated = -(-batch_size // (position.world * parts))
        self._validator: Loader | None = None
        self.signature = DataSignature(
            classes=data.classes,
            batch_size=batch_size,
            steps_per_epoch=self._order.steps_per_epoch,
            shares=list(shares),
            samples=train.digest if train else None,
            seed=seed,
            image_size=preprocessing.size,
            flip=preprocessing.flip,
            shrink=data.shrink or 0,
        )

    def training(self, first_step: int) -> Loader:
        """Start a loader of the training batches from that step on."""
        split, order = self._data.train, self._order
        assert split and split.index
        rank, world = self._among_readers(split)
        return Loader(
            split.index,
            order.training(first_step, rank, world, self._least, self._parts),
            self._preprocessing,
            seed=order.seed,
            most_samples=max(-(-order.most_for_a_rank(world) // self._parts), self._least),
            tuning=self._tuning,
        )

    def validation(self) -> Iterator[DeviceBatch]:
        """Yield this rank's part of the validation split. Ranks may differ in their batches."""
        split, most = self._data.val, self._most_validated
        if split is None or split.index is None:
            return
        batches = validation_batches(len(split.index), most, *self._among_readers(split))
        # The loader is kept for the next pass only if this one ends, as it cannot be rewound.
        loader, self._validator = self._validator, None
        for _ in batches:
            loader = loader or Loader(
                split.index,
                itertools.cycle(batches),
                self._preprocessing,
                seed=None,
                most_samples=most,
                tuning=self._tuning,
            )
            yield loader.take()
        self._validator = loader

    def _among_readers(self, split: Split) -> tuple[int, int]:
        """This rank's number among those that read the same samples, and how many they are."""
        at = self._position
        return (at.local_rank, at.local_world) if split.shares else (at.rank, at.world)
