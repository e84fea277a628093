"""Decides which of a table's columns give the label and the split, and reads its rows so."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from nodestage.errors import NodestageError
from nodestage.trainer.data.samples import NONE, DataKeys, Unlabelled, whole_number
from nodestage.trainer.data.splits import (
    SPLIT_FLAGS,
    SPLIT_TITLES,
    TRAIN,
    plain,
    role_of,
    spelled_role,
)
from nodestage.trainer.data.tables import LABEL_TITLES, NUMBER, Line, Table, cell

_SPLIT_TITLES = (*SPLIT_TITLES, "dataset")  # the last only if its values name splits
_TRUTH: dict[object, bool] = {
    **dict.fromkeys((1, "true", "yes", "y", "t"), True),
    **dict.fromkeys((0, "false", "no", "n", "f"), False),
}
NO_LABEL_TITLE = re.compile(
    r"(image|img|file|bbox|box)?(width|height|size|[xywh](min|max|\d)?|left|top|right|bottom)"
    r"|text|caption|prompt|description|url|licen[cs]e|author|date|md5|sha\d*|hash|bbox|unnamed0"
)

Labeller = Callable[[Line], str]


class Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str | None  # as the table writes it; None if the table has no splits


class Columns:
    """Raises nothing until `labeller` or `rows` is called."""

    def __init__(self, table: Table, keys: DataKeys) -> None:
        self._table, self._keys, self._titles = table, keys, table.titles
        self.notes: list[str] = []
        self.doubts: list[str] = []
        filled = {n for _, cells in table.sample for n, value in enumerate(cells) if value}
        self.others = sorted(
            n
            for n in filled - {table.file_at}
            # pandas leaves its row numbers without a title.
            if cell(self._titles, n) != "unnamed0" and not (n == 0 and self._titles[:1] == [""])
        )
        self._label_at = self._column(keys.label_key) if keys.label_key else None
        self._split_at, self.split_of = self._find_split()
        self.others = [
            n
            for n in self.others
            if n == self._label_at
            or (n != self._split_at and self.title(n) not in (*_SPLIT_TITLES, *SPLIT_FLAGS))
        ]

    def title(self, column: int) -> str:
        return cell(self._titles, column)

    def values(self, column: int) -> list[str]:
        return [cell(cells, column) for _, cells in self._table.sample]

    def may_be_labels(self) -> list[int]:
        """The columns that are not plainly something else, such as a size or a box."""
        numbers = [n for n in self.others if all(map(NUMBER.fullmatch, self.values(n)))]
        if not self._titles and len(numbers) == len(self.others) == 4:
            return []
        return [n for n in self.others if not NO_LABEL_TITLE.fullmatch(self.title(n))]

    def titled_labels(self) -> list[int]:
        """The columns with a label's title, the likeliest first. Beside `x`, `y` is a position."""
        titles = [t for t in LABEL_TITLES if t != "y" or "x" not in map(self.title, self.others)]
        found = (self._titles.index(title) for title in titles if title in self._titles)
        return [column for column in found if column != self._table.file_at]

    def guessed_title(self) -> str:
        """The title of a column that gives the labels only because there is no other."""
        alone = len(self.others) == 1 and not self.titled_labels() and not self._keys.label_key
        return cell(self._table.header, self.others[0]) if alone else ""

    def rows(self, lines: Iterable[Line], labeller: Labeller | None) -> Iterator[Row]:
        """Without a `labeller`, files are labelled by the folders in their paths."""
        file_at, split_of = self._table.file_at, self.split_of
        for line in lines:
            number, cells = line
            file = cell(cells, file_at).replace("\\", "/")
            label = labeller(line) if labeller else posixpath.basename(posixpath.dirname(file))
            yield Row(number, file, label.replace("\xa0", " "), split_of and split_of(cells))

    def _column(self, key: str) -> int | None:
        """The column that a title or a number from 1 names."""
        if plain(key) in self._titles:
            return self._titles.index(plain(key))
        return number - 1 if (number := whole_number(key) or 0) > 0 else None

    def _find_split(self) -> tuple[int | None, Callable[[list[str]], str] | None]:
        if self._keys.val_rows:
            return self._given_split(self._keys.val_rows)
        others = [n for n in self.others if n != self._label_at]
        for column in sorted(others, key=lambda n: self.title(n) not in _SPLIT_TITLES):
            if split_of := self._split_reader(column):
                return column, split_of
        for column in filter(self._is_titled_split, others):
            if len(values := sorted(set(self.values(column)))) > 1:
                title = self._table.header[column]
                self.doubts.append(
                    f"{self._table.path} has a column {title} with {', '.join(values[:5])}, which "
                    f"do not name splits. Choose the rows with `train.val_rows: {title}=VALUE` and "
                    f"`train.train_rows: {title}=VALUE`, or train on all with "
                    "`train.val_rows: none`."
                )
        return None, None

    def _is_titled_split(self, column: int) -> bool:
        return self.title(column) in (*SPLIT_TITLES, *SPLIT_FLAGS)

    def _given_split(self, val_rows: str) -> tuple[int | None, Callable[[list[str]], str] | None]:
        """The column and the splits by `train.val_rows` and `train.train_rows`."""
        title, train_rows = val_rows.partition("=")[0], self._keys.train_rows
        if val_rows == NONE or (at := self._column(title)) is None:
            return None, None
        roles = dict.fromkeys(_chosen_values(train_rows or ""), TRAIN)
        roles |= dict.fromkeys(_chosen_values(val_rows), "val")
        rest = sorted({value for value in self.values(at) if _comparable(value) not in roles})
        if not train_rows and len(rest) > 1 and self._is_titled_split(at):
            self.doubts.append(
                f"The rows of {self._table.path} whose {title} is {' or '.join(rest[:5])} would "
                f"all be trained on. Choose with `train.train_rows: {title}=VALUE,VALUE`."
            )
        otherwise = "" if train_rows else TRAIN
        return at, lambda cells: roles.get(_comparable(cell(cells, at)), otherwise)

    def _split_reader(self, column: int) -> Callable[[list[str]], str] | None:
        title, values = self.title(column), self.values(column)
        if title in SPLIT_FLAGS and any(_comparable(value) in _TRUTH for value in values):
            names = {text: SPLIT_FLAGS[title][not truth] for text, truth in _TRUTH.items()}
            return lambda cells: names.get(_comparable(cell(cells, column)), cell(cells, column))
        roles = [spelled_role(value) or role_of(value) for value in values]
        if title in _SPLIT_TITLES:
            is_split = any(roles)
        else:  # by its values alone
            mostly = sum(map(bool, roles)) >= 0.9 * len(roles) and len(set(roles) - {None}) > 1
            is_split = mostly and TRAIN in map(spelled_role, values) and title not in LABEL_TITLES
        if not is_split:
            return None
        return lambda cells: spelled_role(cell(cells, column)) or cell(cells, column)

    def labeller(self) -> Labeller | None:
        """What gives a line's label. None if the files stand alone."""
        key, others = self._keys.label_key, self.others
        if key and key.endswith("-") and (start := self._column(key[:-1])) is not None:
            return self._from(start)
        if (column := self._label_at) is not None:
            if column in (hot := self._one_hot_columns()) and len(hot) > 2:
                self.notes.append(
                    f"{self._table.path} has a column for each of {len(hot)} classes, and "
                    f"`train.label_key` makes two of them: {key} and the rest. Remove it for all."
                )
            return self._from(column) if self._runs_on(column) else self.of_column(column)
        if key and self._titles:
            raise self._unclear()
        titled, hot = self.titled_labels(), self._one_hot_columns()
        if hot and (not titled or (titled[0] in hot and len(hot) > 2)):
            return lambda line: self._hot_class(line, hot)
        if titled:
            return self._from(titled[0]) if self._runs_on(titled[0]) else self.of_column(titled[0])
        if len(others) == 1 or self._is_label_and_box():
            return self.of_column(others[0])
        if others and self._runs_on(others[0]):
            return self._from(others[0])
        if others:
            raise self._unclear()
        return None

    def of_column(self, column: int) -> Labeller:
        if self.title(column) == "predictionstring":
            return lambda line: cell(line[1], column).partition(" ")[0]
        return lambda line: cell(line[1], column)

    def _from(self, column: int) -> Labeller:
        """The rest of the line, but for a last word that gives the split."""
        end = self._split_at if (self._split_at or 0) > column else None
        return lambda line: " ".join(line[1][column:end])

    def _runs_on(self, column: int) -> bool:
        """Whether spaces cut labels that begin in this column, as in `0005000 Boeing 707`."""
        table = self._table
        if not table.spaced or column < table.file_at or self._split_at is not None:
            return False
        rests = [cells[column:] for _, cells in table.sample]
        if self._titles:
            return column == len(self._titles) - 1
        if column != table.file_at + 1:
            return False
        numbers = [[bool(NUMBER.fullmatch(word)) for word in rest] for rest in rests]
        if all(map(all, numbers)) or all(len(n) % 4 == 1 and all(n[1:]) for n in numbers):
            return False  # several numbers, or a label and its boxes
        ragged = len(set(map(len, rests))) > 1
        return ragged or (not self._keys.label_key and not any(map(any, numbers)))

    def _is_label_and_box(self) -> bool:
        """As in tiny-imagenet's val_annotations.txt, and unlike a box and then a label."""
        if len(self.others) != 5 or (self._titles and self.may_be_labels() != self.others[:1]):
            return False
        rows = [[cell(cells, n) for n in self.others] for _, cells in self._table.sample]
        numeric = [row for row in rows if all(map(NUMBER.fullmatch, row[1:]))]
        if not numeric or not all(NUMBER.fullmatch(row[0]) for row in numeric):
            return bool(numeric)
        figures = [[float(each.replace(",", ".")) for each in row] for row in numeric]
        if self._flag_columns() == self.others or any(row[0] % 1 for row in figures):
            return False

        def corners_from(at: int) -> bool:
            return all(row[at] < row[at + 2] and row[at + 1] < row[at + 3] for row in figures)

        return corners_from(1) or not corners_from(0)

    def _flag_columns(self) -> list[int]:
        return [n for n in self.others if {*map(_comparable, self.values(n))} <= {"", *_TRUTH}]

    def _one_hot_columns(self) -> list[int]:
        """The columns of 0 and 1, if nine rows in ten have exactly one of them set."""
        flags = self._flag_columns()
        titled = range(len(self._titles))
        flags = sorted({*flags, *(n for n in titled if self.title(n) and not any(self.values(n)))})
        if len(flags) < 2 or (not self._titles and flags != self.others):
            return []
        single = sum(len(_set_among(cells, flags)) == 1 for _, cells in self._table.sample)
        enough = single >= 0.9 * len(self._table.sample)
        return flags if enough and len(self._flag_columns()) > 1 else []

    def _hot_class(self, line: Line, flags: list[int]) -> str:
        (number, cells), header = line, self._table.header
        names = [header[n] if header else str(flags.index(n)) for n in _set_among(cells, flags)]
        if len(names) != 1:
            raise NodestageError(
                f"{self._table.path} has a column for each class, and line {number} marks "
                f"{' and '.join(names) or 'none'}. Mark exactly one: an image has one class."
            )
        return names[0]

    def _unclear(self) -> NodestageError:
        table, key = self._table, self._keys.label_key
        number, cells = max(table.sample[:1000], key=lambda line: len(line[1]))
        shown = f"line {number} has {[each[:40] for each in cells[:12]]}"
        if not key and len(self._flag_columns()) == len(self.others) > 1:
            return NodestageError(
                f"{table.path} marks several classes or none for some images, and the trainer "
                f"learns one class for each; {shown}. Write a column with that class. To learn "
                "only whether one column is 0 or 1, name it in `train.label_key`."
            )
        named = f"one of {', '.join(filter(None, table.header))}, or " if table.header else ""
        rest = f" If the label has spaces and ends the line, set it to `{table.file_at + 2}-`."
        worded = table.spaced and not all(map(NUMBER.fullmatch, cells[table.file_at + 1 :]))
        kind = Unlabelled if self._titles and not self.may_be_labels() else NodestageError
        return kind(
            f"It is not clear which column of {table.path} holds the labels; {shown}. Set "
            f"`train.label_key` to {named}the column's number, from 1.{rest * worded}"
        )


def _set_among(cells: list[str], columns: list[int]) -> list[int]:
    return [n for n in columns if _TRUTH.get(_comparable(cell(cells, n)))]


def _chosen_values(rows: str) -> list[object]:
    """The values in `COLUMN=A,B`."""
    return [_comparable(value) for value in rows.partition("=")[2].split(",") if value]


@functools.lru_cache(1024)
def _comparable(value: str) -> object:
    """The same for `1`, `1.0` and `1.0e+00`, and for `True` and `true`."""
    number = whole_number(value.strip())
    return value.strip().lower() if number is None else number
