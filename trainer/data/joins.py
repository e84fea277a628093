"""Joins the lists that only together give each image's label and split."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from nodestage.errors import NodestageError
from nodestage.trainer.data.columns import Columns
from nodestage.trainer.data.images import ImageSet, without_suffix
from nodestage.trainer.data.samples import DataKeys
from nodestage.trainer.data.splits import TEXT_SUFFIXES, TRAIN, File, role_of
from nodestage.trainer.data.tables import Line, Table, cell, read_table, read_text, text_lines

_ID_AND_VALUE = re.compile(r'"?([^\s,;"]+)"?[\s,;]+"?(.*?)"?')
_CLASS_NAMES = re.compile(r"class(es|_?names)\.\w+", re.IGNORECASE)


def join_by_id(table: Table, file: File, keys: DataKeys) -> tuple[Table, list[File]]:
    """Add the labels and splits that the lists beside a table of (id, file) give to its ids.

    That is CUB-200's form. Returns the table, and the files that were joined to it.
    """
    folder, others = file[0], Columns(table, keys).others
    if len(others) != 1 or role_of(file[1]):
        return table, []
    ids = {cell(cells, others[0]) for _, cells in table.sample}
    beside = [n for n in folder.other_names() if n.lower().endswith(TEXT_SUFFIXES) and n != file[1]]
    added: dict[str, dict[str, str]] = {}
    used: list[File] = []
    for name in beside if len(ids) == len(table.sample) > 1 else ():
        title = "label" if re.search("label", name, re.I) else "split"
        title = "is_train" if name.lower().startswith("train_test_split") else title
        if re.search("label|split", name, re.I) and ids <= (pairs := _pairs((folder, name))).keys():
            if title in added:
                raise NodestageError(
                    f"Both {folder.path}{name} and another list give a {title} to the ids of "
                    f"{table.path}. List the one that is not meant in `train.ignore`."
                )
            added[title] = pairs
            used.append((folder, name))
    for name in filter(_CLASS_NAMES.fullmatch, beside if "label" in added else ()):
        names, labels = _pairs((folder, name)), added["label"]
        if {*labels.values()} <= names.keys() and len({*names.values()}) == len(names):
            added["label"] = {each: names[label] for each, label in labels.items()}
            used.append((folder, name))

    def widened(cells: list[str]) -> list[str]:
        found = (pairs.get(cell(cells, others[0]), "") for pairs in added.values())
        return [cell(cells, table.file_at), *found]

    def lines() -> Iterator[Line]:
        return ((number, widened(cells)) for number, cells in table.lines())

    sample = [(number, widened(cells)) for number, cells in table.sample]
    return (Table(table.path, ["file", *added], 0, lines, sample) if used else table), used


def splits_by_name(
    lists: list[File], images: ImageSet, keys: DataKeys
) -> tuple[Callable[[str], str], list[File]]:
    """What gives a file's split, from lists without labels such as `val.txt`; and those lists.

    A file that none of them names is for training, unless one of them is for that.
    """

    def key(file: str) -> int | str:
        """The image that a row names, or else its name: on a share, most are elsewhere."""
        *folders, name = file.split("/")
        found = [*images.named(name)]
        if len(found) > 1:
            found = [each for each in found if each[1].split("/")[-2:-1] == folders[-1:]]
        return found[0][0] if len(found) == 1 else without_suffix(name)

    splits: dict[int | str, str] = {}
    used: list[File] = []
    for file in lists:
        try:
            table = read_table(file, keys, images.has)
        except NodestageError:
            continue  # it is reported with the other files that were not used
        columns, role = Columns(table, keys), role_of(file[1])
        if (role or columns.split_of) and not columns.others:
            used.append(file)
            for row in columns.rows(table.lines(), None):
                split = row.split or role or ""
                if splits.setdefault(image := key(row.file), split) == TRAIN:
                    splits[image] = split
    rest = "" if TRAIN in splits.values() else TRAIN
    return lambda file: splits.get(key(file), rest), used


def _pairs(file: File) -> dict[str, str]:
    """By the first cell of each line, the rest. Empty if an id has several values."""
    pairs: dict[str, str] = {}
    for line in text_lines(read_text(file)):
        match = _ID_AND_VALUE.fullmatch(line.strip())
        if match and pairs.setdefault(match[1], match[2]) != match[2]:
            return {}
    return pairs
