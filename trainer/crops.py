"""Computes the random crop and mirror of each training image, for a whole batch at once.

The arithmetic is in float32 and its order is fixed. Any other rounding would move some crops by a
pixel, and a resumed run would no longer match an unbroken one.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nodestage.trainer.order import Batch, Ints, uniforms
from nodestage.trainer.preprocessing import Preprocessing

# The least fraction of the area, and the widest aspect ratio.
_USUAL_LIMITS = 0.08, 4 / 3
_SMALL_IMAGE_LIMITS = 0.85, 1.1


class Crops(NamedTuple):
    """One row for each image. Crops are in whole pixels, and never reach over the edge."""

    anchor: NDArray[np.float32]  # x and y
    extent: NDArray[np.float32]  # width and height
    mirror: NDArray[np.int32]


def random_crops(preprocessing: Preprocessing, seed: int, batch: Batch, sizes: Ints) -> Crops:
    """The crops of a batch whose images have these widths and heights."""
    least_fraction, widest = _SMALL_IMAGE_LIMITS if preprocessing.small else _USUAL_LIMITS
    drawn = uniforms(seed, batch.epoch, batch.samples, 5)
    fraction = (least_fraction + (1 - least_fraction) * drawn[0]).astype(np.float32)
    ratio = (widest ** (2 * drawn[1] - 1)).astype(np.float32)
    place = drawn[2:4].astype(np.float32)
    mirror = (drawn[4] < 0.5) & preprocessing.flip

    width, height = whole = sizes.T.astype(np.float32)
    aspect = np.stack([ratio, 1 / ratio])
    if preprocessing.small:
        area = fraction * height * width
    else:
        # The usual recipe draws again until a crop fits. Scaling the areas down to those that fit
        # comes to nearly the same, while cutting a crop to size would favour large ones.
        least, most = least_fraction * height * width, (whole * whole / aspect).min(axis=0)
        area = least + (fraction - least_fraction) / (1 - least_fraction) * (most - least)
    extent = np.minimum(np.maximum(np.floor(np.sqrt(area * aspect) + 0.5), 1), whole)
    anchor = np.minimum(np.floor(place * (whole - extent + 1)), whole - extent)
    return Crops(anchor.T.copy(), extent.T.copy(), mirror.astype(np.int32))
