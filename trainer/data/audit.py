"""Accounts for every file: it is a sample, was read for labels, or is left out for a reason.

Where a file that was not used could change the classes, labels or splits, the split gets a
*doubt*, which stops a new job before it trains.
"""

from __future__ import annotations

import itertools
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Iterable, Iterator

import numpy as np

from nodestage.errors import NodestageError
from nodestage.trainer.data import folders as class_folders
from nodestage.trainer.data import formats, sidecars
from nodestage.trainer.data.layouts import SplitReader
from nodestage.trainer.data.samples import NONE, Samples
from nodestage.trainer.data.splits import (
    TABLE_SUFFIXES,
    TRAIN,
    SplitLocation,
    role_of,
    sounds_held_out,
)
from nodestage.trainer.data.tree import TAR_SUFFIX, Folder, is_image
from nodestage.trainer.data.unused_tables import UnusedTables

_DOCUMENT = re.compile(
    r"(readme|licen[cs]e|copying|notice|credits|(.*(check|md5|sha|\d|[-_.]))?sums?\b|.*submission).*",
    re.IGNORECASE,
)
_DOCUMENT_FOLDERS = ("docs", "assets", "figures")
_NO_IMAGE = re.compile(r".*\.(cls|json|txt|xml|csv|md|db|ini|idx|py|ya?ml|mat|html?)", re.I | re.S)
_ARCHIVE_SUFFIX = re.compile(rf"{TAR_SUFFIX.pattern}|\.zip\Z", re.IGNORECASE)
_MOST_TABLES = 100  # in one folder. More belong to single images.
_MOST_SNIFFED = 20  # files in one folder
_PEEKED_MEMBERS = 200

Splits = dict[str, tuple[SplitLocation, Samples]]


