"""Recognising how each split is laid out, and reading its samples."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

from nodestage.errors import NodestageError
from nodestage.trainer.data import devkit, sidecars
from nodestage.trainer.data.lists import Listed, namesake
from nodestage.trainer.data.records import read_shards
from nodestage.trainer.data.samples import DataKeys, NoSamples, Samples, Unlabelled
from nodestage.trainer.data.splits import (
    HELD_OUT,
    TRAIN,
    File,
    SplitLocation,
    describe_contents,
    find_lists,
    find_places,
    place_at,
    role_of,
)
from nodestage.trainer.data.tables import Row
from nodestage.trainer.data.tree import Folder

NO_VALIDATION = "none"
_SHARD_NAME = re.compile(r"(.*[-_.]|shard|part)\d{2,}|0\d{3,}")
_PLAIN_WRAPPERS = ("images", "imgs")


class SplitReader:
    """One dataset. `others` are the job's other datasets, where label files may be too."""

    def __init__(self, root: Folder, choices: DataKeys, others: Sequence[Folder] = ()) -> None:
        self.notes: list[str] = []
        self._root, self._choices, self._others = root, choices, others
        self._level, self._places = root, dict[str, SplitLocation]()
        try:
            self._level, self._places = find_places(root)
        except NodestageError:
            if not choices.train_path and choices.val_path in (None, NO_VALIDATION):
                raise
        self._lists = find_lists(self._level, self._places)

    def training(self) -> tuple[SplitLocation, Samples]:
        choices = self._choices
        if choices.train_path:
            place = self._given("train_path", choices.train_path)
        elif not (place := self._places.get(TRAIN) or SplitLocation()).paths:
            named = {path for each in self._places.values() for path in each.paths}
            place = SplitLocation([self._level.without(named)])
        if choices.val_path not in (None, NO_VALIDATION):
            held_out = place_at(self._root, str(choices.val_path)).paths - place.paths
            place.folders = [folder.without(held_out) for folder in place.folders]
        return place, self._read(TRAIN, place, choices.train_labels)

    def held_out(self, own_dataset: bool) -> Iterator[tuple[str, SplitLocation]]:
        """Where validation may be, the best first. A dataset of its own is all validation."""
        choices = self._choices
        if choices.val_path:
            if choices.val_path != NO_VALIDATION:
                yield "val", place_at(self._root, choices.val_path)
            return
        listed = {role_of(name) for _, name in self._lists}
        # A list alone may name some of train/'s own images, which must not be validated on.
        whole = TRAIN in self._places and not self._by_list(self._places[TRAIN])
        for role in HELD_OUT:
            if role in self._places:
                yield role, self._places[role]
            elif role == "val" and choices.val_labels:
                if not self._places.keys() & set(HELD_OUT):
                    yield role, SplitLocation([self._level], borrowed=True)
            elif (role in listed or self._shared_list(role)) and not whole:
                yield role, SplitLocation([self._level], certain=False, borrowed=True)
        if own_dataset and not self._places.keys() & set(HELD_OUT):
            yield "all", SplitLocation([self._level])

    def validation(self, role: str, place: SplitLocation) -> Samples:
        if self._choices.val_path:
            place = self._given("val_path", self._choices.val_path)
        return self._read(role, place, self._choices.val_labels)

    def keep_apart(self, train: Samples, held_out: Samples) -> None:
        """A list picks its images out of the folders that all others are trained on."""
        if not (shared := train.also_in(held_out)):
            return
        picked = held_out.listed and not train.listed and TRAIN not in self._places
        if picked and len(shared) < len(train.rows):
            train.rows = [row for n, row in enumerate(train.rows) if n not in shared]
            return
        self.notes.append(
            f"images such as {next(iter(shared.values()))} are both trained and validated on, "
            "which flatters the accuracy"
        )

    def _given(self, key: str, path: str, roots: Sequence[Folder] = ()) -> SplitLocation:
        for root in (self._root, *roots):
            if (place := place_at(root, path)).paths or place.lists:
                return place
        raise NoSamples(
            f"`train.{key}` is {path}, which the dataset does not have. "
            + describe_contents(self._root)
        )

    def _read(self, role: str, place: SplitLocation, labels: str | None) -> Samples:
        key = "train" if role == TRAIN else "val"
        if place.lists and not place.paths:
            own = self._places.get(role)
            return self._from_list(role, place.lists, _walk(own or SplitLocation([self._root])))
        folders = _walk(place)
        shards = place.shards + [(folder, name) for folder in folders for name in folder.records]
        if shards and not place.borrowed and not self._has_class_folders(place, shards):
            return read_shards(shards, self._choices)
        if not any(folder.images for folder in folders):
            holder = place.folders[0] if place.folders else self._root
            raise NoSamples(
                f"There are no images or TFRecords in {place}. {describe_contents(holder)}"
            )
        if labels:
            given = self._given(f"{key}_labels", labels, self._others)
            for folder in [
                *given.folders,
                *(f for f, n in given.lists if n == devkit.GROUND_TRUTH),
            ]:
                if kit := devkit.find_devkit(folder):
                    return devkit.read_devkit(kit, folders)
            return self._from_list(role, given.lists + given.shards, folders)
        if place.borrowed:
            lists = self._lists_for(role)
            if shared := self._choices.train_labels:
                lists = [*self._given("train_labels", shared, self._others).lists, *lists]
            named = [file for file in lists if role_of(file[1]) != TRAIN]
            if not named:
                raise NoSamples(f"No list names a {role} split.")
            return self._from_list(role, named, folders)
        return self._recognise(role, place, folders)

    def _recognise(self, role: str, place: SplitLocation, folders: list[Folder]) -> Samples:
        key = "train" if role == TRAIN else "val"
        if suffix := sidecars.label_suffix(folders, self._choices):
            return sidecars.read_sidecars(folders, suffix, self._choices)
        lists, classes = self._lists_for(role), _classes(place)
        if lists and (role not in self._places or len(classes) < 2 or not self._is_own(place)):
            try:
                return self._from_list(role, lists, folders)
            except (NoSamples, Unlabelled):
                if len(classes) < 2 or any(role_of(name) for _, name in lists):
                    raise
        first = next(folder.images[0] for folder in folders if folder.images)
        if devkit.IMAGE.fullmatch(first) and not self._is_sorted(classes):
            for root in (self._root, *self._others):
                if kit := devkit.find_devkit(root):
                    return devkit.read_devkit(kit, folders)
            raise Unlabelled(
                f"{place} has ILSVRC2012's validation images, whose labels are in "
                "ILSVRC2012_devkit_t12.tar.gz. Put that beside them, or add it under `datasets`; "
                "under `placement: partition`, name it in `everywhere`."
            )
        if not classes:
            other = "choose the split with `train.train_path`"
            other = other if role == TRAIN else "set `train.val_path: none`"
            raise Unlabelled(
                f"{place} has no class folders, label file or .cls files. Sort its images into a "
                f"folder for each class, name a label file in `train.{key}_labels`, set "
                f"`train.label_key`, or {other}."
            )
        if named := [folder.path + name for folder, name in lists if role_of(name)]:
            self.notes.append(
                f"{place} is labelled by its folders; to use {named[0]}, set `train.{key}_labels`"
            )
        return _from_folders(classes)

    def _has_class_folders(self, place: SplitLocation, shards: list[File]) -> bool:
        """Records that were left among a split's class folders do not take their place."""
        if place.shards or len(place.folders) > 1 or not self._is_own(place):
            return False
        classes = (folder for folder in place.folders[0].folders.values() if not folder.is_tar)
        if sum(any(inner.images for inner in folder.walk()) for folder in classes) < 2:
            return False
        folder, name = shards[0]
        self.notes.append(f"{place} has class folders, so {folder.path}{name} is not read")
        return True

    def _is_sorted(self, classes: Collection[str]) -> bool:
        """Whether these folders are classes, and not one wrapper around a flat split."""
        train = self._places.get(TRAIN)
        known = _classes(train) if train and len(classes) == 1 else {}
        return len(classes) > 1 or any(c in known or re.fullmatch(r"n\d{8}", c) for c in classes)

    def _is_own(self, place: SplitLocation) -> bool:
        return any(place.paths == each.paths for each in self._places.values())

    def _by_list(self, place: SplitLocation) -> bool:
        return bool(self._choices.train_labels) or (
            bool(self._lists_for(TRAIN)) and len(_classes(place)) < 2
        )

    def _lists_for(self, role: str) -> list[File]:
        """Those named for the split, or else any that may label it."""
        alike = {role} if role in (TRAIN, "test") else set(HELD_OUT) - {"test"}
        named = [file for file in self._lists if role_of(file[1]) in alike]
        inside = self._places[role].paths if role in self._places else set()
        plain = [
            (folder, name)
            for folder, name in self._lists
            if not role_of(name)
            and role_of(folder.name) in (None, *alike)
            and (not name.endswith(".txt") or re.search("label|annot|list", name.lower()))
        ]
        return named or [file for file in plain if file[0].path in inside] or plain

    def _shared_list(self, role: str) -> bool:
        """Whether one list may hold this split too, in a column that says which is which."""
        lists = self._choices.train_labels or self._lists_for(TRAIN)
        return role in ("val", "test") and bool(lists)

    def _from_list(self, role: str, lists: list[File], folders: list[Folder]) -> Samples:
        key = "train" if role == TRAIN else "val"
        hint = f"`train.{key}_path` to the images' folder, and `train.{key}_labels` to the list"
        found, errors = [], list[NodestageError]()
        for folder, name in lists:
            try:
                found.append(
                    self._one_list(role, Listed(folder, name, folders, self._choices), hint)
                )
            except NodestageError as error:
                errors.append(error)
        if not found:
            errors.sort(key=lambda error: isinstance(error, NoSamples | Unlabelled))
            raise errors[0] if errors else NodestageError(f"That is not a file. Set {hint}.")
        labelled = [each for each in found if len({row[-1] for row in each.rows}) > 1] or found
        if any(each.rows != labelled[0].rows for each in labelled):
            raise NodestageError(
                f"Both {labelled[0].layout} and {labelled[-1].layout} label these images. "
                f"Choose one with `train.{key}_labels`."
            )
        return labelled[0]

    def _one_list(self, role: str, listed: Listed, hint: str) -> Samples:
        rows, choices = listed.rows, self._choices
        if any(row.split and role_of(row.split) for row in rows):
            alike = {role} if role in (TRAIN, "test") else set(HELD_OUT) - {"test"}
            if role == TRAIN and (odd := [row for row in rows if not role_of(row.split or "")]):
                self.notes.append(
                    f"{len(odd):,} row(s) of {listed.path} are in no split and are not used; "
                    f"line {odd[0].line} has {odd[0].split!r}"
                )
            rows = [row for row in rows if role_of(row.split or "") in alike]
            if not rows:
                raise NoSamples(f"{listed.path} has no rows for the {role} split.")
        elif not role_of(listed.path.rpartition("/")[2]):
            given = choices.val_path or choices.val_labels
            if role not in (TRAIN, "all", *self._places) and not given:
                raise NoSamples(f"{listed.path} does not say which rows are for validation.")
            if len(self._places) > 1:  # one list for the folders of all splits
                rows = listed.present(rows, role)
                if role in self._places and role != TRAIN and not choices.val_labels:
                    self._refuse_namesakes(listed, rows, self._places[role])
        return listed.samples(rows, hint)

    def _refuse_namesakes(self, listed: Listed, rows: list[Row], place: SplitLocation) -> None:
        """train/1.png's label says nothing of test/1.png."""
        train = self._places.get(TRAIN)
        if not train or listed.path.startswith(tuple(place.paths)) or not self._by_list(train):
            return
        shared = listed.path in {folder.path + name for folder, name in self._lists_for(TRAIN)}
        if shared and (row := namesake(rows, _walk(train))):
            raise Unlabelled(
                f"{row.file} on line {row.line} of {listed.path} is in both {train} and "
                f"{place}. Name a list for the latter in `train.val_labels`, or set "
                "`train.val_path: none`."
            )


