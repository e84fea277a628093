"""The random crops of training images."""

import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from nodestage.trainer.crops import random_crops
from nodestage.trainer.order import Batch
from nodestage.trainer.preprocessing import Preprocessing


def crops_of(sizes, image_size=224, seed=0, epoch=0):
    batch = Batch(epoch, np.arange(len(sizes)), len(sizes), len(sizes))
    return random_crops(Preprocessing(image_size), seed, batch, np.array(sizes))


@pytest.mark.parametrize(
    ("image_size", "released"), [(32, "8ec9471756801797"), (224, "00bc7a0cd4d17d31")]
)
def test_crops_are_those_of_the_release_to_the_pixel(image_size, released):
    """The digests are of what the DALI graph of 17b4179 computed for the same 50,000 sizes."""
    n = np.arange(50_000)
    sizes = np.stack([1 + n * 7919 % (5000 >> n % 8), 1 + n * 104729 % (5000 >> n // 8 % 8)], 1)
    table = np.column_stack(crops_of(sizes, image_size, seed=5, epoch=2)).astype("<i4")
    assert hashlib.sha256(table.tobytes()).hexdigest()[:16] == released


@given(st.integers(1, 65535), st.integers(1, 65535), st.sampled_from([32, 224]), st.integers(0))
def test_a_crop_is_whole_pixels_within_its_image(width, height, image_size, seed):
    anchor, extent, _ = crops_of([(width, height)] * 50, image_size, seed)
    assert (anchor >= 0).all() and (extent >= 1).all()
    assert (anchor + extent <= (width, height)).all()
    assert not (anchor % 1).any() and not (extent % 1).any()


@pytest.mark.parametrize("size", [(100, 75), (60, 120), (80, 80)])
def test_crops_are_as_large_and_as_square_as_torchvision_s(size):
    photo, ours = Image.new("RGB", size), crops_of([size] * 1000).extent
    torch.manual_seed(0)
    usual = [RandomResizedCrop.get_params(photo, (0.08, 1), (3 / 4, 4 / 3))[2:] for _ in ours]
    assert ours.prod(1).mean() == pytest.approx(np.prod(usual, 1).mean(), rel=0.06)
    assert 0.7 < (ours[:, 0] / ours[:, 1]).min() < (ours[:, 0] / ours[:, 1]).max() < 1.43