class Audit:
    """`run` counts what was left out in the tree's `left_out`, and adds doubts to the splits."""

    def __init__(self, reader: SplitReader, splits: Splits) -> None:
        self._reader, self._splits = reader, splits
        self._tree, self._keys = reader.tree, reader.keys
        self._folders = list(self._tree.root.walk(open_tars=False))
        self._taken = np.zeros(self._tree.file_count, bool)
        for _, samples in splits.values():
            self._taken[samples.images] = self._taken[samples.used] = True
        used = (f for f in self._tree.lists if self._taken[f.first : f.first + len(f)].any())
        self._containers_in_use = {None, *(files.container for files in used)}
        self._tables = UnusedTables(reader, splits, self._folders)
        # By a folder's path, the split whose samples are sought in it. Training goes first.
        self._role_at = {
            folder.path: role
            for role, (location, _) in reversed(splits.items())
            for top in location.folders
            for folder in top.walk(open_tars=False)
        }
        self._doubted: set[tuple[str, str]] = set()

    def run(self) -> None:
        for folder in self._folders:
            self._images(folder)
            self._other_files(folder)
            for inner in folder.folders.values():
                if inner.is_unopened_tar:
                    self._archive(folder, str(inner))
            self._tree.advanced()
        if TRAIN in self._splits:
            self._held_out_names()
            self._unread_labels()

    def _doubt(self, role: str, kind: str, text: str) -> None:
        """Only the first of each kind is kept."""
        if (role, kind) not in self._doubted:
            self._doubted.add((role, kind))
            self._splits[role][1].doubts.append(text)

    def _by_folders(self, role: str | None) -> bool:
        return role is not None and self._splits[role][1].layout == class_folders.LAYOUT

    def _images(self, folder: Folder) -> None:
        files, role = folder.files, self._role_at.get(folder.path)
        numbers = np.asarray(folder.images, np.int64)
        if self._tree.parquet:
            numbers = np.array([n for n, f in enumerate(files, files.first) if is_image(f)], int)
        if not len(unused := numbers[~self._taken[numbers]]):
            return
        example = self._tree.path_of(int(unused[0]))
        if role is None:
            reason = self._outside(folder.path)
        elif self._splits[role][1].listed:
            reason = "images that no list in use names"
        elif self._by_folders(role):
            reason = "images that lie in no class folder"
            if files.container not in self._containers_in_use:
                self._packed(role, map(self._tree.path_of, unused.tolist()))
            elif len(unused) > len(self._splits[role][1]):
                self._doubt(
                    role,
                    reason,
                    f"Most images, such as {example}, lie in no class folder. Name their label "
                    "file in `train.train_labels`, or list them in `train.ignore`.",
                )
        else:
            reason = f"images beside the samples of {self._splits[role][1].layout}"
        self._tree.leave_out(reason, example, len(unused))

    def _outside(self, path: str) -> str:
        locations = self._reader.locations.values()
        if any(path.startswith(tuple(each.paths)) for each in locations):
            return "in a split that is not used, or has no labels"
        return "outside the splits that are used"

    def _other_files(self, folder: Folder) -> None:
        files, role = folder.files, self._role_at.get(folder.path)
        names = [n for n in folder.other_names() if not self._taken[files.number_of(n)]]
        many = sum(name.lower().endswith(TABLE_SUFFIXES) for name in names) > _MOST_TABLES
        records, sniffed = set(folder.records), 0
        for name in names:
            path, reason = folder.path + name, "neither images nor labels"
            if name in records:
                reason = self._outside(path)
            elif kind := formats.skipped_image(name):
                reason = f"images in {kind}"
                if folder.images or folder.name.lower() not in _DOCUMENT_FOLDERS:
                    self._skipped(role, path, f"are in {kind}. Convert them to JPEG or PNG")
            elif name.lower().endswith(".zip"):
                self._archive(folder, path)
                continue
            elif _DOCUMENT.fullmatch(name):
                reason = "documentation, checksums or a sample submission"
            elif name.lower().endswith(TABLE_SUFFIXES):
                reason = "annotations of single images"
                if not self._tables.is_of_one_image(name, many):
                    reason, doubts = self._tables.examine((folder, name))
                    for doubted, text in doubts:
                        self._doubt(doubted, path, text)
            elif role and sniffed < _MOST_SNIFFED and not _NO_IMAGE.fullmatch(name):
                sniffed += 1
                if formats.is_misnamed_image(folder, name):
                    self._skipped(role, path, "lack an image's suffix. Rename them")
            self._tree.leave_out(reason, path)
        if role and self._by_folders(role) and not self._keys.class_from:
            self._json_sidecars(role, folder, [n for n in names if n.endswith(".json")])

    def _skipped(self, role: str | None, path: str, what: str) -> None:
        """Doubt a split that has this image among its samples, unless a list chooses those."""
        tops = self._splits[role][0].folders if role else []
        beside_classes = any(path.rpartition("/")[0] == top.path[:-1] for top in tops[:2])
        if role and not self._splits[role][1].listed and not (beside_classes and len(tops) == 1):
            name = path.rpartition("/")[2]
            pattern = f"*.{name.rpartition('.')[2]}" if "." in name else path
            self._doubt(
                role,
                pattern,
                f"Images such as {path} {what}, or leave them out with "
                f'`train.ignore: ["{pattern}"]`.',
            )

    def _json_sidecars(self, role: str, folder: Folder, names: list[str]) -> None:
        """Doubt a class folder whose images have different labels in their own JSON files."""
        labels = set()
        for name in names[:: len(names) // _MOST_SNIFFED + 1] if folder.images else ():
            try:
                labels.add(sidecars.read_label(folder, name, "label"))
            except NodestageError:
                return
        if len(labels) > 1:
            self._doubt(
                role,
                "json",
                f"Files such as {folder.path}{names[0]} have labels that differ from the folders. "
                "Use them with `train.label_key: json:label`, or the folders with "
                "`train.class_from: top`.",
            )

    def _archive(self, folder: Folder, path: str) -> None:
        self._tree.leave_out("archives that were not opened", path)
        role, name = self._role_at.get(folder.path), path.rpartition("/")[2]
        if role and not self._splits[role][1].listed and role_of(name) in (None, role):
            members = filter(is_image, _peek(self._tree.on_disk(path)))
            self._packed(role, (f"{path}/{member}" for member in members))

    def _packed(self, role: str, paths: Iterable[str]) -> None:
        """Doubt a split with images in an archive, unless they lie unpacked in their class too."""
        images = self._reader.lists.images_in(self._folders)
        for path in itertools.islice(paths, _PEEKED_MEMBERS):
            folders = {_ARCHIVE_SUFFIX.sub("", part) for part in path.split("/")[:-1]}
            copies = (own for n, own in images.named(path) if self._taken[images.numbers[n]])
            if not any(posixpath.basename(posixpath.dirname(own)) in folders for own in copies):
                self._doubt(
                    role,
                    "archive",
                    f"Images in an archive, such as {path}, are not read. Set `unpack: nested` for "
                    "the dataset, or list the archive in `train.ignore`.",
                )
                return

    def _held_out_names(self) -> None:
        """Doubt training samples that come from a folder or shard named for another split."""
        (location, samples), tree = self._splits[TRAIN], self._tree
        if samples.listed:
            return
        holders = np.unique(np.searchsorted(tree.firsts, samples.images, "right") - 1)
        tops = {folder.path for folder in location.folders}
        for path, name, packed in (p for n in holders for p in _parts(tree.lists[n].prefix, tops)):
            is_class = self._by_folders(TRAIN) and name in samples.codes
            held_out = sounds_held_out(name, whole=is_class or not packed)
            if held_out and not (is_class and self._keys.class_from == "top"):
                self._doubt(
                    TRAIN,
                    "held out",
                    f"{path} is named like a held-out split, and would be trained on. Name each "
                    "split's own folders or shards in `train.train_path` and `train.val_path`, as "
                    "in `*/train`, or list it in `train.ignore`."
                    + " If it is a class, set `train.class_from: top`."
                    * is_class,
                )
                return

    def _unread_labels(self) -> None:
        """Doubt class folders beside a spreadsheet, or beside what may hold their only splits."""
        keys = self._keys
        if not self._by_folders(TRAIN) or keys.class_from:
            return
        split = self._reader.locations or keys.train_path or keys.val_path not in (None, NONE)
        for path in formats.unread_label_files(self._tree.root):
            if not split or path.lower().endswith((".xlsx", ".xls", ".ods")):
                self._doubt(
                    TRAIN,
                    "unread",
                    f"{path} may hold labels or splits, in a format that is not read. Save them as "
                    "CSV files for `train.train_labels` and `train.val_labels`, or list it in "
                    "`train.ignore` to train on every image by its folder.",
                )


def _parts(prefix: str, tops: set[str]) -> Iterator[tuple[str, str, bool]]:
    """For each folder or shard on a sample's path below `tops`: its path, name, and if packed."""
    is_shard = not prefix.endswith("/")
    parts = (prefix.rpartition(", ")[0] if is_shard else prefix[:-1]).split("/")
    path, below = "", False
    for n, part in enumerate(parts, 1):
        below, name = below or path in tops, TAR_SUFFIX.sub("", part)
        if below:
            yield path + part, name, name != part or (is_shard and n == len(parts))
        path += f"{part}/"


def _peek(file: str) -> Iterator[str]:
    """The names of an archive's first members. None if it is broken, or lies in another."""
    try:
        if file.lower().endswith(".zip"):
            with zipfile.ZipFile(file) as archive:
                names = archive.namelist()[:_PEEKED_MEMBERS]
        else:
            with tarfile.open(file, "r|*") as tar:
                first = itertools.islice(tar, _PEEKED_MEMBERS)
                names = [
                    m.name
                    for m in itertools.takewhile(lambda m: m.offset + m.size < 1 << 26, first)
                ]
    except (OSError, EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile):
        return
    yield from (name.removeprefix("./") for name in names if "/._" not in f"/{name}")
