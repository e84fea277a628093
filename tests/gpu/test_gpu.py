"""DALI on the GPU. Skipped where there is none: `bin/test-gpu`."""

import pytest

from nodestage.system.gpus import visible_gpus
from support import write_tree
from support.data import picture, write_pictures

pytestmark = pytest.mark.skipif(not visible_gpus(), reason="needs an NVIDIA GPU")

CHECKING_MODEL = """
import torch, torch.distributed as dist, torchvision

def check(_, inputs):
    assert inputs[0].is_cuda and inputs[0].is_contiguous(memory_format=torch.channels_last)
    assert torch.is_autocast_enabled() and dist.get_backend() == "nccl"

def build(num_classes):
    model = torchvision.models.resnet18(num_classes=num_classes)
    model.register_forward_pre_hook(check)
    return model
"""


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


def test_it_learns_and_resumes_with_gpu_decoding_nccl_and_mixed_precision(project, api):
    write_tree(project.folder, {"code/net.py": CHECKING_MODEL})
    project.dataset(write_pictures(project.folder / "pictures", train=601, val=31))
    nodes = ["a:1", "a:1,b:1", "a:2,b:1"][min(visible_gpus(), 3) - 1]
    train = {"code": "code", "model": "net:build", "image_size": 96, "batch_size": 32, "lr": 0.01}
    project.set(cluster={"nodes": nodes, "gpus": True}, train=train, output="out")
    first = project.train(epochs=2)["training"]
    second = project.train(epochs=4)["training"]
    assert (second["resumed_from"], second["val_samples"]) == (first["step"], 31)
    assert second["val_top1"] > 0.9 and 0 <= second["data_wait"] < 1
