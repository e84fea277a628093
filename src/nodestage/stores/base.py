"""What every store offers. A store raises only nodestage's errors, sorted for retrying."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nodestage.errors import (
    NodestageError,
    NotFound,
    Refused,
    SourceChanged,
    TransientError,
    explain,
)
from nodestage.protocol.peers import ListingDetails
from nodestage.stores.concurrency import Concurrency

CHUNK_BYTES = 1 << 20
MOST_FILES = 100_000_000  # in one source or archive


class FileInfo(NamedTuple):
    path: str  # relative to the store's root; empty when the root is itself the file
    size: int | None  # None when the server does not say
    version: str  # changes when the content does; empty when the store cannot tell


class Files:
    """A list of FileInfo, packed into a third of the memory: a dataset may have millions."""

    def __init__(self, files: Iterable[FileInfo] = ()) -> None:
        self.versioned = True
        self._records: list[bytes] = []
        for file in files:
            self.add(*file)

    def add(self, path: str, size: int | None, version: str) -> None:
        if "\0" in path:
            raise NodestageError(f"{path!r} cannot be a file's name. Rename it in the source.")
        if len(self._records) >= MOST_FILES:
            raise NodestageError(
                f"The source holds over {MOST_FILES:,} files. Check the path, or pack the files "
                "into shards."
            )
        self.versioned = self.versioned and bool(version)
        record = f"{path}\0{'' if size is None else size}\0{version}"
        self._records.append(record.encode("utf-8", "surrogateescape"))

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[FileInfo]:
        for record in self._records:
            path, size, version = record.decode("utf-8", "surrogateescape").split("\0", 2)
            yield FileInfo(path, int(size) if size else None, version)

    def sort(self) -> None:
        """Sort by the paths' bytes."""
        self._records.sort()

    def keep(self, wanted: Callable[[str], bool]) -> None:
        pairs = zip(self._records, self, strict=True)
        self._records = [record for record, file in pairs if wanted(file.path)]

    def add_to(self, checksum: Any) -> None:
        for at in range(0, len(self._records), 10_000):
            checksum.update(b"\0\n".join(self._records[at : at + 10_000]) + b"\0\n")


class Listing:
    def __init__(self, files: Iterable[FileInfo], empty_folders: list[str]) -> None:
        self.files = Files(files)
        self.empty_folders = empty_folders
        self.details = ListingDetails()


@dataclass(frozen=True)
class Search:
    """What a listing is for. It may still hold files that are not wanted."""

    # Of a file's path, or a folder's with a slash after it. What is not wanted causes no error.
    wants: Callable[[str], bool] = lambda path: True
    # Called with the files found so far, by a store that has more pages to go.
    on_page: Callable[[list[FileInfo]], None] = lambda files: None


EVERYTHING = Search()


class Source(ABC):
    """Files that can be listed, wherever they are."""

    url: str  # safe to show
    is_local = False  # whether they are at paths that the system's own calls can open

    @property
    def identity(self) -> str:
        """Tells this place from all others, whatever credentials open it."""
        return self.url

    @property
    def basename(self) -> str:
        return self.url.split("::")[0].rstrip("/").rpartition("/")[2]

    def url_of(self, path: str) -> str:
        return f"{self.url}/{path}" if path else self.url

    @abstractmethod
    def scan(self, search: Search = EVERYTHING) -> Listing:
        """List everything under the root. Raises NotFound if there is no such root."""

    @abstractmethod
    def store_for(self, details: ListingDetails) -> Store:
        """Return the store in which to read the files of a listing, which any node has made."""

    def changed(self, path: str) -> SourceChanged:
        url = self.url_of(path)
        error = SourceChanged(
            f"{url} changed while it was being copied. Stage again when nothing is writing to it."
        )
        error.file = url
        return error


class Store(Source):
    """A file or a folder that can be listed and read."""

    concurrency: Concurrency
    ranges = True  # whether reading from an offset skips the bytes before it
    shortest_span_bytes = 32 << 20  # that is worth a request of its own
    is_web = False  # whether a server may send a page in a file's place

    def store_for(self, details: ListingDetails) -> Store:
        self.ranges = not details.lacks_ranges
        return self

    @abstractmethod
    def at(self, path: str) -> Store:
        """Return the store for a file or folder in this one. They share their connections."""

    @abstractmethod
    def read(self, file: FileInfo, start: int, end: int | None) -> Generator[bytes]:
        """Yield the bytes from `start` to `end`. Raises SourceChanged if `file` is outdated."""

    def get(self, path: str) -> bytes:
        return b"".join(self.read(FileInfo(path, None, ""), 0, None))

    def is_executable(self, path: str) -> bool:
        return False

    def _explain(self, error: Exception, doing: str) -> NodestageError:
        return explain(error, doing)

    @contextmanager
    def _errors(self, verb: str, path: str = "") -> Generator[None]:
        try:
            yield
        except NodestageError:
            raise
        except Exception as error:
            raise self._explain(error, f"Cannot {verb} {self.url_of(path)}") from error


class WritableStore(Store):
    """A store that can be a job's `output`. A write is durable when it returns."""

    exclusive = True  # whether `create` holds against a rival writer
    atomic = True  # whether a `put` that is cut short leaves nothing under its name

    @abstractmethod
    def put(self, path: str, content: bytes | Path) -> None:
        """Write a whole file in one step, replacing any old one."""

    def connections_for(self, size_bytes: int) -> int:
        """Return how many requests at once a `put` of this size makes."""
        return 1

    @abstractmethod
    def create(self, path: str, content: bytes) -> bool:
        """Write a file unless it exists. Of several rivals, one gets True."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """List what lies directly in a folder; nothing if there is no such folder."""

    @abstractmethod
    def files_in(self, folder: str) -> list[FileInfo]:
        """The files at any depth in a folder, with paths from there; none if it does not exist."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file or a folder, if it exists."""

    @abstractmethod
    def move(self, path: str, to: str) -> None:
        """Move a file or a folder, if it exists. Repeat it to finish one that was cut short."""


def status_error(status: int, doing: str, detail: str = "") -> NodestageError:
    """Return the error, permanent or transient, that an HTTP status stands for."""
    said = f"{doing}: the server answered {status} {detail}".rstrip()
    if status in (408, 409, 425, 429) or (status >= 500 and status != 501):
        return TransientError(f"{said}.")
    if status in (404, 410):
        return NotFound(f"{said}. Check the URL.")
    if status in (401, 403):
        return Refused(f"{said}. Check the credentials and their rights.")
    return NodestageError(f"{said}. Check the URL and `storage_options`.")


def between(chunks: Iterable[bytes], start: int, end: int | None) -> Iterator[bytes]:
    """Yield only a span of a stream, and take no more from it than that needs."""
    at = 0
    for chunk in chunks:
        if wanted := chunk[max(start - at, 0) : None if end is None else end - at]:
            yield wanted
        at += len(chunk)
        if end is not None and at >= end:
            return
