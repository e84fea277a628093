"""WebDataset: each image has its label beside it, in a file of the same name, such as `7.cls`."""

from __future__ import annotations

import json

from nodestage.errors import NodestageError
from nodestage.system.text import decode_unicode
from nodestage.trainer.data.samples import DataKeys, Samples
from nodestage.trainer.data.tree import Folder

_USUAL = ("cls", "class", "label", "cls.txt")


def label_suffix(folders: list[Folder], choices: DataKeys) -> str | None:
    """The suffix of the label files, if that is how these images are labelled."""
    suffixes = [_parts(choices.label_key)[0]] if choices.label_key else _USUAL
    for folder in folders:
        if len(folder.files) > len(folder.images):
            for suffix in suffixes:
                if any(_sidecar(folder, name, suffix) for name in folder.images[:100]):
                    return suffix
    return None


def read_sidecars(folders: list[Folder], suffix: str, choices: DataKeys) -> Samples:
    samples = Samples("WebDataset")
    field = _parts(choices.label_key or "")[1]
    ending = f".{choices.image_key.lstrip('.')}".lower() if choices.image_key else ""
    for folder in folders:
        images: dict[str, list[str]] = {}
        for name in (name for name in folder.images if name.lower().endswith(ending)):
            if not (sidecar := _sidecar(folder, name, suffix)):
                raise NodestageError(
                    f"{folder.path}{name} has no .{suffix} file with its label, unlike the other "
                    "images. Add one, or leave the image out."
                )
            images.setdefault(sidecar, []).append(name)
        for sidecar, names in images.items():
            name = _the_image(folder, names, sidecar.removesuffix(suffix))
            samples.add_file(folder, name, _label(folder, sidecar, field))
    if not samples.rows:
        raise NodestageError(f"No image's name ends in {ending}. Correct `train.image_key`.")
    return samples


def _parts(label_key: str) -> tuple[str, str]:
    """`json:label` is that field of the `.json` file."""
    suffix, _, field = label_key.lstrip(".").partition(":")
    return suffix, field or "label" * suffix.endswith("json")


def _sidecar(folder: Folder, image: str, suffix: str) -> str | None:
    stem = image
    while stem := stem.rpartition(".")[0]:
        if f"{stem}.{suffix}" in folder.files:
            return f"{stem}.{suffix}"
    return None


def _the_image(folder: Folder, names: list[str], key: str) -> str:
    """Of `7.jpg` and `7.seg.png`, the first."""
    plain = [name for name in names if "." not in name[len(key) :]] or names
    if len(plain) > 1:
        raise NodestageError(
            f"The sample {folder.path}{key[:-1]} has several images. Set `train.image_key` to one "
            f"of {', '.join(name[len(key) :] for name in names)}."
        )
    return plain[0]


def _label(folder: Folder, name: str, field: str) -> str:
    content = folder.read(name)
    try:
        text = decode_unicode(content).strip()
        label = json.loads(text)[field] if field else text
    except (ValueError, KeyError, TypeError):
        label = None
    if not isinstance(label, str | int | float) or len(str(label).splitlines()) != 1:
        wanted = f"JSON with the field {field}" if field else "one label"
        raise NodestageError(
            f"{folder.path}{name} does not hold {wanted}. Mend it, or set `train.label_key`."
        )
    return str(label)
