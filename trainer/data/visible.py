"""Converts the images that DALI would show as black or flat.

DALI drops transparency, and divides 16-bit values by 257 however few of the bits are in use.
"""

from __future__ import annotations

import io
import math
import re
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

HEAD_BYTES = 2048  # for `is_plain`
FULL_BITS = 15  # from here on, DALI's own scaling leaves an image visible
_CONTRAST = 32  # of 255
_UNREADABLE = (OSError, ValueError, SyntaxError, MemoryError, RuntimeError)
_PLAIN = re.compile(
    rb"\xff\xd8\xff|RIFF....WEBPVP8 |BM.{26}[^\x20]|P[14]|P[2356]\s+\d+\s+\d+\s+255\s", re.DOTALL
)


def is_plain(head: bytes) -> bool:
    """Whether a file's start shows that it is opaque and has at most 8 bits."""
    if head.startswith(b"\x89PNG") and len(head) > 26:
        return head[24] <= 8 and head[25] < 4 and b"IDAT" in head and b"tRNS" not in head
    return bool(_PLAIN.match(head))


def examine(encoded: bytes) -> tuple[bool, int]:
    """Whether an image needs a background; and the bits that it uses, if it has more than 8."""
    if (pixels := _pixels(encoded)) is None:
        return False, 0
    if pixels.dtype != np.uint8:
        return False, _bits(pixels)
    return _needs_background(pixels), 0


def convert(encoded: bytes, bits: int) -> bytes:
    """The image as an opaque 8-bit PNG. `bits` give the value that is white in a deep one."""
    from PIL import Image

    if (pixels := _pixels(encoded)) is None:
        return encoded
    if pixels.dtype != np.uint8:
        shown = pixels.clip(0) * np.float32(255 / (2 ** max(bits, _bits(pixels)) - 1))
    else:
        colour, alpha = pixels[..., :3], pixels[..., 3:] / np.float32(255)
        # White, as a viewer shows it, unless the ink is white too.
        white_ink = (colour.min(2, keepdims=True) * alpha).sum() > (255 - _CONTRAST) * alpha.sum()
        shown = colour * alpha + (1 - alpha) * (0 if white_ink else 255)
    png = io.BytesIO()
    Image.fromarray(shown.round().astype(np.uint8)).save(png, "PNG", compress_level=3)
    return png.getvalue()


def _pixels(encoded: bytes) -> NDArray[Any] | None:
    """RGBA bytes of an image with transparency, or the integers of a deep one. Else None."""
    from PIL import Image, ImageOps  # comes with torchvision

    try:
        with Image.open(io.BytesIO(encoded)) as image:
            if image.mode.startswith("I"):
                return np.asarray(ImageOps.exif_transpose(image)).astype(np.int32)
            if ";16" in str([tile[3] for tile in image.tile]) and image.mode == "RGB":
                return _deep_colour(encoded)
            if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
                return np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))
    except (*_UNREADABLE, Image.DecompressionBombError):
        pass
    return None


def _deep_colour(encoded: bytes) -> NDArray[Any] | None:
    """The values of a 16-bit colour image. Pillow keeps only their high bytes, so DALI decodes."""
    from nvidia.dali import Pipeline, fn, types

    pipeline = Pipeline(batch_size=1, num_threads=1, device_id=None, prefetch_queue_depth=1)
    with pipeline, warnings.catch_warnings():
        # Before DALI 2, only the experimental decoder keeps 16 bits. Since then it is an alias.
        warnings.simplefilter("ignore", DeprecationWarning)
        source = fn.external_source(name="encoded")
        pipeline.set_outputs(fn.experimental.decoders.image(source, dtype=types.UINT16))
    (images,) = pipeline.run(encoded=[np.frombuffer(encoded, np.uint8)])
    return np.array(images[0]).astype(np.int32)


def _bits(pixels: NDArray[Any]) -> int:
    """The even number of bits, from 8, that holds the brightest value."""
    return max(8, 2 * math.ceil(int(pixels.max(initial=0)).bit_length() / 2))


def _needs_background(rgba: NDArray[np.uint8]) -> bool:
    """Whether dropping transparency gives something else than the image on a plain ground."""
    step = max(1, min(rgba.shape[:2]) // 256)
    flat = rgba[::step, ::step].reshape(-1, 4).astype(np.int16)
    colour, alpha = flat[:, :3], flat[:, 3]
    hidden, shown = colour[alpha == 0], colour[alpha > 0]
    if alpha.min() == alpha.max():
        return False
    if not len(hidden):
        return bool(colour.std(0).max() < alpha.std() / 4)  # the picture is in the alpha channel
    ground = np.median(hidden, axis=0)
    plain = (np.abs(hidden - ground).max(1) > _CONTRAST).mean() < 0.05
    return bool(not plain or (np.abs(shown - ground).max(1) > _CONTRAST).mean() < 0.5)
