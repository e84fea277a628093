"""Reads a split from label files: finds the ones that may label it, and matches their rows."""

from __future__ import annotations

import itertools
import posixpath
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from nodestage.errors import NodestageError
from nodestage.trainer.data import joins, limits
from nodestage.trainer.data.columns import Columns, Row
from nodestage.trainer.data.images import ImageSet, PathMatcher
from nodestage.trainer.data.samples import DataKeys, NoSamples, Samples, Unlabelled, whole_number
from nodestage.trainer.data.splits import (
    TEXT_SUFFIXES,
    TRAIN,
    File,
    SplitLocation,
    role_of,
    roles_like,
)
from nodestage.trainer.data.tables import Line, Table, read_table
from nodestage.trainer.data.tree import Folder, Tree

_NO_LABEL = re.compile(r"|\.|images|imgs|data", re.IGNORECASE)  # as the folder in a row's path


@dataclass
class ListedSamples:
    """What one label file gave for a split."""

    samples: Samples
    file: File
    has_splits: bool  # whether it says which split each row is in
    has_label_title: bool
    labelled_by_paths: bool
    guessed_title: str  # as in `Columns`


class ListReader:
    """`files` are the dataset's label files, and `locations` its splits' own folders."""

    def __init__(
        self, tree: Tree, keys: DataKeys, files: list[File], locations: dict[str, SplitLocation]
    ) -> None:
        self._tree, self._keys, self.files, self._locations = tree, keys, files, locations
        self._searched: tuple[list[Folder], ImageSet] | None = None

    def images_in(self, folders: list[Folder]) -> ImageSet:
        """Only the last set is kept, as one may take hundreds of megabytes."""
        if not self._searched or self._searched[0] != folders:
            self._searched = folders, ImageSet(self._tree, folders)
        return self._searched[1]

    def forget_images(self) -> None:
        self._searched = None

    def candidates(self, role: str, flat: bool) -> list[list[File]]:
        """The files that may label a split, in groups, the likeliest first."""
        inside = tuple(self._locations[role].paths) if role in self._locations else ()
        alike = roles_like(role)
        elsewhere = tuple(
            p for r, at in self._locations.items() if r not in alike for p in at.paths
        )
        named = [file for file in self.files if role_of(file[1]) in alike]
        plain = [
            (folder, name)
            for folder, name in self.files
            if not role_of(name) and role_of(folder.name) in (None, *alike)
            if not folder.path.startswith(elsewhere)
        ]
        both = [f for f in plain if flat and role == TRAIN and re.search("train.?val", f[1], re.I)]
        index = [file for file in plain if file[1].lower() == "images.txt"]
        plain = [
            f
            for f in plain
            if not f[1].endswith(".txt") or re.search("label|annot|list", f[1], re.I)
        ]
        own = [file for file in plain if file[0].path in inside]
        (named, named_data), (own, own_data), (plain, plain_data) = map(
            _by_kind, (named, own, plain)
        )
        groups = (named, both, own or plain, named_data, index, own_data or plain_data)
        return [group for group in groups if group]

    def read(
        self, role: str, files: list[File], folders: list[Folder], *, given: bool = False
    ) -> ListedSamples:
        """The samples that these files agree on. Those that the job has `given` may add up."""
        key = "train" if role == TRAIN else "val"
        hint = (
            f"Set `train.{key}_path` to the images' folder, and `train.{key}_labels` to the list."
        )
        found, errors = [], list[NodestageError]()
        for file in files:
            try:
                found.append(self._read_one(role, file, self.images_in(folders), hint))
            except NodestageError as error:
                errors.append(error)
        errors.sort(key=lambda error: isinstance(error, NoSamples | Unlabelled))
        if not found:
            raise errors[0] if errors else NodestageError(f"That is not a file. {hint}")
        found = [each for each in found if len(each.samples)] or found
        parts = given or len({each.file[1] for each in found}) == 1
        if len(found) > 1 and parts and _add_up([each.samples for each in found]):
            return found[0]
        first, *rest = [each for each in found if len(each.samples.codes) > 1] or found
        if other := next((each for each in rest if not _same(each.samples, first.samples)), None):
            raise NodestageError(
                f"Both {first.samples.layout} and {other.samples.layout} label these images. "
                "Choose with `train.train_labels` and `train.val_labels`. If they are parts of one "
                "list, a pattern there names them all."
            )
        return first

    def _read_one(self, role: str, file: File, images: ImageSet, hint: str) -> ListedSamples:
        keys = self._keys
        table, used = joins.join_by_id(read_table(file, keys, images.has), file, keys)
        columns = Columns(table, keys)
        split_of = None
        if columns.others and not columns.split_of and not role_of(file[1]) and not keys.val_labels:
            apart = [
                each for each in self.files if each != file and each[1].endswith(TEXT_SUFFIXES)
            ]
            split_of, lists = joins.splits_by_name([] if self._locations else apart, images, keys)
            split_of, used = (split_of if lists else None), used + lists
        has_splits = bool(columns.split_of or split_of)
        if not has_splits:
            self._require_serves(role, file)
        labeller = columns.labeller()
        # With `class_from`, the folders' labels replace this one afterwards.
        placeholder = (lambda line: "?") if keys.class_from else None

        def all_rows(lines: Iterable[Line]) -> Iterator[Row]:
            rows = columns.rows(lines, labeller or placeholder)
            return (row._replace(split=split_of(row.file)) for row in rows) if split_of else rows

        sample = list(all_rows(table.sample))
        labels = {row.label for row in sample}
        by_folders = not labeller and keys.class_from
        if not by_folders and (labels <= {""} or (not labeller and _are_no_classes(labels, role))):
            raise Unlabelled(
                f"{table.path} names files, but no labels. Add each one's after it, or if the "
                "folders that they lie in are the classes, set `train.class_from: last`."
            )
        samples = Samples(self._tree, table.path)
        samples.notes, samples.doubts = columns.notes, columns.doubts
        chosen = self._chooser(role, file, sample, has_splits, images)
        voters = [row.file for row in sample if chosen(row)] or [
            row.file for row in itertools.islice(filter(chosen, all_rows(table.lines())), 5000)
        ]
        if has_splits and not voters:
            raise NoSamples(f"{table.path} has no rows for the {role} split.")
        try:
            matcher = PathMatcher(images, voters, file[0].path, hint)
        except NodestageError as error:
            raise NodestageError(f"The files that {table.path} names are {error}") from None
        rows = all_rows(table.lines())
        if has_splits and role == TRAIN:
            rows = _noting_splitless(rows, samples)
        _fill(samples, filter(chosen, rows), matcher, images)
        if not labeller and not keys.class_from:
            samples.doubts += _namesake_folders(table, voters)
        for each in (file, *used) if len(samples) else ():
            samples.mark_used(*each)
        titled, guessed = bool(columns.titled_labels()), columns.guessed_title()
        return ListedSamples(samples, file, has_splits, titled, not labeller, guessed)

    def _require_serves(self, role: str, file: File) -> None:
        """Refuse a list without splits for a split that it is not known to be for."""
        keys, named = self._keys, role_of(file[1])
        given = role != TRAIN and (keys.val_path or keys.val_labels)
        if role == TRAIN and keys.val_rows not in (None, "none"):
            raise NodestageError(
                f"`train.val_rows` is {keys.val_rows}, and {file[0].path}{file[1]} has no such "
                "column. Write its title or its number from 1, then `=` and a value."
            )
        placed = role in (TRAIN, "all", *self._locations) or given
        if (named == TRAIN and role != TRAIN and not given) or not (named or placed):
            raise NoSamples(f"{file[0].path}{file[1]} does not say which rows are for validation.")

    def _chooser(
        self, role: str, file: File, sample: list[Row], has_splits: bool, images: ImageSet
    ) -> Callable[[Row], bool]:
        """What tells the rows of this split from the others."""
        if has_splits:
            alike, known = roles_like(role), dict[str | None, bool]()
            return lambda row: (
                known[row.split]
                if row.split in known
                else known.setdefault(row.split, role_of(row.split or "") in alike)
            )
        if role_of(file[1]) or len(self._locations) < 2:
            return lambda row: True

        def roles_in_path(row: Row) -> set[str | None]:
            return set(map(role_of, row.file.split("/")[:-1])) - {None}

        # One list for the folders of all splits: go by its paths, or by what is here.
        if all(map(roles_in_path, sample)):
            return lambda row: role in roles_in_path(row)
        if role != TRAIN and not self._keys.val_labels:
            self._refuse_namesakes(role, file, [row for row in sample if images.has(row.file)])
        return lambda row: images.has(row.file)

    def _refuse_namesakes(self, role: str, file: File, rows: list[Row]) -> None:
        """Refuse a list for training as one for test/: train/1.png's label is not test/1.png's."""
        train, own = self._locations.get(TRAIN), self._locations.get(role)
        path = file[0].path + file[1]
        if not train or not own or path.startswith(tuple(own.paths)):
            return
        theirs = ImageSet(self._tree, train.walk())
        shared = any(file in group for group in self.candidates(TRAIN, flat=False)[:1])
        if shared and (
            row := next((r for r in rows if "/" not in r.file and theirs.has(r.file)), None)
        ):
            raise Unlabelled(
                f"{row.file} on line {row.line} of {path} is in both {train} and {own}. Name a "
                "list for the latter in `train.val_labels`, or set `train.val_path: none`."
            )


