"""Matching a label file's rows with the images, wherever their paths were written from."""

from __future__ import annotations

import posixpath
import unicodedata
from collections import Counter

from nodestage.errors import NodestageError
from nodestage.trainer.data.samples import DataKeys, Samples, Unlabelled, whole_number
from nodestage.trainer.data.splits import role_of
from nodestage.trainer.data.tables import Row, read_table
from nodestage.trainer.data.tree import Folder, is_image

Image = tuple[Folder, str]
_VOTERS = 200


class Listed:
    """A label file, and the folders whose images it may name."""

    def __init__(self, home: Folder, name: str, folders: list[Folder], choices: DataKeys) -> None:
        self.path = home.path + name
        self._home = home
        self._by_stem: dict[str, list[Image]] = {}
        for folder in folders:
            for image in folder.images:
                self._by_stem.setdefault(_stem(image), []).append((folder, image))
        self.rows = read_table(
            home.read(name), self.path, choices, lambda cell: _stem(cell) in self._by_stem
        )

    def present(self, rows: list[Row], role: str) -> list[Row]:
        """Of a list for all splits, the rows for this one: by their paths, or by what is here."""
        if all(any(map(role_of, row.file.split("/")[:-1])) for row in rows):
            return [row for row in rows if role in map(role_of, row.file.split("/")[:-1])]
        return [row for row in rows if self._candidates(row.file)]

    def samples(self, rows: list[Row], hint: str) -> Samples:
        """In the order of their paths, so that the order of the rows does not matter."""
        if not any(row.label for row in rows):
            raise Unlabelled(f"{self.path} has no labels for these images. Add them.")
        samples = Samples(self.path, listed=len(rows))
        cut, base = self._rebasing(rows, hint)
        by_path = {
            key: image
            for images in self._by_stem.values()
            for image in images
            for path in [_path(image)]
            for key in (path.rpartition(".")[0], path)
        }
        found: list[tuple[str, Image, str]] = []
        labelled: dict[str, Row] = {}
        for row in rows:
            if not row.file or not row.label:
                raise NodestageError(
                    f"{self.path}, line {row.line}, has no {'label' if row.file else 'file'} "
                    f"for {row.file or row.label!r}. Complete the line or remove it."
                )
            file = posixpath.normpath(row.file)
            image = by_path.get(base + file[len(cut) :]) if file.startswith(cut) else None
            if not (image := image or self._only_one(file.removeprefix(cut))):
                samples.missing.append(f"{row.file} ({self.path}, line {row.line})")
                continue
            self._refuse_two_labels(labelled.setdefault(path := _path(image), row), row)
            found.append((path, image, row.label))
        for _, (folder, name), label in sorted(found, key=lambda each: each[0]):
            samples.add_file(folder, name, label)
        return samples

    def _refuse_two_labels(self, first: Row, row: Row) -> None:
        number = whole_number(row.label)
        if first.label != row.label and (number is None or number != whole_number(first.label)):
            raise NodestageError(
                f"{self.path} labels {row.file} as {first.label} on line {first.line} and as "
                f"{row.label} on line {row.line}. Keep one: an image has one class."
            )

    def _candidates(self, file: str) -> list[Image]:
        return self._by_stem.get(_stem(file), [])

    def _only_one(self, file: str) -> Image | None:
        """For names that leave out the folders, or whose suffix differs in case."""
        tail = f"/{_without_suffix(file)}"
        same = [i for i in self._candidates(file) if _without_suffix(f"/{_path(i)}").endswith(tail)]
        fitting = [i for i in same if not is_image(file) or _path(i).lower().endswith(file.lower())]
        return fitting[0] if len(fitting) == 1 else None

    def _rebasing(self, rows: list[Row], hint: str) -> tuple[str, str]:
        """What to cut from the start of the rows' paths, and what to put in its place."""
        votes: Counter[tuple[str, str]] = Counter()
        present = [posixpath.normpath(row.file) for row in rows if self._candidates(row.file)]
        for file in present[:: len(present) // _VOTERS + 1]:
            for folder, _ in self._candidates(file):
                theirs, ours = file.split("/")[:-1], _composed(folder.path).split("/")[:-1]
                while True:
                    votes[_joined(theirs), _joined(ours)] += 1
                    if not theirs or not ours or theirs.pop() != ours.pop():
                        break
        if not votes:
            return "", ""
        most = max(votes.values())
        cut = min((cut for (cut, _), count in votes.items() if count == most), key=len)
        bases = [base for (each, base), count in votes.items() if (each, count) == (cut, most)]
        if len(bases) > 1 and self._home.path in bases:
            return cut, self._home.path
        if len(bases) > 1 and any(len(self._candidates(file)) > 1 for file in present):
            raise NodestageError(
                f"The files that {self.path} names are in both {bases[0] or './'} and "
                f"{bases[1] or './'}. Set {hint}."
            )
        return cut, bases[0]


def namesake(rows: list[Row], folders: list[Folder]) -> Row | None:
    """A row that names no folder, and would fit an image in these as well."""
    stems = {_stem(image) for folder in folders for image in folder.images}
    return next((row for row in rows if "/" not in row.file and _stem(row.file) in stems), None)


def _joined(parts: list[str]) -> str:
    return "".join(f"{part}/" for part in parts)


def _composed(text: str) -> str:
    """macOS writes an accent as a character of its own, and a node's locale may be ASCII."""
    if text.isascii():
        return text
    meant = text.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", meant)


def _path(image: Image) -> str:
    return _composed(image[0].path + image[1])


def _without_suffix(path: str) -> str:
    return path.rpartition(".")[0] if is_image(path) else path


def _stem(path: str) -> str:
    return _composed(_without_suffix(path.replace("\\", "/").rpartition("/")[2]))
