"""The table that every reader gives for a split, and the job's keys that guide the readers."""

from __future__ import annotations

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from nodestage.errors import NodestageError
from nodestage.trainer.data.tree import Folder, Tree

NONE = "none"  # as `val_path` or `val_rows`
_NUMBER = re.compile(r"[-+]?\d{1,18}([.,]\d{0,20})?([eE][-+]?\d\d?)?")

Numbers = NDArray[np.uint32]


class Unlabelled(NodestageError):
    """There are images, but nothing says what they show. That is usual for a test split."""


class NoSamples(NodestageError):
    """A split has no samples here. On a node's share, other nodes may have some."""


@dataclass(frozen=True)
class DataKeys:
    """The job's keys of the same names. None leaves it to be found."""

    train_path: str | None = None
    train_labels: str | None = None
    val_path: str | None = None
    val_labels: str | None = None
    image_key: str | None = None
    label_key: str | None = None
    val_rows: str | None = None
    train_rows: str | None = None
    class_from: str | None = None
    ignore: list[str] = field(default_factory=list)


class Samples:
    """A split's samples in order: each is a file's number in the tree, and a label."""

    def __init__(self, tree: Tree, layout: str, numbered: bool = True) -> None:
        self.tree = tree
        self.layout = layout  # such as "class folders", or a list's path
        self.numbered = numbered  # whether labels that are all numbers are class numbers
        self.class_names: list[str] = []  # of those numbers, if the data has them
        self.codes: dict[str, int] = {}  # each label's number in `labels`
        self.used = array("I")  # the files that were read for it, other than images
        self.listed = 0  # how many images a label file names
        self.missing = bytearray()  # a line for each of them that is not here
        self.notes: list[str] = []
        self.doubts: list[str] = []  # why this reading may be wrong, with the key that settles it
        self._images, self._labels = array("I"), array("I")

    def __len__(self) -> int:
        return len(self._images)

    @property
    def images(self) -> Numbers:
        return np.frombuffer(self._images, np.uint32)

    @property
    def labels(self) -> Numbers:
        return np.frombuffer(self._labels, np.uint32)

    def add(self, images: Sequence[int], label: str) -> None:
        code = self.codes.setdefault(label, len(self.codes))
        self._images.extend(images)
        self._labels.extend([code] * len(images))

    def replace(self, images: Numbers, labels: Numbers) -> None:
        self._images, self._labels = array("I", images.tobytes()), array("I", labels.tobytes())

    def mark_used(self, folder: Folder, name: str) -> None:
        if folder.tree is self.tree and (number := folder.files.number_of(name)) is not None:
            self.used.append(number)

    def label_counts(self) -> dict[str, int]:
        """How many samples each label has, in the labels' sorted order."""
        counts = np.bincount(self.labels, minlength=len(self.codes)).tolist()
        return {label: counts[code] for label, code in sorted(self.codes.items()) if counts[code]}

    def groups_alike(self, other: Samples) -> bool:
        """Whether both have the same images in the same classes, whatever those are called."""
        own, theirs = np.argsort(self.images), np.argsort(other.images)
        if not np.array_equal(self.images[own], other.images[theirs]):
            return False
        pairs = np.unique(
            self.labels[own].astype(np.uint64) << np.uint64(32) | other.labels[theirs]
        )
        return len(pairs) == len(self.label_counts()) == len(other.label_counts())


def whole_number(label: str) -> int | None:
    """The label as an integer: pandas writes 3 as `3.0`, and NumPy as `3.000e+00`.

    `3e5` is left alone, as it may well be a name.
    """
    match = _NUMBER.fullmatch(label)
    if not match or (match[2] and not match[1]):
        return None
    number = Decimal(label.replace(",", "."))
    return int(number) if number == int(number) else None
