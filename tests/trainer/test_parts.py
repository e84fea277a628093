"""The loader, the models and the schedule, without a run around them."""

import io
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from nodestage import NodestageError
from nodestage.trainer.index import ClassFolders
from nodestage.trainer.loader import Loader
from nodestage.trainer.models import build_model
from nodestage.trainer.optimizer import learning_rate
from nodestage.trainer.order import Batch
from nodestage.trainer.pipeline import Preprocessing, build_pipeline
from support import write_tree
from support.data import picture


def load(root, samples, size, seed, epoch=0, **options):
    batch = Batch(epoch, np.array(samples), len(samples), len(samples))
    preprocessing = Preprocessing(size, mean=(0, 0, 0), std=(1, 1, 1), **options)
    loader = Loader(
        ClassFolders(root).splits().train,
        itertools.repeat(batch),
        preprocessing,
        seed=seed,
        most_samples=len(samples),
        threads=1,
        device=torch.device("cpu"),
    )
    return loader.take()[0]


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("size", [32, 96])
@pytest.mark.parametrize("seed", [None, 3])
def test_images_of_any_shape_and_kind_come_out_in_their_colour(tmp_path, size, seed):
    turned = Image.Exif()
    turned[0x0112] = 6
    red = Image.new("RGB", (300, 40), "red")
    files = [
        *(encoded(red.resize(shape)) for shape in [(1, 1), (300, 7), (9, 500), (500, 375)]),
        *(encoded(red, "PNG"), encoded(red.convert("RGBA"), "PNG"), encoded(red, exif=turned)),
        encoded(red.convert("CMYK")),
    ]
    write_tree(tmp_path, {f"train/a/{n}.jpg": file for n, file in enumerate(files)})
    for epoch in range(5):
        images = load(tmp_path, range(len(files)), size, seed, epoch)
        assert images.shape == (len(files), 3, size, size)
        assert torch.allclose(images, torch.tensor([1.0, 0, 0]).view(3, 1, 1), atol=0.05)


def test_augmentation_follows_from_seed_epoch_and_sample_alone(tmp_path):
    write_tree(tmp_path, {f"train/a/{n}.png": picture("red", (90, 70), seed=n) for n in range(4)})
    alone = load(tmp_path, [2], 80, seed=1)[0]
    assert torch.equal(alone, load(tmp_path, [0, 3, 2], 80, seed=1)[2])
    assert not torch.equal(alone, load(tmp_path, [2], 80, seed=1, epoch=1)[0])
    assert not torch.equal(alone, load(tmp_path, [2], 80, seed=2)[0])


@pytest.mark.parametrize("flip", [True, False])
def test_flipping_can_be_turned_off(tmp_path, flip):
    ramp = encoded(Image.linear_gradient("L").rotate(90), "PNG")
    write_tree(tmp_path, {f"train/a/{n}.png": ramp for n in range(32)})
    images = load(tmp_path, range(32), 16, seed=0, flip=flip)
    rising = (images[:, 0, 8, -1] > images[:, 0, 8, 0]).tolist()
    assert set(rising) == ({True, False} if flip else {True})


@pytest.mark.parametrize("content", [b"", b"<html>gone</html>", picture("red")[:60]])
def test_an_image_that_cannot_be_decoded_is_named(tmp_path, content):
    write_tree(tmp_path, {"train/a/1.jpg": picture("red"), "train/a/2.jpg": content})
    with pytest.raises(NodestageError, match=r"train/a/2\.jpg is not an image"):
        load(tmp_path, [0, 1], 16, seed=0)


@pytest.mark.parametrize("training", [True, False])
def test_the_gpu_graph_decodes_on_the_device_and_gives_channels_last(training):
    pipeline = build_pipeline(
        lambda: None, Preprocessing(224), training=training, most_samples=8, threads=2, gpu=0
    )
    pipeline._build_graph()  # as far as DALI goes without a device
    devices = {type(op._op).__name__: op._op.device for op in pipeline._ops}
    assert devices["ImageSlice" if training else "Image"] == "mixed"
    assert devices["Resize"] == devices["CropMirrorNormalize"] == "gpu"


@pytest.mark.parametrize(
    "name", ["resnet18", "timm:resnet10t", "nodestage.trainer.small:small_cnn"]
)
def test_models_by_name(name):
    assert build_model(name, 7, 32, pretrained=False)(torch.zeros(2, 3, 32, 32)).shape == (2, 7)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("resnet51", "Did you mean resnet5"),
        ("nowhere:f", "module nowhere"),
        ("json:f", "no function f"),
    ],
)
def test_a_wrong_model_is_explained(name, said):
    with pytest.raises(NodestageError, match=said):
        build_model(name, 2, 32, pretrained=False)


def test_pretrained_weights_are_loaded_under_a_new_head(tmp_path, monkeypatch):
    from torchvision import models

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    published = models.squeezenet1_1().state_dict()
    cached = tmp_path / "hub/checkpoints" / models.SqueezeNet1_1_Weights.DEFAULT.url.split("/")[-1]
    cached.parent.mkdir(parents=True)
    torch.save(published, cached)
    weights = build_model("squeezenet1_1", 3, 64, pretrained=True).state_dict()
    assert torch.equal(weights["features.0.weight"], published["features.0.weight"])
    assert len(weights["classifier.1.bias"]) == 3


@pytest.mark.parametrize(
    ("schedule", "halfway", "last"),
    [("cosine", 0.5, 0), ("linear", 0.5, 0), ("step", 0.1, 0.01), ("constant", 1, 1)],
)
def test_the_rate_warms_up_and_then_follows_the_schedule(schedule, halfway, last):
    recipe = SimpleNamespace(lr=2.0, epochs=11, warmup_epochs=1, schedule=schedule)
    rates = [learning_rate(recipe, step, 100) / 2 for step in (0, 49, 99, 600, 1099)]
    assert rates == pytest.approx([0.01, 0.5, 1, halfway, last], abs=0.002)
