"""The DALI graphs: decode, crop, resize and normalise. They draw no random numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, tensors, types

from nodestage.trainer.order import Ints
from nodestage.trainer.preprocessing import Preprocessing, Tuning

_INTERPOLATIONS = {
    "bilinear": types.INTERP_LINEAR,
    "bicubic": types.INTERP_CUBIC,
    "lanczos": types.INTERP_LANCZOS3,
    "nearest": types.INTERP_NN,
}
# What NVIDIA's ImageNet example asks for. One huge image must not reserve more than that.
_LARGEST_HINT = 5980, 6430


def as_batch(images: Sequence[memoryview]) -> Any:
    """Wrap encoded images as a DALI batch, with no copy. The caller keeps them alive.

    DALI takes this several times faster than a list of arrays, which it checks one by one.
    """
    return tensors.TensorListCPU(list(map(tensors.TensorCPU, images)), contiguous=False)


def build_pipeline(
    source: Callable[[], Any],
    preprocessing: Preprocessing,
    *,
    training: bool,
    most_samples: int,
    tuning: Tuning,
    size_hint: tuple[int, int] = (0, 0),
) -> Pipeline:
    """Build the graph that turns encoded images into the model's input.

    `source` gives one batch a call: the encoded images and, for training, the fields of `Crops`.
    The images are not copied, so they must stay as they are until their batch has been taken.
    `size_hint` is the largest width and height that the GPU's decoder should expect.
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
    decoder = _decoder_options(tuning, size_hint)

    def on_device(images: Any) -> Any:
        return images if gpu is None else images.gpu()

    with pipeline:
        mirror: Any = 0
        if training:
            encoded, anchor, extent, mirror = fn.external_source(
                source, num_outputs=4, batch=True, no_copy=True
            )
            crops = decode_crop(encoded, anchor, extent, decoder, fused=not tuning.decodes_on_gpu)
            images = fn.resize(on_device(crops), size=[size, size])
        else:
            (encoded,) = fn.external_source(source, num_outputs=1, batch=True, no_copy=True)
            side = preprocessing.scaled_side
            images = fn.resize(
                on_device(fn.decoders.image(encoded, **decoder)),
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


def _decoder_options(tuning: Tuning, size_hint: tuple[int, int]) -> dict[str, Any]:
    if not tuning.decodes_on_gpu:
        return {"device": "cpu", "output_type": types.RGB}
    width, height = map(min, size_hint, _LARGEST_HINT)
    return {
        "device": "mixed",
        "output_type": types.RGB,
        # Left alone, nvJPEG upsamples colour more coarsely than what models were trained with.
        "jpeg_fancy_upsampling": True,
        # Without these, the hardware decoder allocates again whenever it meets a larger image.
        "preallocate_width_hint": width,
        "preallocate_height_hint": height,
    }


def decode_crop(
    encoded: Any, anchor: Any, extent: Any, decoder: dict[str, Any], *, fused: bool
) -> Any:
    """Decode the images and crop them. With `fused`, only the crop is decoded.

    On GPUs, nvImageCodec 0.9 is reported to crash when fused:
    https://github.com/NVIDIA/nvImageCodec/issues/55
    """
    in_pixels: dict[str, Any] = {"normalized_anchor": False, "normalized_shape": False}
    if fused:
        return fn.decoders.image_slice(encoded, anchor, extent, **in_pixels, **decoder)
    return fn.slice(fn.decoders.image(encoded, **decoder), anchor, extent, **in_pixels)


class HeaderParser:
    """Reads the sizes of encoded images from their headers."""

    def __init__(self, most_images: int) -> None:
        self._pipeline = Pipeline(most_images, 1, None, exec_async=False, exec_pipelined=False)
        with self._pipeline:
            encoded = fn.external_source(name="encoded", no_copy=True)
            self._pipeline.set_outputs(fn.peek_image_shape(encoded))
        self._pipeline.build()

    def sizes(self, encoded: Any) -> Ints:
        """The width and height of each image of a DALI batch, once it is turned upright."""
        (shapes,) = self._pipeline.run(encoded=encoded)
        return np.array(shapes.as_array()[:, 1::-1], np.int64)


class Decoder:
    """Decodes images on the CPU, to find out which are bad."""

    def __init__(self, most_images: int = 1, threads: int = 1) -> None:
        self._shape = {"batch_size": most_images, "num_threads": threads}
        self._pipeline: Any = None

    def decodes(self, images: list[bytes]) -> bool:
        """Whether all of these images can be decoded."""
        if self._pipeline is None:
            self._pipeline = Pipeline(**self._shape, device_id=None, prefetch_queue_depth=1)
            with self._pipeline:
                encoded = fn.external_source(name="encoded")
                self._pipeline.set_outputs(fn.decoders.image(encoded, device="cpu"))
        try:
            self._pipeline.run(encoded=[np.frombuffer(image, np.uint8) for image in images])
        except (RuntimeError, ValueError):
            self._pipeline = None  # a pipeline cannot run again after a failure
            return False
        return True
