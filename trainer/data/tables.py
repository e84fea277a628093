"""Label files, as people save them: from bytes to (line, file, label) rows."""

from __future__ import annotations

import csv
import io
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from nodestage.errors import NodestageError
from nodestage.system.text import decode_text
from nodestage.trainer.data.samples import DataKeys, NoSamples, Unlabelled, whole_number
from nodestage.trainer.data.tree import IMAGE_SUFFIXES, is_image

SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_FILE_TITLES = re.compile(
    r"(image|img|file|picture|photo)?(s|id|name|path|file|filename|filepath)?"
)
# The likeliest first.
_LABEL_TITLES = (
    *("label", "labels", "class", "category", "target", "classname", "labelname", "classid"),
    *("labelid", "categoryid", "classindex", "wnid", "synset", "species", "breed", "y"),
    "predictionstring",  # Kaggle's ImageNet: the class, and then boxes
)
_SPLIT_TITLES = ("split", "set", "subset", "dataset", "partition", "phase", "isvalid")
_SPLIT_NAMES = {"dev": "val", "eval": "val"}
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}  # fastai's column
_WORD = re.compile(r'"([^"]*)"|(\S+)')
_IMAGE_FIRST = re.compile(rf'([^"]*?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))(\s.*)?', re.I)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_SAMPLED_CHARACTERS = 1 << 18

Line = tuple[int, list[str]]


class Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str | None


def decode(content: bytes) -> str:
    text = decode_text(content)
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").rstrip("\x1a\0"))


