"""Feeding a rank's batches through DALI, and handing them to torch."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nodestage.errors import NodestageError
from nodestage.trainer.index import SampleIndex
from nodestage.trainer.order import Batch
from nodestage.trainer.pipeline import Preprocessing, build_pipeline, decodes


class Loader:
    """`batches` must not end: DALI reads ahead of what is taken."""

    def __init__(
        self,
        index: SampleIndex,
        batches: Iterator[Batch],
        preprocessing: Preprocessing,
        *,
        seed: int | None,
        most_samples: int,
        threads: int,
        device: torch.device,
    ) -> None:
        """With a `seed` the images are augmented for training; with None they are not."""
        self._index = index
        self._batches = batches
        self._preprocessing = preprocessing
        self._seed = seed
        self._device = device
        self._ahead: collections.deque[Batch] = collections.deque()
        self._pipeline = build_pipeline(
            self._feed,
            preprocessing,
            training=seed is not None,
            most_samples=most_samples,
            threads=threads,
            gpu=device.index if device.type == "cuda" else None,
        )

    def _feed(self) -> Any:
        batch = next(self._batches)
        self._ahead.append(batch)
        encoded = [np.frombuffer(self._index.read(s), np.uint8) for s in batch.samples.tolist()]
        if self._seed is None:
            return encoded
        return encoded, self._preprocessing.draw(self._seed, batch.epoch, batch.samples)

    def take(self) -> tuple[torch.Tensor, torch.Tensor, Batch]:
        """The next images and labels, on the device."""
        try:
            (output,) = self._pipeline.run()
        except (RuntimeError, ValueError):
            self._name_bad_image()
            raise
        batch = self._ahead.popleft()
        # The dynamic executor gives up its output, so DLPack needs no copy and orders the streams.
        images = torch.from_dlpack(output.as_tensor())  # type: ignore[attr-defined]
        labels = torch.from_numpy(self._index.label[batch.samples])
        if self._device.type == "cuda":
            images = images.permute(0, 3, 1, 2)
            labels = labels.pin_memory().to(self._device, non_blocking=True)
        return images, labels, batch

    def _name_bad_image(self) -> None:
        for batch in self._ahead:
            for sample in batch.samples.tolist():
                if not decodes(self._index.read(sample)):
                    raise NodestageError(
                        f"{self._index.name(sample)} is not an image that can be decoded. "
                        "Mend it or remove it in the source."
                    ) from None
