"""A dataset as an index of samples: (file, offset, length, label). All else works on that."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nodestage.errors import NodestageError

Ints = NDArray[np.int64]
Census = dict[str, dict[str, int]]  # by split and class, how many images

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


class ClassFolders:
    """The images on this node: the whole dataset, or a share of it."""

    def __init__(self, dataset: Path) -> None:
        self._folders = _find_splits(dataset)
        names = (name for name in ("train", *_VALIDATION_NAMES) if name in self._folders)
        self._images = {name: _images_by_class(self._folders[name]) for name in names}
        if not self._images["train"]:
            raise NodestageError(
                f"There are no images in class folders under {self._folders['train'].name}/. "
                "The trainer expects train/CLASS/picture.jpg."
            )

    @property
    def census(self) -> Census:
        return {name: {c: len(p) for c, p in found.items()} for name, found in self._images.items()}

    def splits(self, shares: Sequence[Census] = ()) -> Splits:
        """Classes are the folders under `train/`, in sorted order, as torchvision numbers them.

        `shares` is every node's census, if each has only a part, which may lack a class.
        """
        everywhere: dict[str, set[str]] = {}
        for census in shares or [self.census]:
            for name, counts in census.items():
                everywhere.setdefault(name, set()).update(counts)
        classes = sorted(everywhere["train"])
        for name in (name for name in _VALIDATION_NAMES if name in everywhere):
            unknown = sorted(everywhere[name] - everywhere["train"])
            if name == "test" and len(unknown) == len(everywhere[name]):
                continue  # unlabelled, as in test/images/
            if unknown or not everywhere[name]:
                found = f"has {', '.join(unknown[:5])}" if unknown else "has no class folders"
                raise NodestageError(
                    f"{name}/ {found}, unlike train/. Sort its images into folders named for "
                    "the training classes."
                )
            return Splits(classes, self._index("train", classes), self._index(name, classes))
        return Splits(classes, self._index("train", classes), None)

    def _index(self, name: str, classes: list[str]) -> SampleIndex:
        return _index(self._folders.get(name, Path(name)), self._images.get(name, {}), classes)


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
