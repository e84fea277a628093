"""Reads class folders: an image's class is the folder that it lies in."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nodestage.trainer.data.samples import DataKeys, Samples
from nodestage.trainer.data.splits import SplitLocation, role_of
from nodestage.trainer.data.tree import Folder, Tree

LAYOUT = "class folders"
_SHARD_NAME = re.compile(r"(.*[-_.]|shard|part)\d{2,}|0\d{3,}")
_PLAIN_WRAPPERS = ("images", "imgs")
_NO_CLASS_NAME = re.compile(
    r"(.*[-_ ])?(part|shard|batch|chunk|fold|split|images|imgs)[-_ ]?\d+"
    r"|(jpeg)?images|imgs|masks|annotations?|segmentations?|thumbnails|labels|unlabell?ed",
    re.IGNORECASE,
)

Classes = dict[str, list[Folder]]  # by name, the folders that hold each class, the top one first


def find_classes(location: SplitLocation) -> Classes:
    classes: Classes = {}
    for top in location.folders:
        if len(location.folders) < 2 or not top.images or _is_shard(top):
            named = [(folder.name, folder) for folder in _class_folders(top)]
        elif not role_of(top.name):  # a pattern such as `train/n*` names the classes themselves
            named = [(top.name, top)]
        elif top.parent and top.parent is not location.folders[top is location.folders[0]].parent:
            named = [(top.parent.name, top)]  # as in `*/train`
        else:
            named = [(folder.name, folder) for folder in _class_folders(top)]
        for name, folder in named:
            classes.setdefault(name, []).extend(_within_class(folder))
    for folder in SplitLocation(images=location.images).walk():
        classes.setdefault(folder.name, []).append(folder)
    return classes


def read_class_folders(tree: Tree, classes: Classes, keys: DataKeys) -> Samples:
    samples = Samples(tree, LAYOUT, numbered=False)
    if keys.class_from is None:
        samples.doubts += class_doubts(classes)
    elif keys.class_from != "top":
        classes = _by_lowest_folder(classes, whole_path=keys.class_from == "path")
    for label in sorted(classes):
        holders = [folder for folder in classes[label] if folder.images]
        images = [number for folder in holders for number in folder.images]
        samples.add(sorted(images, key=tree.path_of) if len(holders) > 1 else images, label)
        tree.advanced()
    return samples


def _by_lowest_folder(classes: Classes, whole_path: bool) -> Classes:
    lowest: Classes = {}
    for name, folders in classes.items():
        paths: dict[Folder | None, list[str]] = {}
        for folder in folders:
            own = [] if folder.name.lower() in _PLAIN_WRAPPERS else [folder.name]
            path = paths[folder] = paths[folder.parent] + own if folder.parent in paths else [name]
            lowest.setdefault("/".join(path) if whole_path else path[-1], []).append(folder)
    return lowest


def class_doubts(classes: Classes) -> Iterator[str]:
    for name, folders in classes.items():
        for folder in folders:
            below = [f for _, f in sorted(folder.folders.items()) if not f.is_tar and f.has_samples]
            if len(below) > 1 or (below and folder.images):
                inner = below[0].path.removeprefix(folders[0].path).rstrip("/")
                yield (
                    f"{folder} has folders below the class, such as {below[0]}. Say which names "
                    f"the class with `train.class_from`: top ({name}), last ({below[0].name}) or "
                    f"path ({name}/{inner}). List any that hold no samples in `train.ignore`."
                )
                return
    odd = [name for name in classes if _NO_CLASS_NAME.fullmatch(name)]
    if sum("mask" in name.lower() for name in classes) > 1:  # faces with and without
        odd = [name for name in odd if name.lower() != "masks"]
    if odd:
        yield (
            f"{classes[odd[0]][0]} would be a class, and is not named like one. Name the label "
            "file in `train.train_labels` or `train.label_key`, or list the folder in "
            "`train.ignore`. If it is a class, set `train.class_from: top`."
        )


def _within_class(folder: Folder) -> Iterator[Folder]:
    """A class's folder and those below. A tar beside loose images is where they came from."""
    yield folder
    for _, inner in sorted(folder.folders.items()):
        if not (inner.is_tar and folder.images):
            yield from _within_class(inner)


def _is_shard(folder: Folder) -> bool:
    """Whether it is a tar that is numbered or has classes of its own. Other tars are classes."""
    if not folder.is_tar:
        return False
    inner = {name for name, each in folder.folders.items() if each.has_samples}
    return bool(_SHARD_NAME.fullmatch(folder.name) or inner - {folder.name, *_PLAIN_WRAPPERS})


def _class_folders(top: Folder) -> Iterator[Folder]:
    inner = [folder for _, folder in sorted(top.folders.items()) if not folder.is_tar]
    inner = [folder for folder in inner if folder.has_samples]
    if len(inner) < 2:  # beside class folders, a tar is taken for a leftover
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
