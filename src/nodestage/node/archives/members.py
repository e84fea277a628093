"""What the readers of all archive formats give, and how they report damage."""

from __future__ import annotations

import contextlib
import enum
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


class MemberKind(enum.Enum):
    FILE = enum.auto()
    SMALL_FILES = enum.auto()  # several members at once, in `files`
    FOLDER = enum.auto()
    LINK = enum.auto()
    HARD_LINK = enum.auto()
    SPECIAL = enum.auto()  # a device or a pipe


@dataclass(frozen=True)
class ArchiveMember:
    name: str
    kind: MemberKind
    cursor: int  # where to start to get the members after this one
    target: str = ""
    chunks: Iterator[bytes] | None = None
    size: int = 0
    files: Sequence[SmallFile] = ()
    is_executable: bool = False
    has_checksum: bool = False  # which only its last chunk is checked against


@contextlib.contextmanager
def damage_explained() -> Generator[None]:
    """Turn whatever the readers raise on a damaged archive into an error for the user."""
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
