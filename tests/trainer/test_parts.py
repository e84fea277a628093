"""The loader, the models and the schedule, without a run around them."""

import io
import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nvidia.dali import Pipeline, fn
from PIL import Image

from nodestage import NodestageError
from nodestage.trainer.crops import random_crops
from nodestage.trainer.loader import Loader, largest_size
from nodestage.trainer.models import build_model, load_pretrained, model_preprocessing
from nodestage.trainer.optimizer import learning_rate
from nodestage.trainer.order import Batch
from nodestage.trainer.pipeline import HeaderParser, as_batch, build_pipeline, decode_crop
from nodestage.trainer.preprocessing import Preprocessing, Tuning
from support import write_tree
from support.data import picture
from support.layouts import opened


def load(root, samples, size, seed, epoch=0, **options):
    batch = Batch(epoch, np.array(samples), len(samples), len(samples))
    preprocessing = Preprocessing(size, mean=(0, 0, 0), std=(1, 1, 1), **options)
    loader = Loader(
        opened(root, check_images="none").train.index,
        itertools.repeat(batch),
        preprocessing,
        seed=seed,
        most_samples=len(samples),
        tuning=Tuning(threads=1),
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
def test_a_bad_image_that_slips_through_is_named(tmp_path, content):
    write_tree(tmp_path, {"train/a/1.jpg": picture("red"), "train/a/2.jpg": content})
    with pytest.raises(NodestageError, match=r"train/a/2\.jpg is (empty|a web page|cut short)"):
        load(tmp_path, [0, 1], 16, seed=0)


@pytest.mark.parametrize("decode_on_cpu", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_the_gpu_graph_is_built_and_serialised(training, decode_on_cpu):
    """DALI checks each operator's arguments against its schema as the graph is made."""
    tuning = Tuning(threads=2, gpu=0, prefetch=3, decode_on_cpu=decode_on_cpu)
    pipeline = build_pipeline(
        lambda: None,
        Preprocessing(224),
        training=training,
        most_samples=8,
        tuning=tuning,
        size_hint=(640, 30_000),
    )
    pipeline._build_graph()
    devices = {type(op._op).__name__: op._op.device for op in pipeline._ops}
    decoder = "ImageSlice" if training and decode_on_cpu else "Image"
    assert devices[decoder] == ("cpu" if decode_on_cpu else "mixed")
    assert devices["Resize"] == devices["CropMirrorNormalize"] == "gpu"
    (spec,) = (op.spec for op in pipeline._ops if type(op._op).__name__ == decoder)
    hints = re.findall(r"preallocate_(\w+)_hint: (\d+)", repr(spec))
    assert dict(hints) == ({} if decode_on_cpu else {"width": "640", "height": "6430"})
    pipeline._device_id = None  # with one, DALI would now look for a driver
    assert b"CropMirrorNormalize" in pipeline.serialize()


def test_the_gpu_s_way_of_cropping_takes_the_same_pixels():
    photo, exif = Image.effect_mandelbrot((90, 60), (-2, -1, 1, 0.5), 60), Image.Exif()
    files = [encoded(photo, "PNG")]
    for exif[0x0112] in range(1, 9):
        files.append(encoded(photo, exif=exif))
    images = [memoryview(bytearray(file)) for file in files]
    sizes = HeaderParser(len(files)).sizes(as_batch(images))
    assert sizes.tolist() == [[90, 60]] * 5 + [[60, 90]] * 4
    crops = random_crops(Preprocessing(224), 0, Batch(0, np.arange(len(files)), 0, 0), sizes)
    with Pipeline(len(files), 1, None) as pipeline:
        inputs = fn.external_source(lambda: (as_batch(images), *crops[:2]), num_outputs=3)
        pipeline.set_outputs(*(decode_crop(*inputs, {}, fused=fused) for fused in (True, False)))
    for fused, apart in zip(*pipeline.run(), strict=True):
        assert np.array_equal(np.array(fused), np.array(apart))


def test_the_size_hint_is_the_largest_width_and_height_and_names_a_bad_image(tmp_path):
    sizes = [(30, 20), (90, 10), (15, 70)]
    write_tree(tmp_path, {f"train/a/{n}.jpg": picture("red", s) for n, s in enumerate(sizes)})
    assert largest_size(opened(tmp_path).train.index) == (90, 70)
    write_tree(tmp_path, {"train/a/9.jpg": b"<html>gone</html>"})
    with pytest.raises(NodestageError, match=r"train/a/9\.jpg is a web page"):
        largest_size(opened(tmp_path, check_images="none").train.index)


@pytest.mark.parametrize(
    ("given", "gpu", "decode", "threads"),
    [(None, 0, "auto", 16), (None, 0, "cpu", 72), (None, None, "auto", 72), (40, 0, "gpu", 40)],
)
def test_many_cpus_do_not_fill_the_gpu_with_decoders(given, gpu, decode, threads):
    assert Tuning.of(given, 72, gpu, 2, decode).threads == threads


@pytest.mark.parametrize(
    ("name", "size", "side", "interpolation", "mean"),
    [
        ("resnet50", 224, 232, "bilinear", 0.485),
        ("efficientnet_b4", 380, 384, "bicubic", 0.485),
        ("timm:resnet18.a1_in1k", 224, 235, "bicubic", 0.485),
        ("timm:vit_base_patch16_384", 384, 384, "bicubic", 0.5),
    ],
)
def test_a_pretrained_model_is_evaluated_its_own_way(name, size, side, interpolation, mean):
    own = model_preprocessing(name, pretrained=True)
    assert (own.size, own.scaled_side) == (size, side)
    assert (own.interpolation, own.mean[0]) == (interpolation, mean)


def test_evaluation_gives_what_timm_s_own_transform_gives(tmp_path):
    import timm.data

    photo = Image.effect_mandelbrot((940, 470), (-2, -1, 1, 1), 60).convert("RGB")
    write_tree(tmp_path, {"train/a/1.png": encoded(photo, "PNG")})
    options = {"interpolation": "bicubic", "mean": (0, 0, 0), "std": (1, 1, 1)}
    expected = timm.data.create_transform(224, crop_pct=0.95, **options)(photo)

    def error(**options):
        return (load(tmp_path, [0], 224, None, **options)[0] - expected).abs().mean()

    assert error(crop_fraction=0.95, interpolation="bicubic") < min(0.002, error() / 10)


@pytest.mark.parametrize("name", ["resnet18", "timm:test_vit", "nodestage.trainer.small:small_cnn"])
def test_models_by_name(name):
    assert build_model(name, 7, 32)(torch.zeros(2, 3, 32, 32)).shape == (2, 7)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("resnet51", "Did you mean resnet5"),
        ("nowhere:f", "module nowhere"),
        ("json:f", "no function f"),
        ("timm:resnet1", "timm has no model resnet1. Did you mean"),
        ("timm:resnet18.a9", "Choose from resnet18.a1_in1k"),
    ],
)
def test_a_wrong_model_is_explained(name, said):
    with pytest.raises(NodestageError, match=said):
        build_model(name, 2, 32)


