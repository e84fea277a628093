"""What the readers of all archive formats give, and how they report damage."""

from __future__ import annotations

import contextlib
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

from nodestage.errors import NodestageError
from nodestage.node.archives.tar_headers import SmallFile

# Not all that Python's readers raise on a bad header is of their own types.
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, ValueError, OSError, IndexError, OverflowError, RecursionError),
    NotImplementedError,
)


@dataclass(frozen=True)
class Member:
    name: str
    kind: str  # file | small files | folder | link | hard link | special
    cursor: int  # where to start to get the members after this one
    target: str = ""
    chunks: Iterator[bytes] | None = None
    size: int = 0
    files: Sequence[SmallFile] = ()


@contextlib.contextmanager
def damage_explained() -> Generator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise NodestageError(
            f"it is damaged or cut short ({error}). Download or pack it again; "
            "if it is not meant to be unpacked, set `unpack: never`."
        ) from error
    except MemoryError:
        raise NodestageError(
            "reading it takes more memory than this node gives. Pack it with a smaller "
            "dictionary or window, or as a plain tar."
        ) from None
