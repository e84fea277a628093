"""A split as an index of samples: (file, offset, length, label). All else works on that.

It is stored as columns and mapped, so opening takes no time, and a node's ranks share its memory.
"""

from __future__ import annotations

import copy
import hashlib
import json
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nodestage.protocol.codec import Json
from nodestage.trainer.data.samples import Samples

Ints = NDArray[np.int64]
_COLUMNS = ("place", "offset", "length", "label", "name_end")


def write_index(samples: Samples, stem: Path) -> Json:
    """Returns the facts that other nodes need to know of it."""
    rows = samples.rows
    labels = sorted({row[4] for row in rows})
    numbers = {label: number for number, label in enumerate(labels)}
    names = [os.fsencode(row[1]) for row in rows]
    columns = {
        "place": np.fromiter((row[0] for row in rows), np.int64, len(rows)),
        "offset": np.fromiter((row[2] for row in rows), np.int64, len(rows)),
        "length": np.fromiter((row[3] for row in rows), np.int64, len(rows)),
        "label": np.fromiter((numbers[row[4]] for row in rows), np.int64, len(rows)),
        "name_end": np.cumsum([0, *map(len, names)]),
    }
    for key, column in columns.items():
        np.save(f"{stem}.{key}.npy", column.astype(np.min_scalar_type(column.max(initial=0))))
    Path(f"{stem}.names").write_bytes(b"".join([*names, b"\n"]))  # an empty file cannot be mapped
    Path(f"{stem}.places.json").write_text(json.dumps(list(samples.places)))
    Path(f"{stem}.missing.json").write_text(json.dumps(samples.missing))
    content = (
        json.dumps(labels).encode(),
        *(columns[key].astype("<i8").tobytes() for key in ("label", "length")),
    )
    return {
        "layout": samples.layout,
        "count": len(rows),
        "labels": labels,
        "numbered": samples.numbered,
        "listed": samples.listed,
        "missing": samples.missing[:1],  # on a share, all of them would be most of the list
        # Of the samples' labels and sizes in order, so that it holds when they move or are packed.
        "digest": hashlib.sha256(b"".join(content)).hexdigest()[:16],
    }


class SampleIndex:
    def __init__(self, root: Path, stem: Path) -> None:
        self._root = str(root)
        self._columns = {k: np.asarray(np.load(f"{stem}.{k}.npy", "r")) for k in _COLUMNS}
        self._places = json.loads(Path(f"{stem}.places.json").read_text())
        with open(f"{stem}.names", "rb") as file:
            self._names = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self._kept: NDArray[Any] | None = None
        self._classes: Ints | None = None
        self._pack: tuple[str, NDArray[Any]] | None = None

    def __len__(self) -> int:
        return len(self._columns["label"] if self._kept is None else self._kept)

    def without(self, rows: list[int]) -> SampleIndex:
        """The other samples are numbered anew."""
        rest = copy.copy(self)
        if rows:
            rest._kept = np.delete(np.arange(len(self), dtype=np.uint32), rows)
        return rest

    def with_classes(self, classes: list[int]) -> SampleIndex:
        """`classes` has the class of each of the split's own labels."""
        mapped = copy.copy(self)
        mapped._classes = np.array(classes, np.int64)
        return mapped

    def read_from(self, pack: Path, ends: NDArray[Any]) -> SampleIndex:
        """The same samples, with their images one after another in that file."""
        packed = copy.copy(self)
        packed._pack = str(pack), ends
        return packed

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
        if self._pack:
            pack, ends = self._pack
            return [pack] * len(rows), ends[rows].tolist(), (ends[rows + 1] - ends[rows]).tolist()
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
