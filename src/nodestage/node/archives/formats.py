"""Reading zip and tar members in one pass. The content decides the format, not the suffix."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator

from nodestage.errors import NodestageError
from nodestage.node.archives import zstd
from nodestage.node.archives.limits import Expansion
from nodestage.node.archives.members import Member, damage_explained
from nodestage.node.archives.streams import Chunks, chunks_of, forward_only
from nodestage.node.archives.tars import starts_a_tar, tar_members
from nodestage.node.archives.zips import Announce, zip_members

_SUFFIX = re.compile(
    r"(?<=[^/])\.(zip|tar|tgz|tbz2?|txz|tzst|tar\.(gz|bz2|xz|zstd?))\Z", re.IGNORECASE
)
_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], Chunks]] = {
    rb"\x1f\x8b\x08": lambda file: chunks_of(gzip.GzipFile(fileobj=file)),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": lambda file: chunks_of(bz2.BZ2File(file)),
    rb"\xfd7zXZ\0": lambda file: chunks_of(lzma.LZMAFile(file)),  # noqa: SIM115
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.decompress,
}
_REPACK = "Pack it again with `zip` or `tar`"
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the real file",
    rb"(\.\./)*\.git/annex/|/annex/objects/": "a git-annex pointer. Run `git annex get`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": (
        "a web page. Check the URL, and any login that it needs"
    ),
    rb'\s*\{\s*"': "JSON, perhaps a server's error. Check the URL, and any login that it needs",
    rb"7z\xbc\xaf\x27\x1c": f"a 7-Zip file. {_REPACK}",
    rb"Rar!\x1a\x07": f"a RAR file. {_REPACK}",
    rb"\x04\x22\x4d\x18": f"compressed with LZ4. {_REPACK}",
    rb"\x1f\x9d": f"compressed with `compress`. {_REPACK}",
    rb"\Z": "empty. Download or pack it again",
}
_MOST_LAYERS = 2  # a web server may compress a `.tar.gz` once more


def is_archive(name: str) -> bool:
    return bool(_SUFFIX.search(name)) and not name.rpartition("/")[2].startswith("._")


def without_suffix(name: str) -> str:
    return _SUFFIX.sub("", name)


def members(
    file: io.BufferedReader,
    head: bytes,
    cursor: int,
    expansion: Expansion,
    announce: Announce,
    warn: Callable[[str], None],
) -> Iterator[Member]:
    """The members from `cursor` on. Read each one's chunks before taking the next.

    `head` is the file's first 512 bytes. A zip first tells `announce` its files and their sizes.
    """
    with damage_explained():
        stream = file
        for _ in range(_MOST_LAYERS):
            decompress = next((d for m, d in _DECOMPRESSORS.items() if re.match(m, head)), None)
            if decompress and not starts_a_tar(head):
                stream = forward_only(decompress(stream))
                head = stream.peek(1)[: tarfile.BLOCKSIZE]
        if not (head and starts_a_tar(head)):
            for pattern, what in _IMPOSTORS.items():
                if re.match(pattern, head):
                    raise NodestageError(f"it is not a zip or a tar: it is {what}.")
            # A self-extracting zip begins with its program.
            if stream is file and (head.startswith(b"PK") or zipfile.is_zipfile(file)):
                yield from zip_members(file, cursor, expansion, announce)
                return
        yield from tar_members(stream, cursor, expansion, warn)
