"""Parses a label file, as people save them, into a table in which one column names images."""

from __future__ import annotations

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nodestage.errors import NodestageError
from nodestage.system.text import decode_text
from nodestage.system.units import format_size
from nodestage.trainer.data import json_tables, limits, parquet
from nodestage.trainer.data.samples import DataKeys, NoSamples
from nodestage.trainer.data.splits import TEXT_SUFFIXES, File, plain, spelled_role
from nodestage.trainer.data.tree import IMAGE_SUFFIXES, FileSlice, is_image

# The likeliest first.
LABEL_TITLES = (
    *("label", "labels", "class", "category", "target", "classname", "labelname", "classid"),
    *("labelid", "categoryid", "classindex", "wnid", "synset", "species", "breed", "y"),
    "predictionstring",  # Kaggle's ImageNet: the class, and then boxes
)
NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_FILE_TITLES = re.compile(
    r"(image|img|file|picture|photo)?(s|id|name|path|file|filename|filepath)?"
)
_WORD = re.compile(r'"([^"]*)"|(\S+)')
_IMAGE_FIRST = re.compile(rf'([^"]*?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))(\s.*)?', re.I)
_CHUNK = 1 << 18  # characters, or bytes
_SAMPLED_LINES = 5000

Line = tuple[int, list[str]]  # its number, and its cells


@dataclass(frozen=True)
class Table:
    """Lines are parsed anew on each pass, as millions of them would not fit in memory."""

    path: str
    header: list[str]  # empty if there is none
    file_at: int
    lines: Callable[[], Iterator[Line]]
    sample: list[Line]  # spread over the lines, with the widest. Of a short table, all.
    spaced: bool = False  # whether only spaces part its columns

    @property
    def titles(self) -> list[str]:
        return [plain(title) for title in self.header]


def cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def read_text(file: File, one_line: bool = False) -> str:
    """A label file's text, with `\\n` for line ends. The limits are checked before it is loaded."""
    folder, name = file
    part, path = folder.slice_of(name), folder.path + name
    if part.length > limits.LABEL_FILE_BYTES:
        raise _over_limit(path, f"more than {format_size(limits.LABEL_FILE_BYTES)}")
    rows = since_line_end = 0
    for at in range(0, 0 if one_line else part.length, _CHUNK):
        chunk = folder.tree.read(FileSlice(part.file, part.offset + at, part.length - at), _CHUNK)
        rows += chunk.count(b"\n") or chunk.count(b"\r")
        last = max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))
        since_line_end = since_line_end * (last < 0) + len(chunk) - last - 1
        if since_line_end > limits.LINE_BYTES:
            line = f"line {rows + 1:,}"
            raise _over_limit(path, f"more than {format_size(limits.LINE_BYTES)} in {line}")
        if rows > limits.ROWS:
            raise _over_limit(path, f"more than {limits.ROWS:,} lines")
    text = decode_text(folder.read(name)).replace("\ufeff", "").rstrip("\x1a\0")
    text = text.replace("\r\n", "\n")  # the usual case, for which `re.sub` needs far more memory
    return unicodedata.normalize("NFC", re.sub(r"\r+\n?", "\n", text))


def _over_limit(path: str, what: str) -> NodestageError:
    return NodestageError(
        f"{path} has {what}, which is the limit for a label file. If it is none, list it in "
        "`train.ignore`."
    )


def read_table(file: File, keys: DataKeys, is_known: Callable[[str], bool]) -> Table:
    """`is_known` says whether a cell names one of the images, with or without its suffix."""
    folder, name = file
    path = folder.path + name
    try:
        if name.lower().endswith(TEXT_SUFFIXES):
            return _text_table(read_text(file), path, keys, is_known)
        if name.lower().endswith(".parquet"):
            records = parquet.table_records(file)
        elif name.lower().endswith(".json"):
            records = json_tables.document_records(read_text(file, one_line=True), path)
        else:
            text = read_text(file)
            records = json_tables.line_records(lambda: text_lines(text), path)
        header, lines = json_tables.as_cells(records)
        sample = _sample(lines())
    except MemoryError:
        raise NodestageError(
            f"{path} does not fit in memory. Write its labels as a CSV, or if it has none, list "
            "it in `train.ignore`."
        ) from None
    file_at = _named(header, keys.image_key, _file_column(sample, path, is_known))
    return Table(path, header, file_at, lines, sample)


def text_lines(text: str) -> Iterator[str]:
    at = 0
    while at < len(text):
        end = text.find("\n", at + _CHUNK) + 1 or len(text)
        yield from text[at:end].removesuffix("\n").split("\n")
        at = end


def _text_table(text: str, path: str, keys: DataKeys, is_known: Callable[[str], bool]) -> Table:
    def is_file(value: str) -> bool:
        return is_image(value) or is_known(value)

    separator = _separator(text[:_CHUNK], path, is_file)
    sample = _sample(_parse(text, separator, path))
    file_at = _file_column(sample, path, is_known)
    head: list[Line] = []
    for line in _parse(text, separator, path):
        head.append(line)
        if is_file(cell(line[1], file_at)):
            break
    header, start = _header(head, file_at, keys, spaced=separator is None)
    titles, first = [plain(title) for title in header], head[start][0]

    def is_body(line: Line) -> bool:
        """Files that were joined repeat their header."""
        like = titles and plain(cell(line[1], file_at)) == cell(titles, file_at)
        return line[0] >= first and not (like and [plain(each) for each in line[1]] == titles)

    return Table(
        path,
        header,
        _named(header, keys.image_key, file_at),
        lambda: filter(is_body, _parse(text, separator, path)),
        list(filter(is_body, sample)),
        spaced=separator is None,
    )


