"""Indexing a streamed dataset from its listing, before its files have arrived."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.streaming.files import DatasetFiles

_MOST_READ = 512  # files, one after another, to find the samples and their labels


class CannotStream(Exception):
    """The index needs more than the listing. No reader takes this for a fault of the data."""

    def __init__(self, files: DatasetFiles, why: str) -> None:
        super().__init__(why)
        self.files = files


class StreamFailed(Exception):
    """Carries the stream's error past the readers, which would take it for the data's."""

    def __init__(self, error: NodestageError) -> None:
        self.error = error


class Listing:
    """A stream's folders and files. The few that are read stay until it is closed."""

    def __init__(self, files: DatasetFiles, on_wait: Callable[[], None]) -> None:
        self.files = files
        self._connection = files.connect(on_wait)
        self._read: dict[str, Path] = {}

    @functools.cached_property
    def _folders(self) -> dict[str, dict[str, bool]]:
        folders = collections.defaultdict[str, dict[str, bool]](dict)
        for path in self.files.listing:
            is_file = True
            while path:
                path, slash, name = path.rpartition("/")
                if name in folders[path + slash]:
                    break
                folders[path + slash][name], is_file = is_file, False
        return folders

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Each name in a folder, whose path is empty or ends in a slash, and if it is a file's."""
        return iter(self._folders[folder].items())

    def count_below(self, folder: str) -> int:
        return sum(
            is_file or self.count_below(f"{folder}{n}/") for n, is_file in self.entries(folder)
        )

    def number_of(self, path: str) -> int:
        return self.files.listing[path][0]

    def size_of(self, path: str) -> int:
        return self.files.listing[path][1]

    def fetch(self, path: str) -> Path:
        """Wait for a file, and return where it is."""
        if path not in self._read:
            if len(self._read) == _MOST_READ:
                raise CannotStream(self.files, "its labels lie in many small files")
            try:
                self._connection.hold([self.number_of(path)], by_all_nodes=True)
            except NodestageError as error:
                raise StreamFailed(error) from None
            self._read[path] = self.files.folder_for(self._connection) / path
        return self._read[path]

    def close(self) -> None:
        self._connection.close()
