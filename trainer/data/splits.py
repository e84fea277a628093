"""Finding where a dataset keeps each split, by the names of its folders, shards and lists."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from nodestage.errors import NodestageError
from nodestage.trainer.data import tables
from nodestage.trainer.data.tree import Folder, is_image

File = tuple[Folder, str]

TRAIN = "train"
HELD_OUT = ("val", "validation", "valid", "test")  # the first that a dataset has is validated on
_SPELLINGS = {"training": TRAIN, "testing": "test", **{name: name for name in (TRAIN, *HELD_OUT)}}
# Beside folders named like `seg_train`, this many others make them classes, like `bullet_train`.
_MOST_OTHERS = 2
_PACKED = re.compile(r".*\.(zip|tzst|zstd?)", re.IGNORECASE)
_LIST_DEPTH = 2


@dataclass
class SplitLocation:
    """Where one split is."""

    folders: list[Folder] = field(default_factory=list)
    shards: list[File] = field(default_factory=list)
    images: list[File] = field(default_factory=list)  # named one by one, through a pattern
    lists: list[File] = field(default_factory=list)
    certain: bool = True  # or else it is passed over if it makes no sense
    borrowed: bool = False  # it has no folder of its own, and is what a list picks from these

    @property
    def paths(self) -> set[str]:
        files = (folder.path + name for folder, name in self.shards + self.images)
        return {*files, *(folder.path for folder in self.folders)}

    def __str__(self) -> str:
        files = (folder.path + name for folder, name in self.shards + self.images)
        first, *more = [*map(str, self.folders), *files] or ["the dataset"]
        return first + (f" and {len(more):,} more" if more else "")


def role_of(name: str) -> str | None:
    """`train` for `ILSVRC2012_img_train`, `trainLabels.csv` or `train-00000-of-01024`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    roles = {_SPELLINGS[word.lower()] for word in words if word.lower() in _SPELLINGS}
    return roles.pop() if len(roles) == 1 else None


def find_places(root: Folder) -> tuple[Folder, dict[str, SplitLocation]]:
    """The folder inside any wrappers, and the splits that it has, by role."""
    level = root
    while not (places := _named_exactly(level) or _named_loosely(level)):
        inner = [folder for folder in level.folders.values() if not folder.is_tar]
        split = [folder for folder in inner if TRAIN in _named_exactly(folder)]
        if len(split) > 1:
            raise NodestageError(
                f"Both {split[0]} and {split[1]} have a train/ folder. Choose one with "
                "`train.train_path`."
            )
        split = [folder for folder in split if len(inner) <= _MOST_OTHERS + 1]
        full = split or [folder for folder in level.folders.values() if folder.has_samples]
        if len(full) != 1 or level.records or (not split and len(level.images) > _MOST_OTHERS):
            break
        level = full[0]
    return level, places


def _named_exactly(level: Folder) -> dict[str, SplitLocation]:
    plain = {f.name.lower(): f for f in level.folders.values() if not f.is_tar}
    if TRAIN not in plain or _is_vehicle(plain[TRAIN], level):
        return {}
    places = _by_role(level)
    for place in places.values():
        place.certain = False
    return places | {
        role: SplitLocation([plain[role]]) for role in (TRAIN, *HELD_OUT) if role in plain
    }


def _is_vehicle(train: Folder, level: Folder) -> bool:
    """Whether it is one more class, beside the likes of bus/, car/ and truck/."""
    if train.folders or not 0 < len(train.images) == len(train.files):
        return False
    others = [f for name, f in level.folders.items() if not f.is_tar and not role_of(name)]
    listed = any(name.lower().endswith(tables.SUFFIXES) for name in level.files)
    return not listed and sum(bool(folder.images) for folder in others) > _MOST_OTHERS


def _by_role(level: Folder) -> dict[str, SplitLocation]:
    places: dict[str, SplitLocation] = {}
    for name in sorted(level.folders):
        if role := role_of(name):
            places.setdefault(role, SplitLocation()).folders.append(level.folders[name])
    for name in level.records:
        if role := role_of(name):
            places.setdefault(role, SplitLocation()).shards.append((level, name))
    return places


def _named_loosely(level: Folder) -> dict[str, SplitLocation]:
    places = _by_role(level)
    others = [f for name, f in level.folders.items() if not role_of(name)]
    if not places or sum(folder.has_samples for folder in others) > _MOST_OTHERS:
        return {}
    for place in places.values():
        place.folders = [folder for folder in place.folders if folder.has_samples]
    places = {role: place for role, place in places.items() if place.paths}
    wrappers = [folder for place in places.values() for folder in place.folders]
    if len(wrappers) == 1 and TRAIN in _named_exactly(wrappers[0]):  # such as `my-test-data/`
        return {}
    return places


def find_lists(level: Folder, places: dict[str, SplitLocation]) -> list[File]:
    """The files that may hold labels: near the top, or at the top of a split."""
    tops = [folder for place in places.values() for folder in place.folders if not folder.is_tar]
    start = level
    while start.parent:
        start = start.parent
    found = dict.fromkeys([*_near(start, _LIST_DEPTH), *_near(level, _LIST_DEPTH), *tops])
    return [
        (folder, name)
        for folder in found
        for name in sorted(folder.files)
        # Kaggle's sample_submission.csv labels the test images with placeholders.
        if name.lower().endswith(tables.SUFFIXES) and "submission" not in name.lower()
    ]


def _near(folder: Folder, depth: int) -> Iterator[Folder]:
    yield folder
    if depth and len(folder.folders) < 10:  # more are classes or shards
        for name in sorted(folder.folders):
            if not folder.folders[name].is_tar:
                yield from _near(folder.folders[name], depth - 1)


def place_at(root: Folder, path: str) -> SplitLocation:
    """What a path or a pattern names. It may leave out wrapper folders and `.tar`."""
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
    level = root
    while True:
        place = SplitLocation()
        for pattern in _expanded("/".join(parts)):
            _collect(level, pattern.split("/") if pattern else [], place)
        if place.paths or place.lists or len(level.folders) != 1:
            return place
        (level,) = level.folders.values()


def _expanded(pattern: str) -> list[str]:
    """WebDataset's `shard-{000..146}.tar`."""
    if not (match := re.search(r"\{(\d{1,6})\.\.(\d{1,6})\}", pattern)):
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    return [pattern.replace(match[0], str(n).zfill(len(match[1])), 1) for n in numbers]


def _collect(folder: Folder, parts: list[str], place: SplitLocation) -> None:
    if not parts:
        place.folders.append(folder)
        return
    part, *rest = parts
    exact = part in folder.folders or part in folder.files
    for name in [part] if exact else sorted([*folder.folders, *folder.files]):
        inner = folder.folders.get(name)
        if not (exact or fnmatch.fnmatchcase(name, part) or (inner and inner.name == part)):
            continue
        if inner:
            _collect(inner, rest, place)
        elif rest:
            continue
        elif name.lower().endswith(tables.SUFFIXES):
            place.lists.append((folder, name))
        elif is_image(name):
            place.images.append((folder, name))
        elif exact or not name.lower().endswith((".idx", ".index", ".json")):
            place.shards.append((folder, name))


def describe_contents(folder: Folder) -> str:
    """For an error's message."""
    while not folder.files and len(folder.folders) == 1:
        (folder,) = folder.folders.values()
    names = sorted([*folder.folders, *folder.files])
    shown = ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
    packed = any(_PACKED.fullmatch(name) for name in folder.files)
    hint = " For archives inside the dataset, set `unpack: nested`." * packed
    return f"{folder if folder.path else 'It'} holds {shown or 'nothing'}.{hint}"
