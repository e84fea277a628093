"""The process that reads a batch's files into memory shared with its rank.

It runs as a script on the standard library alone, so it starts at once and stays small. It ends
when its input closes, and so never outlives the rank.
"""

from __future__ import annotations

import errno
import functools
import mmap
import os
import pickle
import signal
import sys
from typing import NamedTuple

_MOST_OPEN_FILES = 64


class ReadRequest(NamedTuple):
    """Asks for these ranges of files, one after another, in one buffer of the shared memory."""

    buffer_offset: int
    buffer_size: int
    files: list[str]
    offsets: list[int]
    lengths: list[int]


class _RangeReader:
    def __init__(self) -> None:
        self._nowait = getattr(os, "RWF_NOWAIT", 0)

    def read(self, request: ReadRequest, buffer: memoryview) -> None:
        """Fill the buffer. An OSError names the file that failed."""
        ranges, start = [], 0
        for file, offset, length in zip(*request[2:], strict=True):
            ranges.append((file, offset, buffer[start : start + length]))
            start += length
        for first in range(0, len(ranges), _MOST_OPEN_FILES):
            self._fill(ranges[first : first + _MOST_OPEN_FILES])

    def _fill(self, ranges: list[tuple[str, int, memoryview]]) -> None:
        """Read the ranges, asking for all uncached ones before waiting: a disk is fast only so."""
        fds: dict[str, int] = {}
        uncached, file = [], ""
        try:
            for file, offset, target in ranges:
                if file not in fds:
                    fds[file] = os.open(file, os.O_RDONLY)
                if not self._read_if_cached(fds[file], offset, target):
                    os.posix_fadvise(fds[file], offset, len(target), os.POSIX_FADV_WILLNEED)
                    uncached.append((file, offset, target))
            for file, offset, target in uncached:
                if os.preadv(fds[file], [target], offset) != len(target):
                    raise OSError(errno.EIO, "it is shorter than it was")
        except OSError as error:
            raise OSError(error.errno, error.strerror, file) from None
        finally:
            for fd in fds.values():
                os.close(fd)

    def _read_if_cached(self, fd: int, offset: int, target: memoryview) -> bool:
        if not self._nowait:
            return False
        try:
            return os.preadv(fd, [target], offset, self._nowait) == len(target)
        except BlockingIOError:
            return False
        except (OSError, NotImplementedError):  # not every file system can tell
            self._nowait = 0
            return False


def serve(memory_fd: int) -> None:
    """Answer each pickled request on standard input with None, or with its OSError."""
    # Schedulers and terminals signal every process, and the rank may still want batches then.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    reader = _RangeReader()

    @functools.cache
    def mapped(offset: int, size: int) -> memoryview:
        return memoryview(mmap.mmap(memory_fd, size, offset=offset))

    while True:
        try:
            request = ReadRequest(*pickle.load(sys.stdin.buffer))
        except (EOFError, pickle.UnpicklingError):
            return
        failure = None
        try:
            reader.read(request, mapped(request.buffer_offset, request.buffer_size))
        except OSError as error:
            failure = error
        pickle.dump(failure, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