def _by_kind(files: list[File]) -> tuple[list[File], list[File]]:
    """The lists and CSVs, and the JSON and Parquet files."""
    text = [file for file in files if file[1].lower().endswith(TEXT_SUFFIXES)]
    return text, [file for file in files if not file[1].lower().endswith(TEXT_SUFFIXES)]


def _are_no_classes(folders: set[str], role: str) -> bool:
    """Whether the folders in a list's paths only say where the images are."""
    if len(folders) == 1 and role == TRAIN:
        return True
    return all(_NO_LABEL.fullmatch(name) for name in folders) or (
        len(folders) == 1 and any(map(role_of, folders))
    )


def _noting_splitless(rows: Iterator[Row], samples: Samples) -> Iterator[Row]:
    first, count, known = None, 0, set[str | None]()
    for row in rows:
        if row.split in known or role_of(row.split or ""):
            known.add(row.split)
        else:
            first, count = first or row, count + 1
        yield row
    if first:
        samples.notes.append(
            f"{count:,} row(s) of {samples.layout} are in no split and are not used; line "
            f"{first.line}" + (f" has {first.split!r}" if first.split else " is the first")
        )


def _fill(samples: Samples, rows: Iterator[Row], matcher: PathMatcher, images: ImageSet) -> None:
    """Add the rows' images in the order of their paths, so that the rows' order does not matter."""
    path, codes = samples.layout, samples.codes
    positions, labels = array("I"), array("I")
    first_line, first_label = (array("I", [0]) * len(images.numbers) for _ in range(2))
    unlabelled = None
    for row in rows:
        samples.listed += 1
        if not samples.listed % 4096:
            samples.tree.advanced()
        if not row.file or not row.label:
            unlabelled = unlabelled or row
            continue
        if row.label not in codes:
            _check_label(path, row, len(codes))
        code = codes.setdefault(row.label, len(codes))
        if (position := matcher.position(row.file)) is None:
            line = f"{row.file!s:.1000} ({path}, line {row.line})".replace("\n", " ")
            samples.missing += f"{line}\n".encode(errors="backslashreplace")
            continue
        if not first_line[position]:
            first_line[position], first_label[position] = row.line, code
        elif first_label[position] != code:
            _refuse_two_labels(path, first_line[position], [*codes][first_label[position]], row)
        positions.append(position)
        labels.append(code)
    if not codes:
        raise Unlabelled(f"{path} has no labels for these images. Add them.")
    if unlabelled:
        raise NodestageError(
            f"{path}, line {unlabelled.line}, has no {'label' if unlabelled.file else 'file'} for "
            f"{unlabelled.file or unlabelled.label!r}. Complete the line or remove it."
        )
    del first_line, first_label
    order = np.argsort(np.frombuffer(positions, np.uint32), kind="stable")
    numbers = np.frombuffer(images.numbers, np.uint32)[np.frombuffer(positions, np.uint32)[order]]
    samples.replace(numbers, np.frombuffer(labels, np.uint32)[order])


