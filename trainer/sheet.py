"""Writes some augmented training images with their labels, for the report to show."""

from __future__ import annotations

import base64
import io
from pathlib import Path

import torch

from nodestage.protocol.codec import encode
from nodestage.protocol.data_summary import SHEET_FILE, SHEET_FORMAT, SampleSheet, SheetSample
from nodestage.system.files import write_json
from nodestage.trainer.data.dataset import Data
from nodestage.trainer.learner import DeviceBatch
from nodestage.trainer.preprocessing import Preprocessing

_MOST_SAMPLES = 24
_MOST_SIDE = 112


def write_sheet(logs: Path, taken: DeviceBatch, data: Data, preprocessing: Preprocessing) -> None:
    """Write the start of a batch. It is only read, so training is the same with or without."""
    from PIL import Image  # comes with torchvision

    assert data.train and data.train.index is not None
    count = min(taken.batch.counted, _MOST_SAMPLES)
    images = taken.images[:count].float().cpu().permute(0, 2, 3, 1)
    images = images * torch.tensor(preprocessing.std) + torch.tensor(preprocessing.mean)
    pixels = (images * 255).round().clamp(0, 255).byte().contiguous().numpy()
    samples = []
    for n, label in enumerate(taken.labels[:count].tolist()):
        image = Image.fromarray(pixels[n])
        image.thumbnail((_MOST_SIDE, _MOST_SIDE))
        image.save(png := io.BytesIO(), "PNG")
        name = data.train.index.name(int(taken.batch.samples[n]))
        encoded = base64.b64encode(png.getvalue()).decode("ascii")
        samples.append(SheetSample(name, data.summary.classes[label], encoded))
    splits = {"Training": data.train, "Validation": data.val}
    found = [f"{use}: {s.samples:,} images in {s.description}" for use, s in splits.items() if s]
    found += [f"Not used: {files}" for files in data.summary.left_out]
    write_json(logs / SHEET_FILE, encode(SampleSheet(SHEET_FORMAT, found, samples)))
