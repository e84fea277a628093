"""Feeding a rank's batches through DALI, and handing them to torch."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from nodestage.errors import NodestageError
from nodestage.trainer.data.check import diagnose
from nodestage.trainer.data.index import SampleIndex
from nodestage.trainer.order import Batch
from nodestage.trainer.pipeline import Decoder, build_pipeline
from nodestage.trainer.preprocessing import Preprocessing, Tuning
from nodestage.trainer.reader import Read, Reader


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
        tuning: Tuning,
    ) -> None:
        """With a `seed` the images are augmented for training; with None they are not."""
        self._index = index
        self._gpu = tuning.gpu
        self._reader = reader = Reader(index, batches)
        self._fed = fed = collections.deque[tuple[Read, Any]]()

        def feed() -> Any:
            read = reader.take()
            batch = read.batch
            drawn = None if seed is None else preprocessing.draw(seed, batch.epoch, batch.samples)
            fed.append((read, drawn))
            return read.images if drawn is None else (read.images, drawn)

        self._pipeline = build_pipeline(
            feed, preprocessing, training=seed is not None, most_samples=most_samples, tuning=tuning
        )
        weakref.finalize(self, _stop, self._pipeline, fed)

    def take(self) -> tuple[torch.Tensor, torch.Tensor, Batch]:
        """The next images and labels, on the device."""
        try:
            (output,) = self._pipeline.run()
        except (RuntimeError, ValueError):
            self._name_bad_image()
            raise
        read, _ = self._fed.popleft()
        batch = read.batch
        self._reader.give_back(read)  # given no stream, `run` has waited for the GPU's part too
        # The dynamic executor gives up its output, so DLPack needs no copy and orders the streams.
        images = torch.from_dlpack(output.as_tensor())  # type: ignore[attr-defined]
        labels = torch.from_numpy(self._index.labels(batch.samples))
        if self._gpu is not None:
            images = images.permute(0, 3, 1, 2)
            labels = labels.pin_memory().to(images.device, non_blocking=True)
        return images, labels, batch

    def _name_bad_image(self) -> None:
        decoder = Decoder()
        for read, _ in self._fed:
            for sample, image in zip(read.batch.samples.tolist(), read.images, strict=True):
                if not decoder.decodes([image.tobytes()]):
                    raise NodestageError(
                        f"{self._index.name(sample)} is {diagnose(image.tobytes())}. Mend or "
                        "remove it in the source, or set `train.check_images: decode` and "
                        "`train.bad_images: skip`."
                    ) from None


def _stop(pipeline: Any, fed: object) -> None:
    """DALI's threads must be done with the batches in `fed` before their memory is freed."""
    getattr(pipeline, "_shutdown", lambda: None)()
