"""A dataset as an index of samples: (file, offset, length, label). All else works on that."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nodestage.errors import NodestageError

Ints = NDArray[np.int64]

WHOLE_FILE = -1
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
_VALIDATION_NAMES = ("val", "validation", "valid", "test")


@dataclass(frozen=True)
class SampleIndex:
    root: Path
    files: list[str]
    file: Ints
    offset: Ints
    length: Ints
    label: Ints

    def __len__(self) -> int:
        return len(self.label)

    def name(self, sample: int) -> str:
        return f"{self.root.name}/{self.files[self.file[sample]]}"

    def read(self, sample: int) -> bytes:
        fd = os.open(f"{self.root}/{self.files[self.file[sample]]}", os.O_RDONLY)
        try:
            length = int(self.length[sample])
            size = os.fstat(fd).st_size if length == WHOLE_FILE else length
            return os.pread(fd, size, int(self.offset[sample]))
        finally:
            os.close(fd)


@dataclass(frozen=True)
class Splits:
    classes: list[str]
    train: SampleIndex
    val: SampleIndex | None


def index_class_folders(dataset: Path) -> Splits:
    """Classes are the folders under `train/`, in sorted order, as torchvision numbers them."""
    splits = _find_splits(dataset)
    images = _images_by_class(splits["train"])
    if not images:
        raise NodestageError(
            f"There are no images in class folders under {splits['train'].name}/. "
            "The trainer expects train/CLASS/picture.jpg."
        )
    classes = sorted(images)
    train = _index(splits["train"], images, classes)
    for name in _VALIDATION_NAMES:
        held_out = _images_by_class(splits[name]) if name in splits else {}
        unknown = sorted(held_out.keys() - images.keys())
        if name == "test" and len(unknown) == len(held_out):
            continue  # unlabelled, as in test/images/
        if name in splits and (unknown or not held_out):
            found = f"has {', '.join(unknown[:5])}" if unknown else "has no class folders"
            raise NodestageError(
                f"{splits[name].name}/ {found}, unlike {splits['train'].name}/. Sort its images "
                "into folders named for the training classes."
            )
        if held_out:
            return Splits(classes, train, _index(splits[name], held_out, classes))
    return Splits(classes, train, None)


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _folders(parent: Path) -> list[Path]:
    return sorted(p for p in parent.iterdir() if p.is_dir() and not _is_litter(p.name))


def _find_splits(dataset: Path) -> dict[str, Path]:
    """Looks through wrapper folders, as archives often have one."""
    folders = _folders(dataset)
    while len(folders) == 1 and folders[0].name.lower() != "train" and not folders[0].is_symlink():
        folders = _folders(folders[0])
    splits = {folder.name.lower(): folder for folder in folders}
    if "train" not in splits:
        found = ", ".join(sorted(os.listdir(dataset))[:8])
        raise NodestageError(
            f"The dataset has no train/ folder; it holds {found}. The trainer expects "
            "train/CLASS/picture.jpg. For archives inside the dataset, set `unpack: nested`."
        )
    return splits


def _images_by_class(split: Path) -> dict[str, list[str]]:
    found = {}
    for folder in _folders(split):
        paths = []
        for parent, children, names in os.walk(folder):
            children[:] = [child for child in children if not _is_litter(child)]
            prefix = os.path.relpath(parent, split)
            paths += [
                f"{prefix}/{name}"
                for name in names
                if name.lower().endswith(_IMAGE_SUFFIXES) and not _is_litter(name)
            ]
        if paths:
            found[folder.name] = sorted(paths)
    return found


def _index(root: Path, images: dict[str, list[str]], classes: list[str]) -> SampleIndex:
    files = [path for name in classes for path in images.get(name, [])]
    counts = [len(images.get(name, [])) for name in classes]
    return SampleIndex(
        root,
        files,
        file=np.arange(len(files)),
        offset=np.zeros(len(files), np.int64),
        length=np.full(len(files), WHOLE_FILE),
        label=np.repeat(np.arange(len(classes)), counts),
    )
