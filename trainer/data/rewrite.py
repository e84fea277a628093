"""Rewrites images once, into one file in the cache: smaller, or so that they are visible."""

from __future__ import annotations

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nodestage.trainer.data.derived import Derived
from nodestage.trainer.data.index import Ints, SampleIndex

_QUALITY = 90
_AT_ONCE = 256


def rewritten(
    index: SampleIndex,
    samples: Ints,
    change: Callable[[bytes], bytes],
    *,
    derived: Derived,
    kind: str,
    key: object,
    threads: int,
) -> SampleIndex:
    """The index, with those samples' images changed. `kind` is shrunk or converted."""
    activity = "shrinking images" if kind == "shrunk" else "converting images"

    def make(folder: Path) -> None:
        lengths: list[int] = []
        with (folder / "images").open("wb") as pack, ThreadPoolExecutor(threads) as pool:
            for first in range(0, len(samples), _AT_ONCE):
                batch = samples[first : first + _AT_ONCE].tolist()
                lengths += map(pack.write, pool.map(lambda s: change(index.read(s)), batch))
                # The first classes may be unlike the rest, so only half of the guess must fit.
                to_come = pack.tell() / len(lengths) * (len(samples) - len(lengths))
                derived.require_room(to_come / 2, activity.capitalize())
                derived.advanced(activity)
        index.write_moved(folder / "images", samples, lengths)

    return index.moved(derived.product(kind, key, activity, make) / "images")


def shrink(encoded: bytes, side: int) -> bytes:
    """The image as a JPEG with that shorter side, unless it is smaller, not 8-bit or unreadable."""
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
