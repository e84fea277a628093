"""Reads batches of encoded images from the disk, ahead of DALI.

The reading is done by worker processes. Threads would take Python's interpreter lock back after
each of their system calls, several times an image, and so slow down both themselves and training.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import mmap
import os
import pickle
import queue
import subprocess
import sys
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from nodestage.errors import NodestageError, TransientError
from nodestage.trainer import read_worker
from nodestage.trainer.arrivals import Arrivals
from nodestage.trainer.data import visible
from nodestage.trainer.data.index import SampleIndex
from nodestage.trainer.data.shard_set import ShardSet
from nodestage.trainer.order import Batch

_WORKERS = 2
_BLANK_IMAGE = b"P6\n8 8\n255\n" + bytes(8 * 8 * 3)


@dataclass(frozen=True)
class _BatchBuffer:
    offset: int  # in the shared memory
    memory: mmap.mmap


@dataclass(frozen=True)
class EncodedBatch:
    batch: Batch
    images: list[memoryview]  # views of the buffer
    buffer: _BatchBuffer


class Reader:
    """Reads each batch into one buffer. Buffers are reused, as new memory faults on every page."""

    def __init__(self, index: SampleIndex | ShardSet, batches: Iterator[Batch]) -> None:
        """`batches` must not end."""
        self._index, self._batches = index, batches
        self.arrivals = batches if isinstance(batches, Arrivals) else None
        self._memory_fd = _shared_memory()
        self._spare: list[_BatchBuffer] = []
        self._pending: collections.deque[Future[EncodedBatch]] = collections.deque()
        self._pool = ThreadPoolExecutor(_WORKERS, thread_name_prefix="reader")
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        workers = [_Worker(self._memory_fd) for _ in range(_WORKERS)]
        for worker in workers:
            self._idle.put(worker)
        self._finalizer = weakref.finalize(self, _close, os.getpid(), workers, self._memory_fd)

    def close(self) -> None:
        """End the worker processes. Batches that were taken stay readable."""
        self._finalizer()

    def take(self) -> EncodedBatch:
        """Return the next batch, and start reading those after it."""
        while len(self._pending) <= _WORKERS:
            batch = next(self._batches)
            files, offsets, lengths = self._index.locate(batch.samples)
            buffer = self._buffer(sum(lengths))
            request = read_worker.ReadRequest(
                buffer.offset, len(buffer.memory), files, offsets, lengths
            )
            self._pending.append(self._pool.submit(self._read, batch, buffer, request))
        return self._pending.popleft().result()

    def recycle(self, encoded: EncodedBatch) -> None:
        """Let a later batch overwrite this one."""
        self._spare.append(encoded.buffer)

    def _buffer(self, size: int) -> _BatchBuffer:
        if self._spare:
            spare = self._spare.pop()
            if len(spare.memory) >= size:
                return spare
            with contextlib.suppress(OSError):  # gVisor cannot, and the pages then stay
                spare.memory.madvise(mmap.MADV_REMOVE)  # frees them in every process
        offset = os.fstat(self._memory_fd).st_size
        size = (2 * size // mmap.PAGESIZE + 1) * mmap.PAGESIZE  # untouched pages cost nothing
        os.ftruncate(self._memory_fd, offset + size)
        return _BatchBuffer(offset, mmap.mmap(self._memory_fd, size, offset=offset))

    def _read(
        self, batch: Batch, buffer: _BatchBuffer, request: read_worker.ReadRequest
    ) -> EncodedBatch:
        if self.arrivals and batch is self.arrivals.blank:  # its sample may have been evicted
            return EncodedBatch(batch, [memoryview(bytearray(_BLANK_IMAGE))], buffer)
        worker = self._idle.get()
        try:
            worker.read(request)
        finally:
            self._idle.put(worker)
        whole = memoryview(buffer.memory)
        bounds = itertools.pairwise(itertools.accumulate(request.lengths, initial=0))
        images = [whole[start:end] for start, end in bounds]
        if self.arrivals:  # whose images were not looked at beforehand
            self.arrivals.note_read(batch)
            images = list(map(self._made_visible, images, batch.samples.tolist()))
        return EncodedBatch(batch, images, buffer)

    def _made_visible(self, image: memoryview, sample: int) -> memoryview:
        if visible.is_plain(bytes(image[: visible.HEAD_BYTES])):
            return image
        transparent, bits = visible.examine(bytes(image))
        if 0 < bits < visible.FULL_BITS:
            raise NodestageError(
                f"{self._index.name(sample)} uses {bits} of its 16 bits. The scale for such images "
                "is found from all of them, so set `train.check_images: decode`, which stages the "
                "dataset first, or use another `placement`."
            )
        return memoryview(bytearray(visible.convert(bytes(image), 0))) if transparent else image


class _Worker:
    """One `read_worker` process."""

    def __init__(self, memory_fd: int) -> None:
        command = [sys.executable, "-S", read_worker.__file__, str(memory_fd)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, pass_fds=[memory_fd])

    def read(self, request: read_worker.ReadRequest) -> None:
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps(tuple(request)))
            process.stdin.flush()
            error = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError):
            raise TransientError(
                f"A process that reads the images ended with status {process.wait()}. "
                "Check whether the node ran out of memory."
            ) from None
        if error:
            raise NodestageError(
                f"{error.filename} cannot be read: {error.strerror}. Check the disk, and mend "
                "the copy with `nodestage cache verify`."
            )

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process as process:
            process.kill()


def _shared_memory() -> int:
    """Create a file in memory. Unlike one in /dev/shm, it is not capped at 64 MB in a pod."""
    # Conda's builds of Python lack `os.memfd_create`.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"nodestage-batches", 1)  # CLOEXEC
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
    return fd


def _close(owner_pid: int, workers: list[_Worker], memory_fd: int) -> None:
    if os.getpid() == owner_pid:  # and not a fork of it, such as a DataLoader's worker
        for worker in workers:
            worker.close()
        os.close(memory_fd)
