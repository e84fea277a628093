"""Scaling training images down once, into one file in the cache, so that they decode faster."""

from __future__ import annotations

import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from nodestage.trainer.data.derived import Derived
from nodestage.trainer.data.index import SampleIndex

_ACTIVITY = "shrinking images"
_QUALITY = 90
_AT_ONCE = 256


def shrunk(
    index: SampleIndex, derived: Derived, key: object, side: int, threads: int
) -> SampleIndex:
    """The same samples, with no shorter side over `side`."""

    def make(folder: Path) -> None:
        lengths = [0]
        with (folder / "images").open("wb") as pack, ThreadPoolExecutor(threads) as pool:
            for first in range(0, len(index), _AT_ONCE):
                samples = range(first, min(first + _AT_ONCE, len(index)))
                for image in pool.map(lambda s: shrink(index.read(s), side), samples):
                    lengths.append(pack.write(image))
                # The first classes may be unlike the rest, so only half of the guess must fit.
                to_come = pack.tell() / samples.stop * (len(index) - samples.stop)
                derived.require_room(to_come / 2, "`train.shrink`")
                derived.pulse(_ACTIVITY)
        np.save(folder / "ends.npy", np.cumsum(lengths))

    folder = derived.product("shrunk", [key, side, _QUALITY], _ACTIVITY, make)
    return index.read_from(folder / "images", np.asarray(np.load(folder / "ends.npy", "r")))


def shrink(encoded: bytes, side: int) -> bytes:
    """What is small enough, or is not 8-bit, or cannot be read here, stays as it is."""
    from PIL import Image, ImageOps  # comes with torchvision

    try:
        with Image.open(io.BytesIO(encoded)) as image:
            if min(image.size) <= side or image.mode.startswith(("I", "F")):
                return encoded
            image.draft("RGB", (side, side))  # JPEG can skip detail as it decodes
            upright = ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return encoded
    scale = side / min(upright.size)
    size = round(upright.width * scale), round(upright.height * scale)
    small = io.BytesIO()
    upright.resize(size, Image.Resampling.BICUBIC).save(small, "JPEG", quality=_QUALITY)
    return small.getvalue()
