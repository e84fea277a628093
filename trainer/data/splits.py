"""Finds where a dataset keeps each split, by the names of its folders, shards and lists."""

from __future__ import annotations

import bisect
import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from nodestage.errors import NodestageError
from nodestage.trainer.data.tree import Folder, is_image

File = tuple[Folder, str]

TRAIN = "train"
HELD_OUT = ("val", "validation", "valid", "test")  # the first that a dataset has is validated on
_SPELLINGS = {"training": TRAIN, "testing": "test", **{name: name for name in (TRAIN, *HELD_OUT)}}
_WORDS = {**_SPELLINGS, "dev": "val", "eval": "val"}
_HELD_OUT_NAME = re.compile(
    r"(val|valid|validation|test|testing|dev|eval|h[eo]ld[-_]?out)"
    r"([-_ ]?(set|list|split|data|image|img|file)s?)?(?![a-z])",
    re.IGNORECASE,
)
# Columns that give each row's split. By a flag's title, the split where it is set and where not.
SPLIT_TITLES = ("split", "set", "subset", "partition", "phase")
SPLIT_FLAGS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", TRAIN)),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage", "istrainingimg"), (TRAIN, "val")),
    "istest": ("test", TRAIN),
}
# Beside folders named like `seg_train`, this many others make them classes, like `bullet_train`.
_MOST_OTHERS = 2
TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".json", ".jsonl", ".ndjson", ".parquet")
_RANGE = re.compile(r"\{(\d{1,6})\.\.(\d{1,6})\}")  # WebDataset's `shard-{000..146}.tar`
_LIST_DEPTH = 2
_NOT_A_WORD = re.compile(r"[\W_]")


@dataclass
class SplitLocation:
    """Where one split is."""

    folders: list[Folder] = field(default_factory=list)
    shards: list[File] = field(default_factory=list)
    images: list[File] = field(default_factory=list)  # named one by one, through a pattern
    lists: list[File] = field(default_factory=list)
    certain: bool = True  # or else it is passed over if it makes no sense
    borrowed: bool = False  # it has no folder of its own, and is what a list picks from these
    absent: list[str] = field(default_factory=list)  # members of the job's range that are not here

    def walk(self) -> list[Folder]:
        """Every folder in it."""
        chosen: dict[Folder, list[int]] = {}
        for folder, name in self.images:
            chosen.setdefault(folder, []).append(folder.files.number_of(name) or 0)
        parts = [folder.with_images(sorted({*numbers})) for folder, numbers in chosen.items()]
        return [inner for folder in self.folders for inner in folder.walk()] + parts

    @property
    def size(self) -> int:
        return len(self.folders) + len(self.shards) + len(self.images) + len(self.lists)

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


def spelled_role(word: str) -> str | None:
    """The role of a word that is just a split's name."""
    return _WORDS.get(word.lower())


def sounds_held_out(name: str, whole: bool = False) -> bool:
    """Whether a name suggests held-out samples. `dev.txt` and `testset` do, and have no role.

    With `whole` it must say nothing else, as `test_tube` may well be a class.
    """
    if whole:
        return bool(_HELD_OUT_NAME.fullmatch(name))
    return role in HELD_OUT if (role := role_of(name)) else bool(_HELD_OUT_NAME.match(name))


def plain(title: str) -> str:
    """A column's title as it is compared."""
    return _NOT_A_WORD.sub("", title.lower())


def roles_like(role: str) -> set[str]:
    """The roles whose lists serve this one: `valid.txt` may label `val/`."""
    return {role} if role in (TRAIN, "test") else set(HELD_OUT) - {"test"}


def find_locations(root: Folder) -> tuple[Folder, dict[str, SplitLocation]]:
    """The folder inside any wrappers, and the splits that it has, by role."""
    level = root
    while not (locations := _named_exactly(level) or _named_loosely(level)):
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
    return level, locations


def _named_exactly(level: Folder) -> dict[str, SplitLocation]:
    loose = {f.name.lower(): f for f in level.folders.values() if not f.is_tar}
    if TRAIN not in loose or _is_vehicle(loose[TRAIN], level):
        return {}
    locations = _by_role(level)
    for location in locations.values():
        location.certain = False
    return locations | {
        role: SplitLocation([loose[role]]) for role in (TRAIN, *HELD_OUT) if role in loose
    }


