"""Reading batches of encoded images from the disk, ahead of DALI and off the training thread."""

from __future__ import annotations

import collections
import errno
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nodestage.errors import NodestageError
from nodestage.trainer.data.index import SampleIndex
from nodestage.trainer.order import Batch

Bytes = NDArray[np.uint8]

_AHEAD = 2  # batches, each with a thread
_MOST_OPEN = 64  # files, by each of those


@dataclass(frozen=True)
class Read:
    batch: Batch
    images: list[Bytes]  # views of the buffer
    buffer: Bytes


class Reader:
    """Each batch is read into one buffer. Reusing those saves a page fault for every 4 KiB."""

    def __init__(self, index: SampleIndex, batches: Iterator[Batch]) -> None:
        """`batches` must not end."""
        self._index, self._batches = index, batches
        self._pool = ThreadPoolExecutor(_AHEAD, thread_name_prefix="reader")
        self._pending: collections.deque[Future[Read]] = collections.deque()
        self._spare: list[Bytes] = []
        self._flags = getattr(os, "RWF_NOWAIT", 0)

    def take(self) -> Read:
        while len(self._pending) <= _AHEAD:
            buffer = self._spare.pop() if self._spare else np.empty(0, np.uint8)
            self._pending.append(self._pool.submit(self._read, next(self._batches), buffer))
        return self._pending.popleft().result()

    def give_back(self, read: Read) -> None:
        self._spare.append(read.buffer)

    def _read(self, batch: Batch, buffer: Bytes) -> Read:
        files, offsets, lengths = self._index.locate(batch.samples)
        ends = np.cumsum(lengths).tolist()
        if len(buffer) < ends[-1]:
            buffer = np.empty(ends[-1] * 5 // 4, np.uint8)
        images = [buffer[end - length : end] for end, length in zip(ends, lengths, strict=True)]
        for first in range(0, len(images), _MOST_OPEN):
            part = slice(first, first + _MOST_OPEN)
            self._fill(files[part], offsets[part], images[part])
        return Read(batch, images, buffer)

    def _fill(self, files: list[str], offsets: list[int], images: list[Bytes]) -> None:
        """Asks for all that is not in memory before waiting for any: a disk is fast only so."""
        fds: dict[str, int] = {}
        late, file = [], ""
        try:
            for file, offset, image in zip(files, offsets, images, strict=True):
                if file not in fds:
                    fds[file] = os.open(file, os.O_RDONLY)
                if not self._read_if_cached(fds[file], offset, image):
                    os.posix_fadvise(fds[file], offset, len(image), os.POSIX_FADV_WILLNEED)
                    late.append((file, offset, image))
            for file, offset, image in late:
                if os.preadv(fds[file], [image.data], offset) != len(image):
                    raise OSError(errno.EIO, "it is shorter than it was")
        except OSError as error:
            raise NodestageError(
                f"{file} cannot be read: {error.strerror}. Check the disk, and mend the copy "
                "with `nodestage cache verify`."
            ) from None
        finally:
            for fd in fds.values():
                os.close(fd)

    def _read_if_cached(self, fd: int, offset: int, image: Bytes) -> bool:
        if not self._flags:
            return False
        try:
            return os.preadv(fd, [image.data], offset, self._flags) == len(image)
        except BlockingIOError:
            return False
        except (OSError, NotImplementedError):  # not every file system can tell
            self._flags = 0
            return False
