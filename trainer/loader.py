"""Feeds a rank's batches through DALI, and hands them to torch."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nodestage.errors import NodestageError
from nodestage.trainer.crops import random_crops
from nodestage.trainer.data.check import diagnose
from nodestage.trainer.data.index import SampleIndex
from nodestage.trainer.data.shard_set import ShardSet
from nodestage.trainer.learner import DeviceBatch
from nodestage.trainer.order import Batch
from nodestage.trainer.pipeline import Decoder, HeaderParser, as_batch, build_pipeline
from nodestage.trainer.preprocessing import Preprocessing, Tuning
from nodestage.trainer.reader import EncodedBatch, Reader

_SAMPLES_FOR_HINT = 512


class Loader:
    """Turns batches of sample numbers into images and labels on the device."""

    def __init__(
        self,
        index: SampleIndex | ShardSet,
        batches: Iterator[Batch],
        preprocessing: Preprocessing,
        *,
        seed: int | None,
        most_samples: int,
        tuning: Tuning,
    ) -> None:
        """With a `seed` the images are augmented for training; with None they are not.

        `batches` must not end, because DALI reads ahead of what is taken.
        """
        self._index, self._gpu = index, tuning.gpu
        self._reader = reader = Reader(index, batches)
        whole = index if isinstance(index, SampleIndex) and not reader.arrivals else None
        # Each batch that DALI is working on, with the inputs whose memory it borrows.
        self._in_flight = in_flight = collections.deque[tuple[EncodedBatch, list[Any]]]()
        headers = None if seed is None else HeaderParser(most_samples)

        def next_inputs() -> list[Any]:
            encoded = reader.take()
            inputs: list[Any] = []
            in_flight.append((encoded, inputs))  # first, so that a bad image can be named
            inputs.append(as_batch(encoded.images))
            if headers and seed is not None:
                inputs += random_crops(preprocessing, seed, encoded.batch, headers.sizes(inputs[0]))
            return inputs

        self._pipeline = build_pipeline(
            next_inputs,
            preprocessing,
            training=seed is not None,
            most_samples=most_samples,
            tuning=tuning,
            size_hint=largest_size(whole) if whole and tuning.decodes_on_gpu else (0, 0),
        )
        weakref.finalize(self, _stop, self._pipeline, reader, in_flight)

    def take(self) -> DeviceBatch:
        """Return the next batch."""
        try:
            (output,) = self._pipeline.run()
        except (RuntimeError, ValueError):
            for encoded, _ in self._in_flight:
                _raise_for_bad_image(self._index, encoded.batch.samples.tolist(), encoded.images)
            raise
        encoded, _ = self._in_flight.popleft()
        self._reader.recycle(encoded)  # given no stream, `run` has waited for the GPU's part too
        # The dynamic executor gives up its output, so DLPack needs no copy and orders the streams.
        images = torch.from_dlpack(output.as_tensor())  # type: ignore[attr-defined]
        labels = torch.from_numpy(self._index.labels(encoded.batch.samples))
        if self._gpu is not None:
            images = images.permute(0, 3, 1, 2)
            labels = labels.pin_memory().to(images.device, non_blocking=True)
        return DeviceBatch(images, labels, encoded.batch)


def largest_size(index: SampleIndex) -> tuple[int, int]:
    """The largest width and the largest height among images taken evenly from the whole split."""
    samples = np.linspace(0, len(index) - 1, min(len(index), _SAMPLES_FOR_HINT), dtype=np.int64)
    headers, largest = HeaderParser(1), np.zeros(2, np.int64)
    for sample in samples.tolist():  # one at a time, as they may be very large
        image = memoryview(bytearray(index.read(sample)))
        try:
            largest = np.maximum(largest, headers.sizes(as_batch([image]))[0])
        except (RuntimeError, ValueError):
            _raise_for_bad_image(index, [sample], [image])
            raise
    return int(largest[0]), int(largest[1])


def _raise_for_bad_image(
    index: SampleIndex | ShardSet, samples: list[int], images: list[memoryview]
) -> None:
    """Raise an error that names the first of these samples that cannot be decoded, if any."""
    decoder = Decoder()
    for sample, image in zip(samples, map(bytes, images), strict=True):
        if not decoder.decodes([image]):
            raise NodestageError(
                f"{index.name(sample)} is {diagnose(image)}. Mend or remove it in the source, "
                "or set `train.check_images: decode` and `train.bad_images: skip`."
            ) from None


def _stop(pipeline: Any, reader: Reader, in_flight: object) -> None:
    """Stop DALI's threads, and then the reader.

    Holding `in_flight` keeps its memory alive until they have stopped. The pipeline refers to the
    reader and to itself, so left alone the reader's processes would wait for a garbage collection.
    """
    getattr(pipeline, "_shutdown", lambda: None)()
    reader.close()
    if reader.arrivals:
        reader.arrivals.close()
