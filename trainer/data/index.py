"""A split as an index of samples: (file, offset, length, label). The feed works only on that.

It is stored as columns and mapped, so opening takes no time, and a node's ranks share its memory.
"""

from __future__ import annotations

import copy
import hashlib
import itertools
import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nodestage.trainer.data.samples import Samples
from nodestage.trainer.data.tree import FileList

Ints = NDArray[np.int64]
# A place is how its samples' names begin, and the file that they lie in, if any.
_WHERE = ("place", "offset", "length")
_COLUMNS = (*_WHERE, "label", "name_end")
_FILE = "file"  # a column of a stream's index: the number by which its agent knows the file
_AT_ONCE = 1 << 14


def write_index(samples: Samples, stem: Path) -> str:
    """Returns a digest of the samples' labels and sizes in order, which holds when they move."""
    labels, tree = list(samples.label_counts()), samples.tree
    in_order = np.zeros(len(samples.codes), np.uint32)
    in_order[[samples.codes[label] for label in labels]] = np.arange(len(labels))
    place = np.empty(len(samples), np.uint32)
    offset, length = np.zeros(len(samples), np.int64), np.empty(len(samples), np.int64)
    name_end = np.zeros(len(samples) + 1, np.int64)
    in_stream = np.empty(len(samples) if tree.listing else 0, np.uint32)
    places: dict[tuple[str, str | None], int] = {}
    with open(f"{stem}.names", "wb") as file:
        for span, files, rows in _runs(samples):
            names = [os.fsencode(files[row]) for row in rows.tolist()]
            place[span] = places.setdefault((files.prefix, files.container), len(places))
            if files.container:
                offset[span] = np.frombuffer(files.offsets, np.uint64)[rows]
                length[span] = np.frombuffer(files.lengths, np.uint64)[rows]
            elif listing := tree.listing:
                paths = [files.prefix + files[row] for row in rows.tolist()]
                length[span] = list(map(listing.size_of, paths))
                in_stream[span] = list(map(listing.number_of, paths))
            else:
                folder = os.fsencode(f"{tree.path}/{files.prefix}")
                length[span] = [os.stat(folder + name).st_size for name in names]
            name_end[1:][span] = name_end[span.start] + np.cumsum([*map(len, names)])
            file.write(b"".join(names))
            tree.advanced()
        file.write(b"\n")  # an empty file cannot be mapped
    label = in_order[samples.labels]
    columns: list[NDArray[Any]] = [place, offset, length, label, name_end]
    for key, column in zip(_COLUMNS, columns, strict=True):
        _save(stem, key, column)
    if tree.listing:
        _save(stem, _FILE, in_stream)
    Path(f"{stem}.places.json").write_text(json.dumps(list(places)))
    Path(f"{stem}.missing.txt").write_bytes(samples.missing)
    digest = hashlib.sha256(json.dumps(labels).encode())
    for column, at in itertools.product((columns[3], length), range(0, len(samples), _AT_ONCE)):
        digest.update(column[at : at + _AT_ONCE].astype("<i8").tobytes())
    return digest.hexdigest()[:16]


def _runs(samples: Samples) -> Iterator[tuple[slice, FileList, Ints]]:
    """Stretches of samples that lie in one list of files, with their rows in it."""
    firsts = np.array(samples.tree.firsts)
    for at in range(0, len(samples), _AT_ONCE):
        numbers = samples.images[at : at + _AT_ONCE].astype(np.int64)
        lists = np.searchsorted(firsts, numbers, "right") - 1
        edges = [0, *(np.flatnonzero(np.diff(lists)) + 1).tolist(), len(numbers)]
        for start, end in itertools.pairwise(edges):
            files = samples.tree.lists[lists[start]]
            yield slice(at + start, at + end), files, numbers[start:end] - files.first


def _save(stem: Path, key: str, column: NDArray[Any]) -> None:
    np.save(f"{stem}.{key}.npy", column.astype(np.min_scalar_type(column.max(initial=0))))


