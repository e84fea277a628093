"""The samples in one WebDataset or TFRecord shard. One of a node's ranks reads it for all."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nodestage.errors import NodestageError
from nodestage.protocol.codec import digest
from nodestage.trainer.data import records, sidecars
from nodestage.trainer.data.derived import Derived
from nodestage.trainer.data.samples import DataKeys, Samples, Unlabelled
from nodestage.trainer.data.tree import FileList, FileSlice, Folder, Tree, is_tar_name

FORMAT = 1
_COLUMNS = "codes", "offsets", "lengths", "names"


class Compressed(NodestageError):
    """The shard would have to be written out anew, for which a stream has no room."""


@dataclasses.dataclass(frozen=True)
class ShardTable:
    layout: str
    labels: list[str]
    codes: NDArray[Any]  # each sample's place in `labels`
    offsets: NDArray[Any]
    lengths: NDArray[Any]
    names: NDArray[np.uint8]  # after the shard's path, with a zero byte between them

    def __len__(self) -> int:
        return len(self.codes)

    def label_counts(self) -> dict[str, int]:
        return dict(zip(self.labels, np.bincount(self.codes).tolist(), strict=True))

    def name(self, row: int) -> str:
        return os.fsdecode(self.names.tobytes().split(b"\0")[row])


class _ShardTree(Tree):
    def unpack(self, name: str, chunks: object) -> FileSlice:
        raise Compressed(
            f"{name} is compressed, and a stream's shards are read where they lie. Store it "
            "uncompressed, or use another `placement`."
        )


def table_of(derived: Derived, folder: Path, path: str, keys: DataKeys, note: Path) -> ShardTable:
    """Read the shard at `path` in `folder`, unless the file `note` has its table."""
    key = digest([FORMAT, path, dataclasses.asdict(keys)])
    with open(folder / path, "rb") as shard:
        fcntl.flock(shard, fcntl.LOCK_EX)
        damaged = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
        with contextlib.suppress(*damaged), np.load(note) as saved:
            its_key, layout, labels = json.loads(saved["head"].tobytes())
            if its_key == key:
                return ShardTable(layout, labels, *(saved[name] for name in _COLUMNS))
        table = _table(_read(_ShardTree(derived, folder, keys.ignore), path, keys), path)
        arrays: dict[str, Any] = {name: getattr(table, name) for name in _COLUMNS}
        head = np.frombuffer(json.dumps([key, table.layout, table.labels]).encode(), np.uint8)
        with contextlib.suppress(OSError), note.open("wb") as file:  # it only saves time
            np.savez(file, head=head, **arrays)
        return table


def _read(tree: Tree, path: str, keys: DataKeys) -> Samples:
    if not is_tar_name(path):
        samples = records.read_shards(tree, [(tree.root.with_files([path]), path)], keys)
        if not samples:
            raise NodestageError(f"{path} has no records. List it in `train.ignore`.")
        return samples
    whole = FileSlice(path, 0, os.stat(f"{tree.path}/{path}").st_size)
    folders = list(Folder(tree, f"{path}/", tree.root, whole).walk())
    if not (suffix := sidecars.label_suffix(folders, keys)):
        raise Unlabelled(
            f"{path} has no images with labels beside them, such as 7.jpg and 7.cls. Set "
            "`train.label_key`, or list it in `train.ignore`."
        )
    return sidecars.read_sidecars(folders, suffix, keys)


def _table(samples: Samples, path: str) -> ShardTable:
    tree, numbers = samples.tree, samples.images.tolist()
    lists: list[FileList] = list(map(tree.list_of, numbers))
    rows = [(files, number - files.first) for files, number in zip(lists, numbers, strict=True)]
    names = "\0".join(files.prefix[len(path) :] + files[row] for files, row in rows)
    return ShardTable(
        samples.layout,
        list(samples.codes),
        samples.labels.copy(),
        np.array([files.offsets[row] for files, row in rows], np.int64),
        np.array([files.lengths[row] for files, row in rows], np.uint32),
        np.frombuffer(os.fsencode(names), np.uint8),
    )
