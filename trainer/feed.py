"""A rank's training and validation batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from nodestage.trainer.data.dataset import Data, Split
from nodestage.trainer.learner import Taken
from nodestage.trainer.loader import Loader
from nodestage.trainer.order import Order, validation_batches
from nodestage.trainer.preprocessing import Preprocessing, Tuning
from nodestage.trainer.recipe import Position
from nodestage.trainer.signature import DataSignature


class Feed:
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
        """Each step's batch comes in `parts`, and a training batch has at `least` so many."""
        self._data, self._position = data, position
        self._preprocessing, self._tuning = preprocessing, tuning
        self._least, self._parts = least, parts
        train = data.train
        shares = train.shares if train else ()
        samples = train.samples if train else batch_size
        self._order = Order(samples, batch_size, seed, shares, position.node if shares else 0)
        self._most_validated = -(-batch_size // (position.world * parts))
        self._validator: Loader | None = None
        self.terms = DataSignature(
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

    def validation(self) -> Iterator[Taken]:
        """Over all ranks, each sample once. Ranks may get different numbers of batches."""
        split, most = self._data.val, self._most_validated
        if split is None or split.index is None:
            return
        batches = validation_batches(len(split.index), most, *self._among_readers(split))
        # It is put back only at the end, as one that is left halfway cannot be used again.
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
        """This rank's place among those that read the same samples, and their number."""
        at = self._position
        return (at.local_rank, at.local_world) if split.shares else (at.rank, at.world)