def _load(stem: Path, keys: tuple[str, ...]) -> dict[str, NDArray[Any]]:
    return {key: np.asarray(np.load(f"{stem}.{key}.npy", "r")) for key in keys}


class SampleIndex:
    def __init__(self, root: Path, stem: Path, *, of_stream: bool = False) -> None:
        self._root = str(root)
        self._columns = _load(stem, (*_COLUMNS, _FILE) if of_stream else _COLUMNS)
        self._places = json.loads(Path(f"{stem}.places.json").read_text())
        with open(f"{stem}.names", "rb") as file:
            self._names = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self._kept: NDArray[Any] | None = None
        self._classes: Ints | None = None

    def __len__(self) -> int:
        return len(self._columns["label"] if self._kept is None else self._kept)

    def without(self, rows: list[int]) -> SampleIndex:
        """The index without those samples. The others are numbered anew."""
        rest = copy.copy(self)
        if rows:
            rest._kept = np.delete(np.arange(len(self), dtype=np.uint32), rows)
        return rest

    def with_classes(self, classes: list[int]) -> SampleIndex:
        """The index with each of the split's own labels mapped to its entry in `classes`."""
        mapped = copy.copy(self)
        mapped._classes = np.array(classes, np.int64)
        return mapped

    def write_moved(self, pack: Path, samples: Ints, lengths: list[int]) -> None:
        """Record that these samples' images now lie one after another in the file `pack`."""
        rows = self._rows(samples)
        place, offset, length = (self._columns[key].astype(np.int64) for key in _WHERE)
        place[rows] += len(self._places)
        offset[rows], length[rows] = np.cumsum([0, *lengths])[:-1], lengths
        for key, column in zip(_WHERE, (place, offset, length), strict=True):
            _save(pack, key, column)

    def moved(self, pack: Path) -> SampleIndex:
        """The same samples, read from where `write_moved` recorded."""
        moved, file = copy.copy(self), os.path.relpath(pack, self._root)
        moved._columns = self._columns | _load(pack, _WHERE)
        moved._places = self._places + [[prefix, file] for prefix, _ in self._places]
        return moved

    def files(self, samples: Ints) -> list[int]:
        """The numbers of the samples' files in their stream."""
        numbers: list[int] = self._columns[_FILE][self._rows(samples)].tolist()
        return numbers

    def move_to(self, root: Path) -> None:
        self._root = str(root)

    def labels(self, samples: Ints) -> Ints:
        own = self._columns["label"][self._rows(samples)].astype(np.int64)
        return own if self._classes is None else self._classes[own]

    def name(self, sample: int) -> str:
        row = int(self._rows(np.array([sample]))[0])
        start, end = self._columns["name_end"][row : row + 2].tolist()
        prefix: str = self._places[self._columns["place"][row]][0]
        return prefix + os.fsdecode(self._names[start:end])

    def locate(self, samples: Ints) -> tuple[list[str], list[int], list[int]]:
        """Each one's file, offset and length."""
        rows, columns = self._rows(samples), self._columns
        places = map(self._places.__getitem__, columns["place"][rows].tolist())
        starts, stops = columns["name_end"][rows].tolist(), columns["name_end"][rows + 1].tolist()
        files = [
            f"{self._root}/{container or prefix + os.fsdecode(self._names[start:stop])}"
            for (prefix, container), start, stop in zip(places, starts, stops, strict=True)
        ]
        return files, columns["offset"][rows].tolist(), columns["length"][rows].tolist()

    def read(self, sample: int) -> bytes:
        (file,), (offset,), (length,) = self.locate(np.array([sample]))
        fd = os.open(file, os.O_RDONLY)
        try:
            return os.pread(fd, length, offset)
        finally:
            os.close(fd)

    def _rows(self, samples: Ints) -> Ints:
        return samples if self._kept is None else self._kept[samples].astype(np.int64)
