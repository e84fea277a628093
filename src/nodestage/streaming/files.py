"""A dataset's files as a rank knows them, whether or not they have arrived."""

from __future__ import annotations

import functools
import json
import os
import re
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.protocol.codec import decode
from nodestage.protocol.launch import data_variable, placement_variable
from nodestage.protocol.streaming import NAMES, NOTES, SIZES, Placement
from nodestage.streaming.connection import Connection
from nodestage.system.files import walk

_PREFIX = data_variable("")


class DatasetFiles:
    """The files in a folder of a dataset, or in any other folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.placement: Placement | None = None  # if it is streamed or partitioned
        self._within = ""  # the folder's path in the dataset, with a final slash
        for name, root in job_datasets().items():
            given = os.environ.get(placement_variable(name))
            if given and self.folder.is_relative_to(root):
                self.placement = decode(Placement, json.loads(given))
                self._within = "".join(f"{part}/" for part in self.folder.relative_to(root).parts)
        self.stream = self.placement.stream if self.placement else None

    @classmethod
    def of(cls, dataset: str | os.PathLike[str]) -> DatasetFiles:
        """Take the name of one of the job's datasets, or else a folder."""
        named = isinstance(dataset, str) and "/" not in dataset
        files = cls(Path((named and os.environ.get(data_variable(str(dataset)))) or dataset))
        if not (files.stream or files.folder.is_dir()):
            known = ", ".join(name.lower() for name in job_datasets())
            raise NodestageError(
                f"{dataset} is neither a folder nor one of the job's datasets. "
                + (f"Name one of these: {known}." if known else "Outside a job, give a folder.")
            )
        return files

    @property
    def is_streamed(self) -> bool:
        """Whether it has `placement: stream`, even if it was whole from the start."""
        return self.placement is not None and self.placement.everywhere is None

    @property
    def notes(self) -> Path | None:
        """A stream's folder for what the ranks derive from its files."""
        return Path(self.stream, NOTES) if self.stream else None

    @functools.cached_property
    def listing(self) -> dict[str, tuple[int, int]]:
        """Each file's number and size by its path, in the order of the paths' bytes."""
        if not self.stream:
            files = ((path, entry) for path, entry in walk(self.folder) if entry.is_file())
            found = sorted((os.fsencode(path), entry.stat().st_size) for path, entry in files)
            return {os.fsdecode(path): (n, size) for n, (path, size) in enumerate(found)}
        names = os.fsdecode(Path(self.stream, NAMES).read_bytes()).split("\0")
        sizes, start = array("q", Path(self.stream, SIZES).read_bytes()), len(self._within)
        return {
            names[n][start:]: (n, size)
            for n, size in enumerate(sizes)
            if names[n].startswith(self._within)
        }

    def names(self) -> Iterator[str]:
        """Yield the files' names without their folders. Unlike `listing`, it costs little."""
        if not self.stream:
            return (name for _, _, names in os.walk(self.folder) for name in names)
        paths = os.fsdecode(Path(self.stream, NAMES).read_bytes())
        return (path[0].rpartition("/")[2] for path in re.finditer("[^\0]+", paths))

    def path_in_dataset(self, path: str) -> str:
        return self._within + path

    def connect(self, on_wait: Callable[[], None] = lambda: None) -> Connection:
        return Connection(self.stream, on_wait)

    def folder_for(self, connection: Connection) -> Path:
        """Where the files that it holds are."""
        return Path(connection.published, self._within) if connection.published else self.folder


def job_datasets() -> dict[str, Path]:
    """The folders of the job's datasets, by their names in the variables."""
    return {
        name.removeprefix(_PREFIX): Path(path).resolve()
        for name, path in sorted(os.environ.items())
        if name.startswith(_PREFIX)
    }
