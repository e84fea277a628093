"""The DALI graph: decode, crop, resize and normalise. It draws no random number of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, math, types

from nodestage.trainer.index import Ints
from nodestage.trainer.order import uniforms

PREFETCH_DEPTH = 2
# Up to this side, an image has too few pixels to spare for ImageNet's harsh crops.
_SMALL_SIDE = 64


@dataclass(frozen=True)
class Preprocessing:
    size: int
    flip: bool = True
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    @property
    def small(self) -> bool:
        return self.size <= _SMALL_SIDE

    def draw(self, seed: int, epoch: int, samples: Ints) -> NDArray[np.float32]:
        """Per sample: the crop's share of the area, its aspect ratio, its place, and a mirror."""
        area, aspect, x, y, mirror = uniforms(seed, epoch, samples, 5)
        least_area, widest = (0.85, 1.1) if self.small else (0.08, 4 / 3)
        columns = (
            least_area + (1 - least_area) * area,
            widest ** (2 * aspect - 1),
            x,
            y,
            (mirror < 0.5) & self.flip,
        )
        return np.stack(columns, axis=1).astype(np.float32)


def build_pipeline(
    source: Callable[[], Any],
    preprocessing: Preprocessing,
    *,
    training: bool,
    most_samples: int,
    threads: int,
    gpu: int | None,
) -> Pipeline:
    """`source` gives one batch a call: the encoded images and, for training, their rows of `draw`.

    On a GPU the output is NHWC, which torch takes as channels-last with no copy; else NCHW.
    """
    pipeline = Pipeline(
        batch_size=most_samples,
        num_threads=threads,
        device_id=gpu,
        prefetch_queue_depth=PREFETCH_DEPTH,
        exec_dynamic=True,
    )
    decoder, size = "cpu" if gpu is None else "mixed", preprocessing.size
    with pipeline:
        mirror: Any = 0
        if training:
            encoded, drawn = fn.external_source(source, num_outputs=2, batch=True)
            images = fn.resize(_decode_crop(encoded, drawn, decoder), size=[size, size])
            mirror = fn.cast(drawn[4], dtype=types.INT32)
        else:
            encoded = fn.external_source(source, batch=True)
            images = fn.decoders.image(encoded, device=decoder, output_type=types.RGB)
            side = size if preprocessing.small else round(size / 0.875)
            images = fn.resize(images, resize_shorter=side)
        images = fn.crop_mirror_normalize(
            images,
            crop=(size, size),
            mirror=mirror,
            mean=[255 * value for value in preprocessing.mean],
            std=[255 * value for value in preprocessing.std],
            dtype=types.FLOAT,
            output_layout="CHW" if gpu is None else "HWC",
        )
        pipeline.set_outputs(images)
    return pipeline


def _decode_crop(encoded: Any, drawn: Any, decoder: str) -> Any:
    """Decodes only the crop, in whole pixels so that rounding never takes it over the edge."""
    shape = fn.peek_image_shape(encoded, dtype=types.FLOAT)
    whole = fn.stack(shape[1], shape[0])
    aspect = fn.stack(drawn[1], 1.0 / drawn[1])
    wanted = math.sqrt(drawn[0] * shape[0] * shape[1] * aspect)
    extent = math.min(math.max(math.floor(wanted + 0.5), 1.0), whole)
    anchor = math.min(math.floor(drawn[2:4] * (whole - extent + 1.0)), whole - extent)
    return fn.decoders.image_slice(
        encoded,
        anchor,
        extent,
        normalized_anchor=False,
        normalized_shape=False,
        device=decoder,
        output_type=types.RGB,
    )


def decodes(image: bytes) -> bool:
    """Whether DALI can decode it. Slow, so only for naming the file that broke a batch."""
    pipeline = Pipeline(batch_size=1, num_threads=1, device_id=None, prefetch_queue_depth=1)
    with pipeline:
        encoded = fn.external_source(lambda: [np.frombuffer(image, np.uint8)], batch=True)
        pipeline.set_outputs(fn.decoders.image(encoded, device="cpu"))
    try:
        pipeline.run()
    except (RuntimeError, ValueError):
        return False
    return True
