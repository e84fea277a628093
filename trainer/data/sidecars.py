"""Reads WebDataset: each image has its label beside it in a file of its name, such as `7.cls`."""

from __future__ import annotations

import itertools
import json
import re

from nodestage.errors import NodestageError
from nodestage.system.text import decode_unicode
from nodestage.trainer.data import limits
from nodestage.trainer.data.samples import DataKeys, Samples
from nodestage.trainer.data.tree import Folder

_ONE_LABEL = re.compile(r"[^\r\n]{1,4096}")
_USUAL = ("cls", "class", "label", "cls.txt")


def label_suffix(folders: list[Folder], keys: DataKeys) -> str | None:
    """The suffix of the label files, if that is how these images are labelled."""
    suffixes = [_parts(keys.label_key)[0]] if keys.label_key else _USUAL
    for folder in folders:
        if len(folder.files) > len(folder.images):
            for suffix in suffixes:
                if any(
                    _sidecar(folder, name, suffix)
                    for name in itertools.islice(folder.image_names(), 100)
                ):
                    return suffix
    return None


def read_sidecars(folders: list[Folder], suffix: str, keys: DataKeys) -> Samples:
    samples = Samples(folders[0].tree, "WebDataset")
    field = _parts(keys.label_key or "")[1]
    ending = f".{keys.image_key.lstrip('.')}".lower() if keys.image_key else ""
    for folder in folders:
        images: dict[str, list[str]] = {}
        for name in (name for name in folder.image_names() if name.lower().endswith(ending)):
            if not (sidecar := _sidecar(folder, name, suffix)):
                raise NodestageError(
                    f"{folder.path}{name} has no .{suffix} file with its label, unlike the other "
                    "images. Add one, or list the image in `train.ignore`."
                )
            images.setdefault(sidecar, []).append(name)
        for sidecar, names in images.items():
            name = _the_image(folder, names, sidecar.removesuffix(suffix))
            samples.add([folder.files.number_of(name) or 0], read_label(folder, sidecar, field))
            samples.mark_used(folder, sidecar)
            folder.tree.advanced()
    if not samples:
        raise NodestageError(f"No image's name ends in {ending}. Correct `train.image_key`.")
    return samples


def _parts(label_key: str) -> tuple[str, str]:
    """The suffix and the field: `json:label` is that field of the `.json` file."""
    suffix, _, field = label_key.lstrip(".").partition(":")
    return suffix, field or "label" * suffix.endswith("json")


def _sidecar(folder: Folder, image: str, suffix: str) -> str | None:
    stem = image
    while stem := stem.rpartition(".")[0]:
        if f"{stem}.{suffix}" in folder.files:
            return f"{stem}.{suffix}"
    return None


def _the_image(folder: Folder, names: list[str], key: str) -> str:
    """The sample's main image: of `7.jpg` and `7.seg.png`, the first."""
    plain = [name for name in names if "." not in name[len(key) :]] or names
    if len(plain) > 1:
        raise NodestageError(
            f"The sample {folder.path}{key[:-1]} has several images. Set `train.image_key` to one "
            f"of {', '.join(name[len(key) :] for name in names)}."
        )
    return plain[0]


def read_label(folder: Folder, name: str, field: str) -> str:
    content = folder.read(name, limits.SIDECAR_BYTES)
    try:
        text = decode_unicode(content).strip()
        label = json.loads(text)[field] if field else text
    except (ValueError, KeyError, TypeError, RecursionError):
        label = None
    if not isinstance(label, str | int | float) or not _ONE_LABEL.fullmatch(str(label)):
        wanted = f"JSON with the field {field}" if field else "one label"
        raise NodestageError(
            f"{folder.path}{name} does not hold {wanted}. Mend it, or set `train.label_key`."
        )
    return str(label)
