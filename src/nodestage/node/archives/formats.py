"""Reading zip and tar members in one pass. The content decides the format, not the suffix."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Callable, Iterator

from nodestage.errors import NodestageError
from nodestage.node.archives.limits import Expansion
from nodestage.node.archives.members import ArchiveMember, damage_explained
from nodestage.node.archives.sniffing import (
    HEAD_BYTES,
    decompressor_for,
    describe_mistake,
    starts_a_tar,
)
from nodestage.node.archives.streams import forward_only
from nodestage.node.archives.tars import tar_members
from nodestage.node.archives.zips import Announce, zip_members

_SUFFIX = re.compile(
    r"(?<=[^/])\.(zip|tar|tgz|tbz2?|txz|tzst|tar\.(gz|bz2|xz|zstd?))\Z", re.IGNORECASE
)
_MOST_LAYERS = 2  # a web server may compress a `.tar.gz` once more


def is_archive(name: str) -> bool:
    return bool(_SUFFIX.search(name)) and not name.rpartition("/")[2].startswith("._")


def without_suffix(name: str) -> str:
    return _SUFFIX.sub("", name)


def is_packed(file: io.BufferedReader, head: bytes) -> bool:
    """Whether the file is a zip or a tar, compressed or not, by its content alone."""
    if head.startswith(b"PK\x03\x04"):
        return True
    if decompress := decompressor_for(head):
        file.seek(0)
        try:
            with damage_explained():
                head = next(decompress(file), b"")[:HEAD_BYTES]
        except NodestageError as error:
            if type(error) is not NodestageError:  # it is the source that has failed
                raise
        finally:
            file.seek(0)
    return any(head) and starts_a_tar(head)


def members(
    file: io.BufferedReader,
    head: bytes,
    cursor: int,
    expansion: Expansion,
    announce: Announce,
    warn: Callable[[str], None],
) -> Iterator[ArchiveMember]:
    """Yield the members from `cursor` on. Read each one's chunks before taking the next.

    `head` is the file's first 512 bytes. A zip first tells `announce` its files and their sizes.
    """
    with damage_explained():
        stream = file
        for _ in range(_MOST_LAYERS):
            if decompress := decompressor_for(head):
                stream = forward_only(decompress(stream))
                head = stream.peek(1)[:HEAD_BYTES]
        if not (head and starts_a_tar(head)):
            if what := describe_mistake(head):
                raise NodestageError(f"it is not a zip or a tar: it is {what}.")
            # A self-extracting zip begins with its program.
            if stream is file and (head.startswith(b"PK") or zipfile.is_zipfile(file)):
                yield from zip_members(file, cursor, expansion, announce)
                return
        yield from tar_members(stream, cursor, expansion, warn)