def _named(header: list[str], title: str | None, otherwise: int) -> int:
    titles = [plain(each) for each in header]
    return titles.index(plain(title)) if title and plain(title) in titles else otherwise


def _sample(lines: Iterator[Line]) -> list[Line]:
    kept: list[Line] = []
    stride, widest = 1, None
    for count, line in enumerate(lines):
        if not count % stride:
            kept.append(line)
        elif not widest or len(line[1]) > len(widest[1]):
            widest = line
        if len(kept) > 2 * _SAMPLED_LINES:
            kept, stride = kept[::2], stride * 2
    return [*kept, widest] if widest else kept


def _file_column(sample: list[Line], path: str, is_known: Callable[[str], bool]) -> int:
    # Each value votes once: the label 1 recurs, and may happen to name 1.jpg.
    votes: Counter[int] = Counter()
    for column, value in dict.fromkeys(each for _, cells in sample for each in enumerate(cells)):
        if weight := 2 * is_image(value) + is_known(value):
            votes[column] += weight
    if not votes:
        raise NoSamples(
            f"{path} names no image of the dataset. Each line needs a file and its label."
        )
    return votes.most_common(1)[0][0]


def _separator(start: str, path: str, is_file: Callable[[str], bool]) -> str | None:
    """The separator that sets most files' names apart. None stands for any run of spaces."""

    def merit(separator: str | None) -> tuple[int, int]:
        try:
            named = [c for _, c in _parse(start, separator, path) if any(map(is_file, c))]
        except NodestageError:
            return 0, 0
        return sum(len(cells) > 1 for cells in named), len(named)

    return max(("\t", ";", ",", "|", None), key=merit)


def _parse(text: str, separator: str | None, path: str) -> Iterator[Line]:
    """The lines' cells, without blank lines, comments and the spaces around each cell."""
    lines: Iterator[Line]
    if separator is None:
        lines = ((n, _words(line.strip())) for n, line in enumerate(text_lines(text), 1))
    else:
        # A comment's quotes must not swallow the lines after it.
        kept = (
            "\n" if '"' in line and line.lstrip(" ").startswith("#") else f"{line}\n"
            for line in text_lines(text)
        )
        reader = csv.reader(kept, delimiter=separator, skipinitialspace=True)
        lines = ((reader.line_num, [each.strip() for each in cells]) for cells in reader)
    try:
        for number, cells in lines:
            while cells and not cells[-1]:
                cells.pop()
            if cells and not _is_comment(cells[0]):
                yield number, cells
    except csv.Error as error:
        raise NodestageError(f"{path} cannot be read: {error}. Check its quotes.") from None


def _is_comment(first: str) -> bool:
    if first.startswith("```"):  # pasted from Markdown
        return True
    return first.startswith("#") and (first[1:2] in " #" or not is_image(first)) and first != "#"


def _words(line: str) -> list[str]:
    """A line's cells: `my cat.jpg tabby cat` has two, and `7.jpg n01 0 0 63 63` has six."""

    def words(text: str) -> list[str]:
        return [quoted or bare for quoted, bare in _WORD.findall(text)]

    if line.startswith("# "):
        return []
    if not (match := _IMAGE_FIRST.fullmatch(line)):
        return words(line)
    file, rest = match[1], words(match[2] or "")
    if not rest and " " in file and NUMBER.fullmatch(file.split()[0]):
        return file.split(None, 1)
    if '"' in line or any(map(NUMBER.fullmatch, rest)):
        return [file, *rest]
    if len(rest) > 1 and spelled_role(rest[-1]):
        return [file, " ".join(rest[:-1]), rest[-1]]
    return [file, " ".join(rest)]


def _header(head: list[Line], file_at: int, keys: DataKeys, spaced: bool) -> tuple[list[str], int]:
    """The columns' titles, if there are any, and the index in `head` of the first sample.

    The last line of `head` surely is a sample. Those before it may name files that are absent.
    """
    known = {*LABEL_TITLES, plain(keys.label_key or "label")}
    *_, (_, cells) = head
    for n in reversed(range(len(head) - 1)):
        titles = [plain(each) for each in head[n][1]]
        own, labelled = cell(titles, file_at), known & {*titles}
        wide_enough = len(titles) >= len(cells) or (spaced and labelled and len(titles) > 1)
        if own and wide_enough and (labelled or _FILE_TITLES.fullmatch(own)):
            return head[n][1], n + 1
    start = len(head) - 1
    for _, above in itertools.islice(reversed(head), 1, None):
        alike = len(above) == len(cells) or (spaced and len(above) > file_at + 1)
        if is_image(cells[file_at]) or not alike or not re.search(r"\d", above[file_at]):
            break
        start -= 1
    above = head[start - 1][1] if start else []
    return above * (len(above) == len(cells)), start
