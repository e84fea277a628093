"""The DALI graph: decode, crop, resize and normalise. It draws no random number of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, math, types

from nodestage.trainer.preprocessing import LEAST_AREA, Preprocessing, Tuning

_INTERPOLATIONS = {
    "bilinear": types.INTERP_LINEAR,
    "bicubic": types.INTERP_CUBIC,
    "lanczos": types.INTERP_LANCZOS3,
    "nearest": types.INTERP_NN,
}


def build_pipeline(
    source: Callable[[], Any],
    preprocessing: Preprocessing,
    *,
    training: bool,
    most_samples: int,
    tuning: Tuning,
) -> Pipeline:
    """`source` gives one batch a call: the encoded images and, for training, their rows of `draw`.

    The images are not copied, so they must stay as they are until their batch has been taken.
    On a GPU the output is NHWC, which torch takes as channels-last with no copy; else NCHW.
    """
    gpu, size = tuning.gpu, preprocessing.size
    pipeline = Pipeline(
        batch_size=most_samples,
        num_threads=tuning.threads,
        device_id=gpu,
        prefetch_queue_depth=tuning.prefetch,
        exec_dynamic=True,
    )
    decoder: dict[str, Any] = {"device": "cpu", "output_type": types.RGB}
    if tuning.decodes_on_gpu:
        # Left alone, nvJPEG upsamples colour more coarsely than what models were trained with.
        decoder |= {"device": "mixed", "jpeg_fancy_upsampling": True}

    def placed(images: Any) -> Any:
        return images if gpu is None else images.gpu()

    with pipeline:
        mirror: Any = 0
        if training:
            encoded, drawn = fn.external_source(source, num_outputs=2, batch=True, no_copy=True)
            fused = not tuning.decodes_on_gpu
            crops = decode_crop(encoded, drawn, decoder, fused=fused, harsh=not preprocessing.small)
            images = fn.resize(placed(crops), size=[size, size])
            mirror = fn.cast(drawn[4], dtype=types.INT32)
        else:
            encoded = fn.external_source(source, batch=True, no_copy=True)
            side = preprocessing.scaled_side
            images = fn.resize(
                placed(fn.decoders.image(encoded, **decoder)),
                interp_type=_INTERPOLATIONS.get(preprocessing.interpolation, types.INTERP_LINEAR),
                **({"size": [side, side]} if preprocessing.squash else {"resize_shorter": side}),
            )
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


def decode_crop(
    encoded: Any, drawn: Any, decoder: dict[str, Any], *, fused: bool, harsh: bool = True
) -> Any:
    """In whole pixels, so that rounding never takes the crop over the edge.

    `fused` decodes only the crop. On GPUs, nvImageCodec 0.9 is reported to crash at that:
    https://github.com/NVIDIA/nvImageCodec/issues/55
    """
    shape = fn.peek_image_shape(encoded, dtype=types.FLOAT)
    whole = fn.stack(shape[1], shape[0])
    aspect = fn.stack(drawn[1], 1.0 / drawn[1])
    area = drawn[0] * shape[0] * shape[1]
    if harsh:
        # The usual recipe draws again until a crop fits. Scaling the areas down to those that fit
        # comes to nearly the same, while cutting a crop to size would favour large ones.
        least, rooms = LEAST_AREA * shape[0] * shape[1], whole * whole / aspect
        luck = (drawn[0] - LEAST_AREA) / (1 - LEAST_AREA)
        area = least + luck * (math.min(rooms[0], rooms[1]) - least)
    wanted = math.sqrt(area * aspect)
    extent = math.min(math.max(math.floor(wanted + 0.5), 1.0), whole)
    anchor = math.min(math.floor(drawn[2:4] * (whole - extent + 1.0)), whole - extent)
    in_pixels: dict[str, Any] = {"normalized_anchor": False, "normalized_shape": False}
    if fused:
        return fn.decoders.image_slice(encoded, anchor, extent, **in_pixels, **decoder)
    return fn.slice(fn.decoders.image(encoded, **decoder), anchor, extent, **in_pixels)


class Decoder:
    """Tries images on the CPU, to find out which are bad."""

    def __init__(self, most_images: int = 1, threads: int = 1) -> None:
        self._shape = {"batch_size": most_images, "num_threads": threads}
        self._pipeline: Any = None

    def decodes(self, images: list[bytes]) -> bool:
        """Whether all of them do."""
        if self._pipeline is None:
            self._pipeline = Pipeline(**self._shape, device_id=None, prefetch_queue_depth=1)
            with self._pipeline:
                encoded = fn.external_source(name="encoded")
                self._pipeline.set_outputs(fn.decoders.image(encoded, device="cpu"))
        try:
            self._pipeline.run(encoded=[np.frombuffer(image, np.uint8) for image in images])
        except (RuntimeError, ValueError):
            self._pipeline = None  # one that has failed is of no more use
            return False
        return True
