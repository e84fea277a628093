"""Streaming Zstandard through the system's libzstd.

The Python bindings are built per interpreter version, so they cannot be shipped to any node.
The C library is there wherever apt, rpm or systemd is.
"""

from __future__ import annotations

import ctypes
from collections.abc import Generator
from typing import IO

from nodestage.errors import NodestageError
from nodestage.stores.base import CHUNK_BYTES

_WINDOW_LOG_MAX = 100  # ZSTD_d_windowLogMax


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("pos", ctypes.c_size_t))


def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libzstd.so.1")
    except OSError:
        raise NodestageError(
            "reading .zst needs libzstd on the node. Install it (libzstd1 or libzstd)."
        ) from None
    library.ZSTD_createDCtx.restype = ctypes.c_void_p
    library.ZSTD_decompressStream.restype = ctypes.c_size_t
    library.ZSTD_getErrorName.restype = ctypes.c_char_p
    return library


def decompress(source: IO[bytes]) -> Generator[bytes]:
    """Yield all frames' content. Raises EOFError if cut short, and ValueError if damaged."""
    library = _library()
    context = ctypes.c_void_p(library.ZSTD_createDCtx())
    library.ZSTD_DCtx_setParameter(context, _WINDOW_LOG_MAX, 31)  # accept `zstd --long=31`
    output = ctypes.create_string_buffer(CHUNK_BYTES)
    unfinished = 1
    try:
        while data := source.read(CHUNK_BYTES):
            given = _Buffer(data, len(data), 0)
            more = True
            while more:
                made = _Buffer(ctypes.cast(output, ctypes.c_char_p), CHUNK_BYTES, 0)
                unfinished = library.ZSTD_decompressStream(
                    context, ctypes.byref(made), ctypes.byref(given)
                )
                if library.ZSTD_isError(ctypes.c_size_t(unfinished)):
                    raise ValueError(
                        library.ZSTD_getErrorName(ctypes.c_size_t(unfinished)).decode()
                    )
                yield ctypes.string_at(output, made.pos)
                more = given.pos < given.size or (made.pos == made.size and unfinished > 0)
    finally:
        library.ZSTD_freeDCtx(context)
    if unfinished:
        raise EOFError("the compressed data ends early")
