"""The stand-in for DALI must keep up with what the trainer asks of DALI."""

import runpy
from pathlib import Path

import pytest
import torch
from PIL import Image

from nodestage.trainer import ImageLoader, pipeline


@pytest.mark.parametrize("fused", [True, False])
def test_the_stand_in_yields_what_dali_yields(tmp_path, monkeypatch, fused):
    for n in range(8):
        (folder := tmp_path / ("train", "val")[n // 6] / "ab"[n % 2]).mkdir(0o755, True, True)
        fractal = Image.effect_mandelbrot((150 + 9 * n, 130), (-2, -1, 1, 0.5), 20)
        fractal.save(folder / f"{n}.png")

    def batches():
        loader = ImageLoader(tmp_path, batch_size=4, image_size=96, device="cpu")
        return [*loader, *loader.validation()]

    expected, decode_crop = batches(), pipeline.decode_crop
    stand_in = runpy.run_path(str(Path(__file__).with_name("stand_in") / "nvidia/dali.py"))
    for name in ("Pipeline", "fn", "tensors", "types"):
        monkeypatch.setattr(pipeline, name, stand_in[name])
    monkeypatch.setattr(pipeline, "_INTERPOLATIONS", {})
    monkeypatch.setattr(pipeline, "decode_crop", lambda *a, **_: decode_crop(*a, fused=fused))
    for (images, labels, *_), (real, real_labels, *_) in zip(batches(), expected, strict=True):
        assert torch.equal(labels, real_labels) and images.shape == real.shape
        assert (images - real).abs().mean() < 0.1 * (images - real.flip(3)).abs().mean()
