"""The one place that decides where each split is, and which reader turns it into samples."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from nodestage.errors import NodestageError
from nodestage.trainer.data import devkit, parquet, records, sidecars
from nodestage.trainer.data.columns import NO_LABEL_TITLE
from nodestage.trainer.data.folders import Classes, class_doubts, find_classes, read_class_folders
from nodestage.trainer.data.formats import describe_contents, unread_label_files
from nodestage.trainer.data.lists import ListedSamples, ListReader
from nodestage.trainer.data.samples import NONE, DataKeys, NoSamples, Samples, Unlabelled
from nodestage.trainer.data.splits import (
    HELD_OUT,
    TEXT_SUFFIXES,
    TRAIN,
    File,
    SplitLocation,
    find_lists,
    find_locations,
    location_at,
    plain,
    role_of,
)
from nodestage.trainer.data.tree import Folder, Tree


class SplitReader:
    """Reads one dataset's splits. Label files may also be in `others`, the job's other datasets."""

    def __init__(self, tree: Tree, keys: DataKeys, others: Sequence[Folder] = ()) -> None:
        self.notes: list[str] = []
        self.tree, self.keys, self._others = tree, keys, others
        self._level, self.locations = tree.root, dict[str, SplitLocation]()
        try:
            self._level, self.locations = find_locations(tree.root)
        except NodestageError:
            if not keys.train_path and keys.val_path in (None, NONE):
                raise
        self.lists = ListReader(tree, keys, find_lists(self._level, self.locations), self.locations)
        self._by_rows = keys.val_rows not in (None, NONE)
        self._has_training_list = bool(keys.train_labels)

    def training_location(self) -> SplitLocation:
        keys = self.keys
        if keys.train_path:
            location = self._given("train_path", keys.train_path)
        elif not (location := self.locations.get(TRAIN) or SplitLocation()).paths:
            named = {path for each in self.locations.values() for path in each.paths}
            location = SplitLocation([self._level.without(named)])
        if keys.val_path not in (None, NONE):
            held_out = location_at(self.tree.root, str(keys.val_path)).paths - location.paths
            location.folders = [folder.without(held_out) for folder in location.folders]
        return location

    def training(self) -> tuple[SplitLocation, Samples]:
        location = self.training_location()
        samples = self._read(TRAIN, location, self.keys.train_labels)
        self._has_training_list = bool(samples.listed)
        if self._by_rows and not samples.listed:
            raise NodestageError(
                f"`train.val_rows` chooses rows of a label file, and {location} is read as "
                f"{samples.layout}. Name the file in `train.train_labels`, or remove the key."
            )
        return location, samples

    def held_out(self, own_dataset: bool) -> Iterator[tuple[str, SplitLocation]]:
        """Where validation may be, the best first. A dataset of its own is all validation."""
        keys, locations = self.keys, self.locations
        if keys.val_path:
            if keys.val_path != NONE:
                yield "val", location_at(self.tree.root, keys.val_path)
            return
        if self._by_rows:
            yield "val", SplitLocation([self._level], borrowed=True)
            return
        listed = {role_of(name) for _, name in self.lists.files}
        if keys.train_labels or keys.train_path or self.lists.candidates(TRAIN, flat=True):
            listed |= {"val", "test"}  # one list may have them all, with a column for the split
        # Where train/'s own folders label it, a list that names some of its images is not used.
        whole = TRAIN in locations and not self._has_training_list and not self._is_flat(TRAIN)
        for role in HELD_OUT:
            if role in locations:
                yield role, locations[role]
            elif role == "val" and keys.val_labels:
                if not locations.keys() & set(HELD_OUT):
                    yield role, SplitLocation([self._level], borrowed=True)
            elif role in listed and not whole:
                yield role, SplitLocation([self._level], certain=False, borrowed=True)
        if own_dataset and not locations.keys() & set(HELD_OUT):
            yield "all", SplitLocation([self._level])

    def validation_location(self, location: SplitLocation) -> SplitLocation:
        return self._given("val_path", self.keys.val_path) if self.keys.val_path else location

    def validation(self, role: str, location: SplitLocation) -> Samples:
        return self._read(role, self.validation_location(location), self.keys.val_labels)

    def keep_apart(self, train: Samples, held_out: Samples) -> None:
        """Remove from training what a validation list picks, unless training's list has it."""
        shared = np.isin(train.images, held_out.images)
        if not shared.any():
            return
        named = train.listed and role_of(train.layout.rpartition("/")[2]) == TRAIN
        if held_out.listed and not named and not shared.all():
            train.listed -= int(shared.sum()) * bool(train.listed)
            train.replace(train.images[~shared], train.labels[~shared])
            return
        self.notes.append(
            f"images such as {self.tree.path_of(int(train.images[shared.argmax()]))} are both "
            "trained and validated on, which flatters the accuracy"
        )

    def _given(self, key: str, path: str, roots: Sequence[Folder] = ()) -> SplitLocation:
        for root in (self.tree.root, *roots):
            if (location := location_at(root, path)).size:
                return location
        raise NoSamples(
            f"`train.{key}` is {path}, which the dataset does not have. "
            + describe_contents(self.tree.root)
        )

    def _read(self, role: str, location: SplitLocation, labels: str | None) -> Samples:
        """Tries what the job names, then shards, sidecars, lists, the devkit and class folders."""
        if location.lists and not location.paths:
            own = self.locations.get(role) or SplitLocation([self.tree.root])
            return self._listed(self.lists.read(role, location.lists, own.walk(), given=True), own)
        folders = location.walk()
        shards = location.shards + [(folder, name) for folder in folders for name in folder.records]
        if shards and not location.borrowed and not self._has_class_folders(location, shards):
            reader = parquet if self.tree.parquet else records
            return reader.read_shards(self.tree, shards, self.keys)  # type: ignore[no-any-return]
        if not any(folder.images for folder in folders):
            holder = location.folders[0] if location.folders else self.tree.root
            raise NoSamples(
                f"There are no images or TFRecords in {location}. {describe_contents(holder)}"
            )
        if labels:
            return self._from_given(role, labels, location, folders)
        if location.borrowed:
            return self._picked(role, location, folders)
        if suffix := sidecars.label_suffix(folders, self.keys):
            return sidecars.read_sidecars(folders, suffix, self.keys)
        classes = find_classes(location)
        if (samples := self._from_lists(role, location, folders, classes)) is not None:
            return samples
        if (samples := self._from_devkit(location, folders, classes)) is not None:
            return samples
        return self._from_folders(role, location, classes)

    def _from_given(
        self, role: str, labels: str, location: SplitLocation, folders: list[Folder]
    ) -> Samples:
        given = self._given("train_labels" if role == TRAIN else "val_labels", labels, self._others)
        for folder in [*given.folders, *(f for f, n in given.lists if n == devkit.GROUND_TRUTH)]:
            if kit := devkit.find_devkit(folder):
                return devkit.read_devkit(kit, folders)
        if given.absent:
            raise NodestageError(f"{labels} names {given.absent[0]}, which is absent. Add it.")
        files = given.lists + given.shards
        return self._listed(self.lists.read(role, files, folders, given=True), location)

    def _picked(self, role: str, location: SplitLocation, folders: list[Folder]) -> Samples:
        """A split without a folder: what its list picks, or its rows of training's list."""
        keys, groups = self.keys, self.lists.candidates(role, flat=False)
        named = [group for group in groups if role_of(group[0][1]) and not self._by_rows]
        if given := keys.train_labels or keys.train_path:
            shared = [self._given("train_labels", given, self._others).lists]
        else:
            shared = self.lists.candidates(TRAIN, flat=True)
        errors: list[NodestageError] = []
        for group in filter(None, named + shared):
            try:
                return self._listed(self.lists.read(role, group, folders), location)
            except NodestageError as error:
                if group in named and not isinstance(error, NoSamples | Unlabelled):
                    raise
                errors += [error] * (group in named or self._has_training_list)
        raise errors[0] if errors else NoSamples(f"No list names a {role} split.")

    def _from_lists(
        self, role: str, location: SplitLocation, folders: list[Folder], classes: Classes
    ) -> Samples | None:
        """The samples by a label file that the job does not name, unless the folders go first."""
        flat = len(classes) < 2
        own = role in self.locations and self._is_own(location) and not self._by_rows
        errors: list[NodestageError] = []
        for group in self.lists.candidates(role, flat):
            # Hugging Face's `metadata` files label a split whatever folders it has.
            group = [file for file in group if flat or not own or _is_metadata(file)]
            if not group:
                continue
            usual = flat or (not own and _is_plain_list(group[0]))
            try:
                listed = self.lists.read(role, group, folders)
            except NodestageError as error:
                if classes and not group[0][1].lower().endswith(TEXT_SUFFIXES) and own:
                    continue  # any JSON may lie here; the audit reports one that names images
                if usual and not isinstance(error, NoSamples | Unlabelled):
                    raise
                errors += [error] * (usual and (flat or bool(role_of(group[0][1]))))
                continue
            if usual or self._beats_folders(listed, classes):
                if role == TRAIN and not flat and not any(class_doubts(classes)):
                    _question(listed, classes)
                return self._listed(listed, location)
        if errors and (
            not classes or len(classes) > 1 or any(map(_is_plain_list, self.lists.files))
        ):
            raise errors[0]
        return None

    def _beats_folders(self, listed: ListedSamples, classes: Classes) -> bool:
        """Whether a file clearly is the label file, and says more than the class folders do."""
        file = listed.file
        if not (
            listed.has_splits or role_of(file[1]) or (_is_metadata(file) and listed.has_label_title)
        ):
            return False
        by_folders = read_class_folders(self.tree, classes, self.keys)
        return bool(by_folders.doubts) or not by_folders.groups_alike(listed.samples)

    def _listed(self, listed: ListedSamples, location: SplitLocation) -> Samples:
        """A list's samples. If it has no labels, `class_from` says which folder gives them."""
        samples = listed.samples
        if listed.labelled_by_paths and self.keys.class_from:
            every = read_class_folders(self.tree, find_classes(location), self.keys)
            codes = np.full(self.tree.file_count, len(every.codes), np.uint32)
            codes[every.images] = every.labels
            if len(stray := samples.images[codes[samples.images] == len(every.codes)]):
                raise Unlabelled(
                    f"{samples.layout} has no labels, and {self.tree.path_of(int(stray[0]))} lies "
                    "in no class folder. Add each file's label after it."
                )
            samples.codes = every.codes
            samples.replace(samples.images, codes[samples.images])
        return samples

    def _from_devkit(
        self, location: SplitLocation, folders: list[Folder], classes: Classes
    ) -> Samples | None:
        first = next(name for folder in folders for name in folder.image_names())
        if not devkit.IMAGE.fullmatch(first) or self._is_sorted(classes):
            return None
        for root in (self.tree.root, *self._others):
            if kit := devkit.find_devkit(root):
                return devkit.read_devkit(kit, folders)
        raise Unlabelled(
            f"{location} has ILSVRC2012's validation images, whose labels are in "
            "ILSVRC2012_devkit_t12.tar.gz. Put that beside them, or add it under `datasets`; "
            "under `placement: partition`, name it in `everywhere`."
        )

    def _from_folders(self, role: str, location: SplitLocation, classes: Classes) -> Samples:
        key = "train" if role == TRAIN else "val"
        if not classes:
            other = "choose the split with `train.train_path`"
            other = other if role == TRAIN else "set `train.val_path: none`"
            raise Unlabelled(
                f"{location} has no class folders, label file or .cls files. Sort its images into "
                f"a folder for each class, name a label file in `train.{key}_labels`, set "
                f"`train.label_key`, or {other}.{self._unread_label_file()}"
            )
        groups = self.lists.candidates(role, flat=False)
        if named := [folder.path + name for g in groups[:1] for folder, name in g if role_of(name)]:
            self.notes.append(
                f"{location} is labelled by its folders; to use {named[0]}, set "
                f"`train.{key}_labels`"
            )
        return read_class_folders(self.tree, classes, self.keys)

    def _unread_label_file(self) -> str:
        found = next(unread_label_files(self.tree.root), None)
        return f" If the labels are in {found}, save them as a CSV." if found else ""

    def _has_class_folders(self, location: SplitLocation, shards: list[File]) -> bool:
        """Whether a split has class folders, among which these records were only left."""
        if location.shards or len(location.folders) > 1 or not self._is_own(location):
            return False
        classes = (folder for folder in location.folders[0].folders.values() if not folder.is_tar)
        if sum(any(inner.images for inner in folder.walk()) for folder in classes) < 2:
            return False
        folder, name = shards[0]
        self.notes.append(f"{location} has class folders, so {folder.path}{name} is not read")
        return True

    def _is_sorted(self, classes: Collection[str]) -> bool:
        """Whether these folders are classes, and not one wrapper around a flat split."""
        train = self.locations.get(TRAIN)
        known = find_classes(train) if train and len(classes) == 1 else {}
        return len(classes) > 1 or any(c in known or re.fullmatch(r"n\d{8}", c) for c in classes)

    def _is_own(self, location: SplitLocation) -> bool:
        return any(location.paths == each.paths for each in self.locations.values())

    def _is_flat(self, role: str) -> bool:
        """Whether a split's folder has a label file in place of class folders."""
        return (
            bool(self.lists.candidates(role, True)) and len(find_classes(self.locations[role])) < 2
        )


def _question(listed: ListedSamples, classes: Classes) -> None:
    """Doubt a file that takes the place of sound class folders, and may not be the label file."""
    samples, title = listed.samples, listed.guessed_title
    choice = (
        f"Use it with `train.train_labels: {samples.layout}`, or list it in `train.ignore` to go "
        "by the folders."
    )
    images = sum(len(folder.images) for folders in classes.values() for folder in folders)
    if listed.has_splits or role_of(listed.file[1]):
        return
    if 2 * len(samples) < images:
        samples.doubts.append(f"{samples.layout} leaves out most of the images. {choice}")
    elif title:
        said = samples.doubts if NO_LABEL_TITLE.fullmatch(plain(title)) else samples.notes
        said.append(f"The classes would be the column {title} of {samples.layout}. {choice}")


def _is_metadata(file: File) -> bool:
    return file[1].lower().startswith("metadata.")


def _is_plain_list(file: File) -> bool:
    return file[1].lower().endswith(TEXT_SUFFIXES) and file[1].lower() != "images.txt"