def test_pretrained_weights_are_loaded_under_a_new_head(tmp_path, monkeypatch):
    from torchvision import models

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    published = models.mnasnet0_5().state_dict()  # it loads only with its layers' versions
    cached = tmp_path / "hub/checkpoints" / models.MNASNet0_5_Weights.DEFAULT.url.split("/")[-1]
    cached.parent.mkdir(parents=True)
    torch.save(published, cached)
    model = build_model("mnasnet0_5", 3, 64)
    assert load_pretrained(model, "mnasnet0_5", 3, 64) == ["classifier.1"]
    weights = model.state_dict()
    assert torch.equal(weights["layers.0.weight"], published["layers.0.weight"])
    assert len(weights["classifier.1.bias"]) == 3


@pytest.mark.parametrize(
    ("schedule", "halfway", "last"),
    [("cosine", 0.5, 0), ("linear", 0.5, 0), ("step", 0.1, 0.01), ("constant", 1, 1)],
)
def test_the_rate_warms_up_and_then_follows_the_schedule(schedule, halfway, last):
    recipe = SimpleNamespace(lr=2.0, epochs=11, warmup_epochs=1, schedule=schedule)
    rates = [learning_rate(recipe, step, 100) / 2 for step in (0, 49, 99, 600, 1099)]
    assert rates == pytest.approx([0.01, 0.5, 1, halfway, last], abs=0.002)