def _is_vehicle(train: Folder, level: Folder) -> bool:
    """Whether it is one more class, beside the likes of bus/, car/ and truck/."""
    if train.folders or not 0 < len(train.images) == len(train.files):
        return False
    others = [f for name, f in level.folders.items() if not f.is_tar and not role_of(name)]
    listed = any(name.lower().endswith(TEXT_SUFFIXES) for name in level.other_names())
    return not listed and sum(bool(folder.images) for folder in others) > _MOST_OTHERS


def _by_role(level: Folder) -> dict[str, SplitLocation]:
    locations: dict[str, SplitLocation] = {}
    for name in sorted(level.folders):
        if role := role_of(name):
            locations.setdefault(role, SplitLocation()).folders.append(level.folders[name])
    for name in level.records:
        if role := role_of(name):
            locations.setdefault(role, SplitLocation()).shards.append((level, name))
    return locations


def _named_loosely(level: Folder) -> dict[str, SplitLocation]:
    locations = _by_role(level)
    others = [f for name, f in level.folders.items() if not role_of(name)]
    if not locations or sum(folder.has_samples for folder in others) > _MOST_OTHERS:
        return {}
    for location in locations.values():
        location.folders = [folder for folder in location.folders if folder.has_samples]
    locations = {role: location for role, location in locations.items() if location.paths}
    wrappers = [folder for location in locations.values() for folder in location.folders]
    if len(wrappers) == 1 and TRAIN in _named_exactly(wrappers[0]):  # such as `my-test-data/`
        return {}
    return locations


def find_lists(level: Folder, locations: dict[str, SplitLocation]) -> list[File]:
    """The files that may hold labels: near the top, or at the top of a split."""
    tops = [
        folder
        for location in locations.values()
        for folder in location.folders
        if not folder.is_tar
    ]
    start = level
    while start.parent:
        start = start.parent
    found = dict.fromkeys([*_near(start, _LIST_DEPTH), *_near(level, _LIST_DEPTH), *tops])
    return [
        (folder, name)
        for folder in found
        for name in folder.other_names()
        # Kaggle's sample_submission.csv labels the test images with placeholders.
        if name.lower().endswith(TABLE_SUFFIXES) and "submission" not in name.lower()
        if folder.path + name not in folder.tree.parquet and not _is_beside_image(folder, name)
    ]


def _is_beside_image(folder: Folder, name: str) -> bool:
    """Whether it is `7.json` beside `7.jpg`."""
    stem = name.rpartition(".")[0]
    row = bisect.bisect_left(folder.files, f"{stem}.")
    near = (folder.files[n] for n in range(row, min(row + 8, len(folder.files))))
    return not role_of(stem) and any(is_image(n) and n.rpartition(".")[0] == stem for n in near)


def _near(folder: Folder, depth: int) -> Iterator[Folder]:
    yield folder
    if depth and len(folder.folders) < 10:  # more are classes or shards
        for name in sorted(folder.folders):
            if not folder.folders[name].is_tar:
                yield from _near(folder.folders[name], depth - 1)


def location_at(root: Folder, path: str) -> SplitLocation:
    """What a path or a pattern names. It may leave out wrapper folders and `.tar`."""
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
    level = root
    while True:
        location = SplitLocation()
        for pattern in _expanded("/".join(parts)):
            before = location.size
            _collect(level, pattern.split("/") if pattern else [], location)
            if location.size == before and _RANGE.search(path):
                location.absent.append(pattern)
        if location.paths or location.lists or len(level.folders) != 1:
            return location
        (level,) = level.folders.values()


def _expanded(pattern: str) -> list[str]:
    if not (match := _RANGE.search(pattern)):
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    return [pattern.replace(match[0], str(n).zfill(len(match[1])), 1) for n in numbers]


def _collect(folder: Folder, parts: list[str], location: SplitLocation) -> None:
    if not parts:
        location.folders.append(folder)
        return
    part, *rest = parts
    exact = part in folder.folders or part in folder.files
    for name in [part] if exact else sorted([*folder.folders, *folder.files]):
        inner = folder.folders.get(name)
        if not (exact or fnmatch.fnmatchcase(name, part) or (inner and inner.name == part)):
            continue
        if inner:
            _collect(inner, rest, location)
        elif rest:
            continue
        elif folder.path + name in folder.tree.parquet:
            location.shards.append((folder, name))
        elif name.lower().endswith(
            TEXT_SUFFIXES if not exact and part.endswith("*") else TABLE_SUFFIXES
        ):
            location.lists.append((folder, name))
        elif is_image(name):
            location.images.append((folder, name))
        elif exact or not name.lower().endswith((".idx", ".index", *TABLE_SUFFIXES)):
            location.shards.append((folder, name))
