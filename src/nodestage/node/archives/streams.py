"""A source file, or a decompressed stream, as a file that tarfile and zipfile can read."""

from __future__ import annotations

import io
from collections.abc import Callable, Generator
from typing import IO, Any

from nodestage.stores.base import CHUNK_BYTES

Chunks = Generator[bytes, None, None]


def chunks_of(file: IO[bytes] | io.BufferedIOBase) -> Chunks:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def seekable(open_at: Callable[[int], Chunks], size: int) -> io.BufferedReader:
    """Make a file that reads on through short gaps, and asks the source anew only for a jump."""
    return io.BufferedReader(_Stream(None, open_at, size), CHUNK_BYTES)


def forward_only(chunks: Chunks) -> io.BufferedReader:
    return io.BufferedReader(_Stream(chunks, None, 0), CHUNK_BYTES)


class _Stream(io.RawIOBase):
    def __init__(
        self, chunks: Chunks | None, open_at: Callable[[int], Chunks] | None, size: int
    ) -> None:
        self._chunks = chunks
        self._open_at = open_at
        self._size = size
        self._held = memoryview(b"")  # the chunk last taken, which starts at _held_at
        self._held_at = 0
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        ahead = self._position - self._held_at
        near = 0 <= ahead <= len(self._held) + CHUNK_BYTES
        if self._open_at and not (self._chunks and near):
            if self._position >= self._size:
                return 0
            self._close_chunks()
            self._chunks = self._open_at(self._position)
            self._held, self._held_at = memoryview(b""), self._position
        assert self._chunks is not None and self._position >= self._held_at
        while (start := self._position - self._held_at) >= len(self._held):
            chunk = next(self._chunks, None)
            if chunk is None:
                return 0
            self._held, self._held_at = memoryview(chunk), self._held_at + len(self._held)
        data = self._held[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _close_chunks(self) -> None:
        if self._chunks:
            self._chunks.close()

    def close(self) -> None:
        self._close_chunks()
        super().close()
