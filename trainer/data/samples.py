"""One split's samples as a layout yields them, and what a job may say about reading them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from decimal import Decimal

from nodestage.errors import NodestageError
from nodestage.trainer.data.tree import FileSlice, Folder

_NUMBER = re.compile(r"[-+]?\d{1,18}([.,]\d{0,20})?([eE][-+]?\d\d?)?")


class Unlabelled(NodestageError):
    """There are images, but nothing says what they show. That is usual for a test split."""


class NoSamples(NodestageError):
    """A split has none here. On a node's share, other nodes may have some."""


@dataclass(frozen=True)
class DataKeys:
    """The job's keys of the same names. None leaves it to be found."""

    train_path: str | None = None
    train_labels: str | None = None
    val_path: str | None = None
    val_labels: str | None = None
    image_key: str | None = None
    label_key: str | None = None


@dataclass
class Samples:
    layout: str  # such as "class folders"
    numbered: bool = True  # whether labels that are all numbers are class numbers, and not names
    listed: int = 0  # how many a label file names
    missing: list[str] = field(default_factory=list)  # those of them that are not here
    # A place is how its samples' names begin, and the file that they lie in, if any.
    places: dict[tuple[str, str | None], int] = field(default_factory=dict)
    rows: list[tuple[int, str, int, int, str]] = field(default_factory=list)

    def add(
        self, prefix: str, name: str, container: FileSlice | None, length: int, label: str
    ) -> None:
        key = (prefix, container and container.file)
        place = self.places.setdefault(key, len(self.places))
        self.rows.append((place, name, container.offset if container else 0, length, label))

    def add_file(self, folder: Folder, name: str, label: str) -> None:
        self.add(folder.path, name, folder.files[name], folder.span(name).length, label)
        folder.tree.pulse()

    def also_in(self, other: Samples) -> dict[int, str]:
        """By row, the names of those that the other has too."""
        if not self.places.keys() & other.places.keys():
            return {}
        own, others = list(self.places), list(other.places)
        theirs = {(others[row[0]], row[1]) for row in other.rows}
        names = ((own[row[0]], row[1]) for row in self.rows)
        return {n: at[0] + name for n, (at, name) in enumerate(names) if (at, name) in theirs}


def whole_number(label: str) -> int | None:
    """pandas writes 3 as `3.0`, and NumPy as `3.000e+00`. But `3e5` may well be a name."""
    match = _NUMBER.fullmatch(label)
    if not match or (match[2] and not match[1]):
        return None
    number = Decimal(label.replace(",", "."))
    return int(number) if number == int(number) else None
