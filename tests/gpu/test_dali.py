"""DALI on the GPU. Skipped where there is none: `bin/test-gpu`."""

import pytest

from nodestage.system.gpus import visible_gpus
from support import write_tree
from support.data import picture

pytestmark = pytest.mark.skipif(not visible_gpus(), reason="needs an NVIDIA GPU")
pytest.importorskip("nvidia.dali", reason="DALI's own operators need DALI")


@pytest.mark.parametrize("decode", ["gpu", "cpu"])
def test_the_gpu_gives_the_pixels_that_the_cpu_gives(tmp_path, decode):
    import torch

    from nodestage.trainer import ImageLoader

    for n, colour in enumerate(["red", "green", "blue"] * 8):
        image = picture(colour, (200 + 9 * n, 150), "JPEG" if n % 4 else "PNG", seed=n)
        write_tree(tmp_path, {f"{split}/{colour}/{n}.jpg": image for split in ("train", "val")})
    options = {"batch_size": 5, "image_size": 96}
    gpu = ImageLoader(tmp_path, device="cuda", decode=decode, **options)
    cpu = ImageLoader(tmp_path, device="cpu", **options)
    # All are kept until the end, so that memory which DALI used again would show.
    found, expected = ([*each, *each, *each.validation()] for each in (gpu, cpu))
    for (images, labels, *_), (cpu_images, cpu_labels, *_) in zip(found, expected, strict=True):
        assert images.is_contiguous(memory_format=torch.channels_last) and labels.is_cuda
        assert torch.equal(labels.cpu(), cpu_labels)
        assert (images.cpu() - cpu_images).abs().mean() < 0.1  # the decoders round colour apart