def read_table(
    content: bytes, shown: str, choices: DataKeys, is_known: Callable[[str], bool]
) -> list[Row]:
    """`is_known` says whether a cell names one of the images, with or without its suffix."""
    text = re.sub(r"\r+\n?", "\n", decode(content))

    def is_file(cell: str) -> bool:
        return is_image(cell) or is_known(cell)

    try:
        lines = _split(text, _separator(text, is_file))
    except csv.Error as error:
        raise NodestageError(f"{shown} cannot be read: {error}. Check its quotes.") from None
    # Each value votes once: the label 1 recurs, and may happen to name 1.jpg.
    sampled = lines[:: len(lines) // 5000 + 1]
    values = dict.fromkeys(value for _, cells in sampled for value in enumerate(cells))
    votes = Counter(
        column for column, cell in values for _ in range(2 * is_image(cell) + is_known(cell))
    )
    if not votes:
        raise NoSamples(
            f"{shown} names no image of the dataset. Each line needs a file and its label."
        )
    file_at = votes.most_common(1)[0][0]
    first = next(n for n, (_, cells) in enumerate(lines) if is_file(_cell(cells, file_at)))
    titles, start = _header(lines, first, file_at, choices)
    if choices.image_key and _plain(choices.image_key) in titles:
        file_at = titles.index(_plain(choices.image_key))
    body = [line for line in lines[start:] if [_plain(cell) for cell in line[1]] != titles]
    label_at = _label_column(body, titles, file_at, choices, shown)
    split_at = next((titles.index(title) for title in _SPLIT_TITLES if title in titles), None)
    boxed = label_at is not None and _cell(titles, label_at) == "predictionstring"
    flagged = split_at is not None and titles[split_at] == "isvalid"
    split_names = _IS_VALID if flagged else _SPLIT_NAMES
    rows = []
    for number, cells in body:
        file = _cell(cells, file_at).replace("\\", "/")
        folder = posixpath.basename(posixpath.dirname(file))
        label = folder if label_at is None else _cell(cells, label_at).replace("\xa0", " ")
        split = None if split_at is None else _cell(cells, split_at)
        split = split and split_names.get(split.lower(), split)
        rows.append(Row(number, file, label.partition(" ")[0] if boxed else label, split))
    if not any(row.label for row in rows):
        raise Unlabelled(f"{shown} names files, but no labels. Add each one's after it.")
    return rows


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _separator(text: str, is_file: Callable[[str], bool]) -> str | None:
    """The one that sets most files' names apart. None stands for any run of spaces."""

    def merit(separator: str | None) -> tuple[int, int]:
        try:
            named = [c for _, c in _split(sample, separator) if any(map(is_file, c))]
        except csv.Error:
            return 0, 0
        return sum(len(cells) > 1 for cells in named), len(named)

    sample = text[:_SAMPLED_CHARACTERS]
    return max(("\t", ";", ",", "|", None), key=merit)


def _split(text: str, separator: str | None) -> list[Line]:
    """Without blank lines and comments, and without the spaces around each cell."""
    lines: list[Line] = []
    if separator is None:
        lines += ((n, _words(line.strip())) for n, line in enumerate(text.split("\n"), 1))
    else:
        # A comment's apostrophes and quotes must not swallow the lines after it.
        stream = io.StringIO(re.sub(r"(?m)^ *#.*\".*$", "", text))
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
        lines += ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    for _, cells in lines:
        while cells and not cells[-1]:
            cells.pop()
    return [(n, cells) for n, cells in lines if cells and not _is_comment(cells[0])]


def _is_comment(cell: str) -> bool:
    if cell.startswith("```"):  # pasted from Markdown
        return True
    return cell.startswith("#") and (cell[1:2] in " #" or not is_image(cell)) and cell != "#"


def _words(line: str) -> list[str]:
    """`my cat.jpg tabby cat` has two cells, and `7.jpg n01 0 0 63 63` has six."""

    def words(text: str) -> list[str]:
        return [quoted or bare for quoted, bare in _WORD.findall(text)]

    if line.startswith("# "):
        return []
    if not (match := _IMAGE_FIRST.fullmatch(line)):
        return words(line)
    file, rest = match[1], words(match[2] or "")
    if not rest and " " in file and _NUMBER.fullmatch(file.split()[0]):
        return file.split(None, 1)
    if '"' in line or any(map(_NUMBER.fullmatch, rest)):
        return [file, *rest]
    return [file, " ".join(rest)]


def _header(
    lines: list[Line], first: int, file_at: int, choices: DataKeys
) -> tuple[list[str], int]:
    """The columns' titles, if there are any, and the first line of samples.

    `first` is the first line that surely is one. Those before it may name files that are absent.
    """
    known = {*_LABEL_TITLES, _plain(choices.label_key or "label")}
    cells = lines[first][1]
    for n in reversed(range(first)):
        titles = [_plain(cell) for cell in lines[n][1]]
        own = _cell(titles, file_at)
        if own and len(titles) >= len(cells) and (known & {*titles} or _FILE_TITLES.fullmatch(own)):
            return titles, n + 1
    start = first
    while start and not is_image(cells[file_at]) and len(lines[start - 1][1]) == len(cells):
        if not re.search(r"\d", lines[start - 1][1][file_at]):
            break
        start -= 1
    above = lines[start - 1][1] if start else []
    return [_plain(cell) for cell in above] * (len(above) == len(cells)), start


def _label_column(
    body: list[Line], titles: list[str], file_at: int, choices: DataKeys, shown: str
) -> int | None:
    """None if the files stand alone, and so are labelled by their folders."""
    key = choices.label_key
    if key and _plain(key) in titles:
        return titles.index(_plain(key))
    if key and (column := whole_number(key)):
        return column - 1
    filled = {column for _, cells in body for column, cell in enumerate(cells) if cell}
    others = sorted(
        column
        for column in filled - {file_at}
        # pandas leaves its row numbers without a title.
        if not (titles and _cell(titles, column) in ("unnamed0", *_SPLIT_TITLES))
        and not (titles and column == 0 and not titles[0])
    )
    if not (key and titles):
        for title in _LABEL_TITLES:
            if title in titles and titles.index(title) != file_at:
                return titles.index(title)
        if len(others) <= 1:
            return others[0] if others else None
        # A label and then a box, as in tiny-imagenet's val_annotations.txt.
        boxes = ([_cell(cells, column) for column in others[1:]] for _, cells in body)
        if len(others) == 5 and any(all(map(_NUMBER.fullmatch, box)) for box in boxes):
            return others[0]
    number, cells = max(body[:1000], key=lambda line: len(line[1]))
    named = f"one of {', '.join(filter(None, titles))}, or " if titles else ""
    raise NodestageError(
        f"It is not clear which column of {shown} holds the labels; line {number} has {cells}. "
        f"Set `train.label_key` to {named}the column's number, from 1."
    )
