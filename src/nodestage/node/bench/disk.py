"""Writing and reading files past the page cache, and measuring how well that worked."""

from __future__ import annotations

import contextlib
import errno
import functools
import mmap
import os
import random
import re
import threading
from collections.abc import Generator
from pathlib import Path

from nodestage.errors import NodestageError, Stopped

CHUNK_BYTES = 4 << 20


@functools.cache
def _noise() -> memoryview:
    return memoryview(random.Random(0).randbytes(2 * CHUNK_BYTES))


def write_noise(path: Path, size_bytes: int, stop: threading.Event) -> None:
    """Write random bytes that a disk can neither compress nor deduplicate."""
    with path.open("wb") as file:
        for at in range(0, size_bytes, CHUNK_BYTES):
            if stop.is_set():
                raise Stopped("Stopped on request.")
            start = random.randrange(CHUNK_BYTES)
            file.write(_noise()[start : start + min(CHUNK_BYTES, size_bytes - at)])


def forget(path: str | Path) -> None:
    """Drop one file from the page cache. Pages that are not yet written stay."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(fd)


def new_buffer() -> mmap.mmap:
    """Make a buffer that is aligned to a page, as O_DIRECT needs."""
    return mmap.mmap(-1, CHUNK_BYTES, mmap.MAP_PRIVATE)


def read_chunks(path: Path, buffer: mmap.mmap, direct: bool) -> Generator[int]:
    """Read a whole file into `buffer`, and yield the size of each read."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT * direct), "rb", buffering=0) as file:
            left_bytes = os.fstat(file.fileno()).st_size
            while left_bytes > 0 and (count := file.readinto(buffer)):
                left_bytes -= count
                yield count
    except OSError as error:
        if direct and error.errno == errno.EINVAL:
            raise NodestageError(
                f"the file system of {path.parent} does not allow O_DIRECT. Leave out --direct."
            ) from error
        raise


def bytes_from_disk() -> int | None:
    """Return what this process has read from block devices, if the kernel counts it."""
    return _figure("/proc/self/io", r"(?m)^read_bytes: (\d+)")


def _figure(path: str, pattern: str) -> int | None:
    with contextlib.suppress(OSError):
        if found := re.search(pattern, Path(path).read_text()):
            return int(found[1])
    return None
