"""What every store offers. A store raises only nodestage's errors, sorted for retrying."""

from __future__ import annotations

import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nodestage.errors import (
    NodestageError,
    NotFound,
    SourceChanged,
    Stopped,
    TransientError,
    explain,
)

T = TypeVar("T")

CHUNK_BYTES = 1 << 20
TRIES = 5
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


class Store(ABC):
    """A file or a folder that can be listed and read."""

    url: str  # safe to show
    readers = 16  # reads at once that suit this kind of store
    is_local = False  # whether `url` is a path that the system's own calls can open
    ranges = True  # whether reading from an offset skips the bytes before it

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
    def scan(self) -> Listing:
        """List everything under the root. Raises NotFound if there is no such root."""

    @abstractmethod
    def read(self, file: FileInfo, start: int, end: int | None) -> Generator[bytes]:
        """Yield the bytes from `start` to `end`. Raises SourceChanged if `file` is outdated."""

    def get(self, path: str) -> bytes:
        return b"".join(self.read(FileInfo(path, None, ""), 0, None))

    def changed(self, path: str) -> SourceChanged:
        return SourceChanged(
            f"{self.url_of(path)} changed while it was being copied. "
            "Stage again when nothing is writing to it."
        )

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
        return NodestageError(f"{said}. Check the credentials and their rights.")
    return NodestageError(f"{said}. Check the URL and `storage_options`.")


def back_off(failures: int, stop: threading.Event | None = None) -> None:
    """Wait longer after each failure, at random so that nodes do not return together."""
    delay_s = min(0.2 * 2**failures, 10.0) * random.uniform(0.5, 1.5)
    if stop is None:
        time.sleep(delay_s)
    elif stop.wait(delay_s):
        raise Stopped("Stopped on request.")


def retrying(action: Callable[[], T], stop: threading.Event | None = None) -> T:
    """Do it, and try again a few times if it fails in a way that may pass."""
    for failures in range(TRIES - 1):
        try:
            return action()
        except SourceChanged:
            raise
        except TransientError:
            back_off(failures, stop)
    return action()


def read_span(
    store: Store, file: FileInfo, start: int, end: int | None, stop: threading.Event
) -> Generator[bytes]:
    """Yield exactly the bytes from `start` to `end`, going on where a broken read left off."""
    failures = 0
    while end is None or start < end:
        began_at = start
        try:
            for chunk in store.read(file, start, end):
                if stop.is_set():
                    raise Stopped("Stopped on request.")
                start += len(chunk)
                if end is not None and start > end:
                    raise store.changed(file.path)
                yield chunk
            if end is None or start == end:
                return
            raise TransientError(
                f"{store.url_of(file.path)} ended after {start} of its {file.size} bytes."
            )
        except SourceChanged:
            raise
        except TransientError:
            failures = 0 if start > began_at and store.ranges else failures + 1
            if failures >= TRIES:
                raise
            back_off(failures, stop)
