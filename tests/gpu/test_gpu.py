"""The GPU path. Skipped where there is no GPU: `bin/test tests/gpu`."""

import pytest

from nodestage.gpus import visible_gpus
from support import write_tree
from support.data import write_pictures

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


def test_it_learns_and_resumes_with_gpu_decoding_nccl_and_mixed_precision(project, api):
    write_tree(project.folder, {"code/net.py": CHECKING_MODEL})
    project.dataset(write_pictures(project.folder / "pictures", train=601, val=31))
    nodes = ["a:1", "a:1,b:1", "a:2,b:1"][min(visible_gpus(), 3) - 1]
    train = {"code": "code", "model": "net:build", "image_size": 96, "batch_size": 32, "lr": 0.01}
    project.set(cluster={"nodes": nodes, "gpus": True}, train=train, output="out")
    first = project.train(epochs=2)["training"]
    second = project.train(epochs=4)["training"]
    assert (second["resumed_from"], second["val_samples"]) == (first["step"], 31)
    assert second["val_top1"] > 0.9
