"""Transparent and deep images reach the model as they look."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from support.layouts import opened


def encoded(pixels, kind="PNG", mode=None, **options):
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def half(top, bottom, dtype=np.uint8):
    return np.array([[top] * 8] * 4 + [[bottom] * 8] * 4, dtype)


def deep_colour_png(pixels):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def greys(split):
    """The grey at the top and at the bottom of each sample."""
    images = (Image.open(io.BytesIO(split.index.read(n))) for n in range(split.samples))
    return [tuple(np.asarray(image.convert("L"))[[0, -1], 0].tolist()) for image in images]


INK = half([0, 0, 0, 255], [0, 0, 0, 0])


@pytest.mark.parametrize(
    ("image", "seen"),
    [
        (encoded(INK), (0, 255)),
        (encoded(INK, mode="LA"), (0, 255)),
        (encoded(INK, mode="P"), (0, 255)),
        (encoded(INK, "WEBP", lossless=True), (0, 255)),
        (encoded(INK, "TIFF"), (0, 255)),
        (encoded(half([255] * 4, [255, 255, 255, 0])), (255, 0)),
        (encoded(half(4095, 0, np.uint16)), (255, 0)),
        (encoded(half(1023, 512, np.uint16), "TIFF"), (255, 128)),
        (deep_colour_png(half([4095] * 3, [200] * 3, np.uint16)), (255, 12)),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("check_images", ["quick", "none"])
def test_an_image_that_would_be_flat_is_converted(tmp_path, image, seen, check_images):
    data = opened(tmp_path, {"a/1.png": image, "b/1.png": image}, check_images=check_images)
    assert greys(data.train) == [seen] * 2


@pytest.mark.parametrize(
    "image",
    [
        encoded(half([9, 9, 9, 255], [200, 0, 0, 255])),
        encoded(half([200, 50, 50, 255], [0, 0, 0, 0])),
        encoded(half(65535, 0, np.uint16)),
    ],
    ids=["opaque", "colour on a black ground", "all 16 bits"],
)
def test_an_image_that_was_visible_stays_as_it_is(tmp_path, image):
    assert opened(tmp_path, {"a/1.png": image, "b/1.png": image}).train.index.read(0) == image


def test_deep_images_share_one_scale_in_all_splits_also_when_shrunk(tmp_path):
    bright, dim = (encoded(half(top, 0, np.uint16)) for top in (4095, 1020))
    files = {"train/a/1.png": bright, "train/a/2.png": bright, "train/b/1.png": dim}
    data = opened(tmp_path, files | {"val/b/1.png": dim}, shrink=8)
    assert (greys(data.train), greys(data.val)) == ([(255, 0), (255, 0), (64, 0)], [(64, 0)])
