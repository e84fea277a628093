"""A zip's members, named alike on every version of Python."""

from __future__ import annotations

import bz2
import contextlib
import copy
import io
import lzma
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from nodestage.errors import NodestageError
from nodestage.node.archives import zstd
from nodestage.node.archives.limits import LONGEST_PATH_BYTES, MOST_ZIP_MEMBERS, Expansion
from nodestage.node.archives.members import ArchiveMember, MemberKind, damage_explained
from nodestage.node.archives.streams import chunks_of, forward_only
from nodestage.stores.base import CHUNK_BYTES

Announce = Callable[[list[tuple[str, int]]], None]

_ENCRYPTED, _UTF8 = 0x1, 0x800
_UNICODE_PATH = 0x7075
_DEFLATE64 = 9
_DOS_FOLDER = 0x10
_LEAST_RECORD_BYTES, _LEAST_FILE_BYTES = 46, 4096  # in the index, and on a disk
_KINDS = {stat.S_IFDIR: MemberKind.FOLDER, stat.S_IFLNK: MemberKind.LINK}
_KINDS |= dict.fromkeys((stat.S_IFCHR, stat.S_IFBLK), MemberKind.SPECIAL)


def _open_lzma(packed: IO[bytes]) -> Any:
    """Open a member's LZMA data, by giving it the head of an `.lzma` file of unknown length."""
    head = packed.read(9)[4:] + b"\xff" * 8
    whole = (chunk for part in (io.BytesIO(head), packed) for chunk in chunks_of(part))
    return lzma.LZMAFile(forward_only(whole), format=lzma.FORMAT_ALONE)


# `zipfile` lacks two of these, and holds in memory all that one read of the others expands to.
_METHODS: dict[int, Callable[[IO[bytes]], Any]] = {
    zipfile.ZIP_BZIP2: bz2.BZ2File,
    zipfile.ZIP_LZMA: _open_lzma,
    93: lambda packed: forward_only(zstd.decompress(packed)),
    95: lzma.LZMAFile,
}


def zip_members(
    file: io.BufferedReader, cursor: int, expansion: Expansion, announce: Announce
) -> Iterator[ArchiveMember]:
    _check_index(file, expansion)
    archive = zipfile.ZipFile(file)
    infos = sorted(archive.infolist(), key=lambda info: info.header_offset)[cursor:]
    named = [(_name(info), info) for info in infos]
    for name, info in named:
        if info.flag_bits & _ENCRYPTED:
            raise NodestageError(f"{name!r} needs a password. Pack it again without one.")
    expansion.add(sum(info.file_size for info in infos), len(infos))
    announce([(name, info.file_size) for name, info in named if not name.endswith("/")])
    for after, (name, info) in enumerate(named, cursor + 1):
        kind = MemberKind.FOLDER if name.endswith("/") else _kind(info)
        if kind is MemberKind.FILE:
            yield ArchiveMember(
                name,
                kind,
                after,
                chunks=_content(archive, info),
                size=info.file_size,
                is_executable=bool(info.external_attr >> 16 & stat.S_IXUSR),
                has_checksum=True,
            )
        elif kind is MemberKind.LINK:
            target = b"".join(_content(archive, info)).decode(errors="surrogateescape")
            yield ArchiveMember(name, kind, after, target)
        else:
            yield ArchiveMember(name, kind, after)


def _kind(info: zipfile.ZipInfo) -> MemberKind:
    kind = _KINDS.get(stat.S_IFMT(info.external_attr >> 16), MemberKind.FILE)
    if kind is MemberKind.LINK and info.file_size > LONGEST_PATH_BYTES:
        raise zipfile.BadZipFile(f"the link {info.filename!r} is too long to be one")
    if kind is MemberKind.FOLDER or (kind is MemberKind.FILE and info.external_attr & _DOS_FOLDER):
        return MemberKind.FILE if info.file_size else MemberKind.FOLDER
    return kind


def _check_index(file: io.BufferedReader, expansion: Expansion) -> None:
    """Refuse an index too large for `zipfile`, which takes about 700 bytes for each member."""
    end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
    if not end:
        raise zipfile.BadZipFile("the index at a zip's end is missing")
    disk, count, size_bytes = end[1], end[4], end[5]
    if disk not in (0, 0xFFFF):
        raise NodestageError("it is one part of a split zip. Join them: `zip -s 0 X --out Y`.")
    if count > MOST_ZIP_MEMBERS:
        raise NodestageError(
            f"it holds {count:,} files, and a zip may hold {MOST_ZIP_MEMBERS:,}. Pack it as a tar."
        )
    expansion.check(size_bytes // _LEAST_RECORD_BYTES * _LEAST_FILE_BYTES)


def _content(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[bytes]:
    method = info.compress_type
    if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, *_METHODS):
        what = "Deflate64, as Windows uses for large files" if method == _DEFLATE64 else method
        raise NodestageError(
            f"{info.filename!r} uses a zip method that Python cannot read ({what}). "
            "Pack it again with `zip` or `tar`."
        )
    with damage_explained():
        if method in _METHODS:
            yield from _decompressed(archive, info)
        else:
            with archive.open(info) as content:
                yield from chunks_of(content)


def _decompressed(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[bytes]:
    stored = copy.copy(info)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, info.compress_size
    del stored.CRC
    left_bytes, crc32 = info.file_size, 0
    with archive.open(stored) as packed:
        content = _METHODS[info.compress_type](packed)
        while left_bytes and (chunk := content.read(min(left_bytes, CHUNK_BYTES))):
            left_bytes, crc32 = left_bytes - len(chunk), zlib.crc32(chunk, crc32)
            yield chunk
    if left_bytes or crc32 != info.CRC:
        raise zipfile.BadZipFile(f"{info.filename!r} fails its checksum")


def _name(info: zipfile.ZipInfo) -> str:
    name = info.orig_filename
    if not info.flag_bits & _UTF8 and not name.isascii():
        with contextlib.suppress(UnicodeError):  # macOS writes UTF-8 without saying so
            name = name.encode("cp437").decode("utf-8")
    if not info.flag_bits & _UTF8 and b"up" in info.extra:
        name = _unicode_path(info) or name
    name = name.partition("\0")[0]
    return name if "/" in name else name.replace("\\", "/")


def _unicode_path(info: zipfile.ZipInfo) -> str | None:
    """Return the UTF-8 name that WinRAR and WinZip add to one in the local code page."""
    mark = struct.pack("<BL", 1, zlib.crc32(info.orig_filename.encode("cp437")))
    extra = info.extra
    while len(extra) >= 4:
        kind, size = struct.unpack("<HH", extra[:4])
        field, extra = extra[4 : 4 + size], extra[4 + size :]
        if kind == _UNICODE_PATH and field.startswith(mark):
            return field[len(mark) :].decode(errors="surrogateescape")
    return None
