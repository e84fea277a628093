"""Finds the image that a table's row names, wherever its path was written from."""

from __future__ import annotations

import bisect
import functools
import heapq
import posixpath
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from nodestage.errors import NodestageError
from nodestage.trainer.data.tree import Folder, Tree, is_image

_LOW = (1 << 32) - 1
_VOTERS = 200
# Folders that repeat the images' names for something else.
_MASKS = re.compile(r"(^|/)(masks?|trimaps|segmentations?|thumbnails)/", re.IGNORECASE)


class ImageSet:
    """Some folders' images in the order of their paths, searchable by path and by name.

    An image's *position* is its index in that order. Each search table holds a 32-bit hash and
    a position in one integer, which takes a tenth of a dictionary's memory.
    """

    def __init__(self, tree: Tree, folders: Sequence[Folder]) -> None:
        self._tree, self._folders = tree, folders

    @functools.cached_property
    def _tables(self) -> tuple[array[int], array[int], array[int]]:
        numbers, by_path, by_stem = array("I"), array("Q"), array("Q")
        in_order = heapq.merge(*(_paths(folder) for folder in self._folders if folder.images))
        for position, (path, number) in enumerate(in_order):
            bare = path.rpartition(".")[0]
            numbers.append(number)
            by_path.append((hash(bare) & _LOW) << 32 | position)
            by_stem.append((hash(bare.rpartition("/")[2]) & _LOW) << 32 | position)
            if not position % 4096:
                self._tree.advanced()
        for table in (by_path, by_stem):
            np.frombuffer(table, np.uint64).sort()
        return numbers, by_path, by_stem

    @property
    def numbers(self) -> array[int]:
        """By position, each image's number in the tree."""
        return self._tables[0]

    def path(self, position: int) -> str:
        return _composed(self._tree.path_of(self.numbers[position]))

    def named(self, file: str) -> Iterator[tuple[int, str]]:
        """The position and path of each image with this file's name, whatever its suffix."""
        stem = _stem(file)
        return (each for each in self._search(self._tables[2], stem) if _stem(each[1]) == stem)

    def has(self, file: str) -> bool:
        return next(self.named(file), None) is not None

    def at(self, path: str) -> int | None:
        """The image at this path, which may leave out the suffix."""
        if is_image(path):
            for position, own in self._search(self._tables[1], path.rpartition(".")[0]):
                if own == path:
                    return position
        found = self._search(self._tables[1], path)
        return max((n for n, own in found if own.rpartition(".")[0] == path), default=None)

    def _search(self, table: array[int], key: str) -> Iterator[tuple[int, str]]:
        hashed = hash(key) & _LOW
        at = bisect.bisect_left(table, hashed << 32)
        while at < len(table) and table[at] >> 32 == hashed:
            yield table[at] & _LOW, self.path(table[at] & _LOW)
            at += 1


class PathMatcher:
    """Maps the paths of one table to images, by the start that fits most of `files`.

    `home` is the table's own folder, and `remedy` ends the error if two folders fit alike.
    """

    def __init__(self, images: ImageSet, files: list[str], home: str, remedy: str) -> None:
        self._images = images
        self._cut = self._base = ""
        present = [_normal(file) for file in files if images.has(file)]
        votes: Counter[tuple[str, str]] = Counter()
        for file in present[:: len(present) // _VOTERS + 1]:
            for _, path in images.named(file):
                theirs, ours = file.split("/")[:-1], path.split("/")[:-1]
                while True:
                    votes[_joined(theirs), _joined(ours)] += 1
                    if not theirs or not ours or theirs.pop() != ours.pop():
                        break
        if not votes:
            return
        most = max(votes.values())
        self._cut = min((cut for (cut, _), count in votes.items() if count == most), key=len)
        bases = [base for (cut, base), count in votes.items() if (cut, count) == (self._cut, most)]
        bases = [base for base in bases if not _MASKS.search(base)] or bases
        self._base = home if home in bases else bases[0]
        twice = (len([*images.named(file)]) > 1 for file in present)
        if len(bases) > 1 and home not in bases and any(twice):
            raise NodestageError(f"in both {bases[0] or './'} and {bases[1] or './'}. {remedy}")

    def position(self, file: str) -> int | None:
        file = _normal(file)
        if file.startswith(self._cut):
            found = self._images.at(self._base + file[len(self._cut) :])
            if found is not None:
                return found
        # The row may leave out the folders, or spell the suffix in another case.
        file = file.removeprefix(self._cut)
        fitting = [
            position
            for position, path in self._images.named(file)
            if without_suffix(f"/{path}").endswith(f"/{without_suffix(file)}")
            and (not is_image(file) or path.lower().endswith(file.lower()))
        ]
        return fitting[0] if len(fitting) == 1 else None


def _paths(folder: Folder) -> Iterator[tuple[str, int]]:
    paths = (_composed(folder.path + name) for name in folder.image_names())
    pairs = zip(paths, folder.images, strict=True)
    return pairs if all(map(str.isascii, folder.image_names())) else iter(sorted(pairs))


def _joined(parts: list[str]) -> str:
    return "".join(f"{part}/" for part in parts)


def _normal(file: str) -> str:
    return _composed(posixpath.normpath(file))


def _composed(text: str) -> str:
    """The text in NFC: macOS writes an accent as its own character, and a locale may be ASCII."""
    if text.isascii():
        return text
    try:
        text = text.encode(errors="surrogateescape").decode(errors="surrogateescape")
    except UnicodeError:  # half of a pair, which JSON can spell
        return text
    return unicodedata.normalize("NFC", text)


def without_suffix(path: str) -> str:
    return path.rpartition(".")[0] if is_image(path) else path


def _stem(path: str) -> str:
    return _composed(without_suffix(path.replace("\\", "/").rpartition("/")[2]))