def _walk(place: SplitLocation) -> list[Folder]:
    chosen: dict[Folder, set[str]] = {}
    for folder, name in place.images:
        chosen.setdefault(folder, set()).add(name)
    parts = [
        folder.without({folder.path + name for name in folder.images if name not in names})
        for folder, names in chosen.items()
    ]
    return [inner for folder in place.folders for inner in folder.walk()] + parts


def _classes(place: SplitLocation) -> dict[str, list[Folder]]:
    """By name, the folders that hold each class, at any depth."""
    classes: dict[str, list[Folder]] = {}
    for top in place.folders:
        # A pattern such as `train/n*` names the classes themselves.
        is_class = len(place.folders) > 1 and top.images and not _is_shard(top)
        for folder in [top] if is_class and not role_of(top.name) else _class_folders(top):
            classes.setdefault(folder.name, []).extend(_within_class(folder))
    for folder in _walk(SplitLocation(images=place.images)):
        classes.setdefault(folder.name, []).append(folder)
    return classes


def _within_class(folder: Folder) -> Iterator[Folder]:
    """A tar beside loose images is the one that they came out of."""
    yield folder
    for _, inner in sorted(folder.folders.items()):
        if not (inner.is_tar and folder.images):
            yield from _within_class(inner)


def _is_shard(folder: Folder) -> bool:
    """A tar is a class, as in ILSVRC2012, unless it is numbered or has classes of its own."""
    if not folder.is_tar:
        return False
    inner = {name for name, each in folder.folders.items() if each.has_samples}
    return bool(_SHARD_NAME.fullmatch(folder.name) or inner - {folder.name, *_PLAIN_WRAPPERS})


def _class_folders(top: Folder) -> Iterator[Folder]:
    inner = [folder for _, folder in sorted(top.folders.items()) if not folder.is_tar]
    inner = [folder for folder in inner if folder.has_samples]
    if len(inner) < 2:  # beside class folders, a tar is only a leftover
        inner += [f for _, f in sorted(top.folders.items()) if f.is_tar and f.has_samples]
    if len(inner) == 1:
        (only,) = inner
        named_for_split = role_of(only.name) and role_of(only.name) == role_of(top.name)
        deep = sum(folder.has_samples for folder in only.folders.values()) > 1
        if only.name.lower() in _PLAIN_WRAPPERS or named_for_split or (deep and not only.images):
            yield from _class_folders(only)
            return
    for folder in inner:
        yield from _class_folders(folder) if _is_shard(folder) else [folder]


def _from_folders(classes: dict[str, list[Folder]]) -> Samples:
    samples = Samples("class folders", numbered=False)
    for label in sorted(classes):
        images = [(folder, name) for folder in classes[label] for name in folder.images]
        for folder, name in sorted(images, key=lambda image: image[0].path + image[1]):
            samples.add_file(folder, name, label)
    return samples
