"""Telling what a file is by its first bytes: a tar, compressed data, or a download gone wrong."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable
from typing import IO

from nodestage.node.archives import zstd
from nodestage.node.archives.streams import Chunks, chunks_of
from nodestage.stores.base import CHUNK_BYTES

HEAD_BYTES = tarfile.BLOCKSIZE  # enough for any function here

Decompressor = Callable[[IO[bytes]], Chunks]

_DECOMPRESSORS: dict[bytes, Decompressor] = {
    rb"\x1f\x8b\x08": lambda file: chunks_of(gzip.GzipFile(fileobj=file)),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": lambda file: chunks_of(bz2.BZ2File(file)),
    rb"\xfd7zXZ\0": lambda file: chunks_of(lzma.LZMAFile(file)),  # noqa: SIM115
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.decompress,
}
_REPACK = "Pack it again with `zip` or `tar`"
_POINTERS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the real file",
    rb"(\.\./)*\.git/annex/|/annex/objects/": "a git-annex pointer. Run `git annex get`",
}
_A_PAGE = "a web page. Check the URL, and any login that it needs"
_PAGE = rb"(?is)(\xef\xbb\xbf)?\s*(<!--.*?-->\s*|<\?xml.*?>\s*)*<(!doctype html|html|head|error>)"
_MISTAKES = {
    **_POINTERS,
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": _A_PAGE,
    rb'\s*\{\s*"': "JSON, perhaps a server's error. Check the URL, and any login that it needs",
    rb"7z\xbc\xaf\x27\x1c": f"a 7-Zip file. {_REPACK}",
    rb"Rar!\x1a\x07": f"a RAR file. {_REPACK}",
    rb"\x04\x22\x4d\x18": f"compressed with LZ4. {_REPACK}",
    rb"\x1f\x9d": f"compressed with `compress`. {_REPACK}",
    rb"\Z": "empty. Download or pack it again",
}
_MISTAKE_MATCHERS = [(re.compile(pattern).match, what) for pattern, what in _MISTAKES.items()]


def starts_a_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return not any(head)
    return True


def decompressor_for(head: bytes, bare_zlib: bool = False) -> Decompressor | None:
    """Return what decompresses a file that begins so, or None if it is not compressed.

    Bare zlib, which TFRecords use, is known by one byte only, so the caller must expect it.
    """
    found = next((each for magic, each in _DECOMPRESSORS.items() if re.match(magic, head)), None)
    if not found and bare_zlib and head.startswith(b"\x78"):
        return _inflate
    return found if found and not starts_a_tar(head) else None


def describe_mistake(head: bytes) -> str | None:
    """Say what a file that begins so really is, with the remedy, if that is a common mistake."""
    return next((what for matches, what in _MISTAKE_MATCHERS if matches(head)), None)


def describe_stand_in(head: bytes, *, pages: bool) -> str | None:
    """Say what a file is, with the remedy, if it only stands where the real one should."""
    kinds = _POINTERS | ({_PAGE: _A_PAGE} if pages else {})
    return next((what for pattern, what in kinds.items() if re.match(pattern, head)), None)


def _inflate(file: IO[bytes]) -> Chunks:
    inflater = zlib.decompressobj()
    for chunk in chunks_of(file):
        while chunk:
            yield inflater.decompress(chunk, CHUNK_BYTES)
            chunk = b"" if inflater.eof else inflater.unconsumed_tail
    yield inflater.flush()
    if not inflater.eof:
        raise EOFError("it ends too soon")
