"""Compares a table that was not used with the samples, to see whether it could change them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from nodestage.errors import NodestageError
from nodestage.trainer.data import folders as class_folders
from nodestage.trainer.data import joins, parquet
from nodestage.trainer.data.columns import Columns, Labeller
from nodestage.trainer.data.images import ImageSet, PathMatcher
from nodestage.trainer.data.layouts import SplitReader
from nodestage.trainer.data.samples import DataKeys, NoSamples, Samples, whole_number
from nodestage.trainer.data.splits import (
    HELD_OUT,
    TEXT_SUFFIXES,
    TRAIN,
    File,
    SplitLocation,
    role_of,
    roles_like,
    sounds_held_out,
)
from nodestage.trainer.data.tables import Table, read_table, read_text
from nodestage.trainer.data.tree import Folder, is_image

_AGREES = "tables that change no label or split"
_NAMES_NONE = "tables that name no sample"
_OR_IGNORE = "If it does not matter, list it in `train.ignore`."
_IMAGE_NAME = re.compile(rb"\w\.(jpe?g|png|bmp|webp|tiff?)\b", re.IGNORECASE)
_FEW_VALUES = 20  # a column with more, most of them different, does not hold classes

NumberOf = Callable[[str], "int | None"]
Doubt = tuple[str, str]  # the split's role, and the text


class UnusedTables:
    def __init__(
        self,
        reader: SplitReader,
        splits: dict[str, tuple[SplitLocation, Samples]],
        folders: list[Folder],
    ) -> None:
        self._reader, self._keys, self._folders = reader, reader.keys, folders
        self._splits = {role: samples for role, (_, samples) in splits.items() if len(samples)}

    def is_of_one_image(self, name: str, one_of_many: bool) -> bool:
        """Whether it is no list by its name, and one of many or named as `7.txt` is for `7.jpg`."""
        stem = name.rpartition(".")[0]
        is_list = role_of(stem) or re.search("label|anno|meta|split", stem, re.IGNORECASE)
        if is_list and not (one_of_many and re.search(r"\d", stem)):
            return False
        return one_of_many or self._reader.lists.images_in(self._folders).has(stem)

    def examine(self, file: File) -> tuple[str, list[Doubt]]:
        """The reason for leaving it out, and the doubts that it raises."""
        path = file[0].path + file[1]
        if self._reader.tree.parquet or not self._splits:
            return _NAMES_NONE, []
        images = self._scope(file)
        files: list[str] = []
        # The job's keys for columns are about the file that it uses.
        keys = DataKeys(val_rows=self._keys.val_rows, train_rows=self._keys.train_rows)
        try:
            if path.lower().endswith(".parquet") and parquet.has_images(file):
                return "Parquet files beside the samples", []
            table = joins.join_by_id(read_table(file, keys, images.has), file, keys)[0]
            columns = Columns(table, keys)
            files = [row.file for row in columns.rows(table.sample, None)]
            if self._is_list_of_classes(file, files, columns):
                return _NAMES_NONE, []
            matcher = PathMatcher(images, files, file[0].path, "")
        except NoSamples:
            return _NAMES_NONE, self._order_doubts(file)
        except NodestageError as error:
            train = self._splits.get(TRAIN)
            holds_out = sounds_held_out(file[1]) and train and not self._splits_are_settled(train)
            names_images = files or _IMAGE_NAME.search(file[0].read(file[1], 1 << 20))
            if not names_images or (self._labels_given(TRAIN) and not holds_out):
                return "tables that cannot be read", []
            text = f"{path} names images and cannot be matched with them: {error} {_OR_IGNORE}"
            return _AGREES, [(next(iter(self._splits)), text)]

        def number_of(name: str) -> int | None:
            position = matcher.position(name)
            return None if position is None else images.numbers[position]

        named = [number_of(name) for name in files]
        doubts = [*self._split_doubts(file, table, columns, number_of)]
        doubts += self._label_doubts(table, columns, named)
        in_use = any(n is not None and self._codes[1][n] >= 0 for n in named)
        return _AGREES if in_use else _NAMES_NONE, doubts

    def _scope(self, file: File) -> ImageSet:
        """The images that a table may mean: those below it, those of its split, or all."""
        home, named = file[0].path, role_of(file[1])
        paths: tuple[str, ...] = ("",)
        for role, location in self._reader.locations.items():
            if named == role or (named and role in roles_like(named)):
                paths = tuple(location.paths)
            elif not named and home.startswith(tuple(location.paths)):
                below = any(folder.images for folder in file[0].walk(open_tars=False))
                paths = (home,) if below else tuple(location.paths)
        return self._reader.lists.images_in([f for f in self._folders if f.path.startswith(paths)])

    def _is_list_of_classes(self, file: File, files: list[str], columns: Columns) -> bool:
        """Whether its first column counts the classes, and only happens to name `1.jpg`."""
        classes = max(len(samples.codes) for samples in self._splits.values())
        distinct = {len(set(columns.values(n))) for n in columns.others} == {len(files)}
        plausible = (distinct or len(files) <= classes + 1) and not role_of(file[1])
        return plausible and not any(map(is_image, files))

    @functools.cached_property
    def _counted_names(self) -> list[str]:
        """Training's names in sorted order, if another split's labels are numbers for them."""
        names = sorted(self._splits[TRAIN].codes) if TRAIN in self._splits else []
        counts = any(s.numbered and _are_numbers(s.codes) for s in self._splits.values())
        return names if counts and not _are_numbers(names) else []

    def _order_doubts(self, file: File) -> list[Doubt]:
        """Doubt those numbers, if this file lists the names in another order."""
        names, path = self._counted_names, file[0].path + file[1]
        if not names or not path.lower().endswith(TEXT_SUFFIXES):
            return []
        lines = [line.strip() for line in read_text(file).strip().split("\n", len(names))]
        if lines == names or sorted(lines) != names:
            return []
        text = (
            f"The validation labels are numbers, and {path} has the classes in another order than "
            "the sorted one. If they count in its order, write the classes' names in their place. "
            "If they count in the sorted order, list it in `train.ignore`."
        )
        return [(TRAIN, text)]

    def _labels_given(self, role: str) -> bool:
        keys = self._keys
        path, labels = (
            (keys.train_path, keys.train_labels)
            if role == TRAIN
            else (keys.val_path, keys.val_labels)
        )
        return bool(labels or (path and role in self._splits and self._splits[role].listed))

    @functools.cached_property
    def _codes(self) -> tuple[NDArray[np.int8], NDArray[np.int32]]:
        """By a file's number, the index of its split and its label's code, or -1."""
        count = self._reader.tree.file_count
        splits, labels = np.full(count, -1, np.int8), np.full(count, -1, np.int32)
        for n, samples in reversed(list(enumerate(self._splits.values()))):
            splits[samples.images], labels[samples.images] = n, samples.labels
        return splits, labels

    def _split_doubts(
        self, file: File, table: Table, columns: Columns, number_of: NumberOf
    ) -> Iterator[Doubt]:
        train = self._splits.get(TRAIN)
        own = "val" if sounds_held_out(file[1]) else role_of(file[1])
        if train is None or self._splits_are_settled(train):
            return
        ignore = "or list it in `train.ignore` to train on them."
        if columns.doubts and len(self._splits) == 1:
            yield (
                TRAIN,
                f"{columns.doubts[0]} Name the file in `train.train_labels` too.",
            )
        if not (own or columns.split_of):
            return
        unnamed = self._codes[0] == list(self._splits).index(TRAIN)
        trained, for_training = unnamed.copy(), False
        for row in columns.rows(table.lines(), None):
            role = role_of(row.split) if row.split else own
            if (number := number_of(row.file)) is None or not trained[number]:
                continue
            if role in HELD_OUT:
                key = "train_labels" if columns.split_of else "val_labels"
                yield (
                    TRAIN,
                    f"{table.path} holds out images that would be trained on, such as {row.file} "
                    f"on line {row.line}. Use it with `train.{key}: {table.path}`, {ignore}",
                )
                return
            unnamed[number], for_training = False, for_training or role == TRAIN
        if (
            for_training
            and unnamed.any()
            and not train.listed
            and TRAIN not in self._reader.locations
        ):
            yield (
                TRAIN,
                f"{table.path} is for training, and leaves out images such as "
                f"{train.tree.path_of(int(unnamed.argmax()))}. Use it with "
                f"`train.train_labels: {table.path}`, {ignore}",
            )

    def _splits_are_settled(self, train: Samples) -> bool:
        """Whether training has a list of its own, which the job chose or which has its pair."""
        keys = self._keys
        own = bool(train.listed) and "train" in train.layout.rpartition("/")[2].lower()
        if self._labels_given(TRAIN):
            return own or bool(keys.val_labels or keys.val_path or keys.val_rows)
        return own and len(self._splits) > 1

    def _label_doubts(
        self, table: Table, columns: Columns, named: list[int | None]
    ) -> Iterator[Doubt]:
        splits, codes = self._codes
        for n, (role, samples) in enumerate(self._splits.items()):
            rows = [
                (line, k)
                for line, k in zip(table.sample, named, strict=True)
                if k is not None and splits[k] == n
            ]
            if not rows or self._labels_given(role) or self._labels_given(TRAIN):
                continue
            names = list(samples.codes)
            ours = [names[codes[number]] for _, number in rows]
            by_folders = samples.layout == class_folders.LAYOUT
            readings = [
                [read(line) for line, _ in rows] for read in _labellers(table, columns, by_folders)
            ]
            in_order = role == TRAIN and bool(self._counted_names)
            wrong = [
                _disagreement(each, ours, samples) or (in_order and _out_of_order(each, ours))
                for each in readings
            ]
            if wrong and all(wrong):
                at = (wrong[0] or 1) - 1
                key = "train" if role == TRAIN else "val"
                yield (
                    role,
                    f"{table.path} labels images otherwise than {samples.layout}: line "
                    f"{rows[at][0][0]} has {readings[0][at]!r:.60} for "
                    f"{samples.tree.path_of(rows[at][1])}. Use it with "
                    f"`train.{key}_labels: {table.path}`, or list it in `train.ignore`.",
                )
        strays = [k for k in named if k is not None and splits[k] < 0]
        train = self._splits.get(TRAIN)
        if (
            strays
            and train
            and train.listed
            and not self._labels_given(TRAIN)
            and columns.titled_labels()
        ):
            path = train.tree.path_of(strays[0])
            roles = {role_of(part) for part in (*table.path.split("/"), *path.split("/")[:-1])}
            if not roles & set(HELD_OUT) and not columns.split_of and len(self._splits) == 1:
                yield (
                    TRAIN,
                    f"{table.path} labels images that {train.layout} does not, such as {path}. "
                    "Name the lists to use in `train.train_labels` and `train.val_labels`.",
                )


def _labellers(table: Table, columns: Columns, by_folders: bool) -> list[Labeller]:
    """The ways to read labels from a table. Only a label's title counts against a label file."""
    if titled := columns.titled_labels():
        return [columns.of_column(column) for column in titled]
    found = []
    for column in columns.may_be_labels() if by_folders else ():
        values = columns.values(column)
        few = len(set(values)) <= max(_FEW_VALUES, len(values) // 2)
        if few and not all(re.fullmatch(r"[0-9a-f]{32,}|\w+://.*", value) for value in values):
            found.append(columns.of_column(column))
    if len(found) > 1:  # perhaps one-hot, or a label with spaces
        with contextlib.suppress(NodestageError):
            if (whole := columns.labeller()) and [*map(whole, table.sample)]:
                found.insert(0, whole)
    return found


def _are_numbers(labels: Iterable[str]) -> bool:
    return None not in map(whole_number, labels)


def _out_of_order(theirs: list[str], ours: list[str]) -> int | None:
    """A row, from 1, that shows that their numbers do not follow the sorted order of our names."""
    rows = sorted(zip(ours, itertools.count(1), theirs)) if _are_numbers(theirs) else []
    numbers = itertools.pairwise((whole_number(their) or 0, row) for _, row, their in rows)
    return next((row for (before, _), (number, row) in numbers if number < before), None)


def _disagreement(theirs: list[str], ours: list[str], samples: Samples) -> int | None:
    """The first row, from 1, at which the two stop being the same classes by other names."""
    forth: dict[str, str] = {}
    back: dict[str, str] = {}
    for row, (their, our) in enumerate(zip(theirs, ours, strict=True), 1):
        swapped = their != our and their in samples.codes and whole_number(their) is None
        if their and (
            swapped or forth.setdefault(their, our) != our or back.setdefault(our, their) != their
        ):
            return row
    return None