def _check_label(path: str, row: Row, classes: int) -> None:
    problem = None
    if "\n" in row.label:
        problem = "has a label that runs over several lines. Close its quotes"
    elif row.label.startswith(("[", "{")) and re.search(r"[,:].*[\]}]\Z", row.label):
        problem = f"gives {row.file} several labels, {row.label:.80}. An image has one class"
    elif classes >= limits.CLASSES:
        problem = f"passes the limit of {limits.CLASSES:,} classes. See `train.label_key`"
    if problem:
        raise NodestageError(f"{path}, line {row.line}, {problem}.")


def _refuse_two_labels(path: str, line: int, label: str, row: Row) -> None:
    number = whole_number(row.label)
    if number is None or number != whole_number(label):
        raise NodestageError(
            f"{path} labels {row.file} as {label} on line {line} and as {row.label} on line "
            f"{row.line}. Keep one: an image has one class."
        )


def _namesake_folders(table: Table, files: list[str]) -> list[str]:
    first: dict[str, str] = {}
    for folder in (posixpath.dirname(posixpath.normpath(file)) for file in files):
        if (other := first.setdefault(posixpath.basename(folder), folder)) != folder:
            return [
                f"{table.path} has no labels, so {other}/ and {folder}/ would be one class. Set "
                "`train.class_from` to last if they are, or to path if they are two."
            ]
    return []


def _same(one: Samples, other: Samples) -> bool:
    if not np.array_equal(one.images, other.images):
        return False
    codes = np.array([other.codes.get(label, -1) for label in one.codes], np.int64)
    return np.array_equal(codes[one.labels], other.labels)


def _add_up(parts: list[Samples]) -> bool:
    """Add the others to the first, unless two of them have an image in common."""
    images = np.concatenate([part.images for part in parts])
    if len(np.unique(images)) < sum(len(np.unique(part.images)) for part in parts):
        return False
    whole, labels = parts[0], []
    for part in parts:
        codes = [whole.codes.setdefault(label, len(whole.codes)) for label in list(part.codes)]
        labels.append(np.array(codes, np.uint32)[part.labels])
    whole.replace(images, np.concatenate(labels))
    whole.layout += f" and {len(parts) - 1:,} more"
    for part in parts[1:]:
        whole.used += part.used
        whole.listed, whole.missing = whole.listed + part.listed, whole.missing + part.missing
        whole.notes, whole.doubts = whole.notes + part.notes, whole.doubts + part.doubts
    return True
