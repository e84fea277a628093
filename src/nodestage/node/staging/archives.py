"""Reading zip and tar members in one pass. The content decides the format, not the suffix."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nodestage.errors import NodestageError
from nodestage.node.staging import zstd
from nodestage.node.staging.streams import Chunks, chunks_of, forward_only
from nodestage.node.staging.tar_fast import SmallFile, small_files
from nodestage.units import format_size

_SUFFIX = re.compile(
    r"(?<=[^/])\.(zip|tar|tgz|tbz2?|txz|tzst|tar\.(gz|bz2|xz|zstd?))\Z", re.IGNORECASE
)
_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], Chunks]] = {
    rb"\x1f\x8b\x08": lambda file: chunks_of(gzip.GzipFile(fileobj=file)),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": lambda file: chunks_of(bz2.BZ2File(file)),
    rb"\xfd7zXZ\0": lambda file: chunks_of(lzma.LZMAFile(file)),  # noqa: SIM115
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.decompress,
}
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the real file",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page. Check the URL, and any login that it needs",
    rb"\Z": "empty. Download or pack it again",
}
_MOST_PADDING_BYTES = 2 * tarfile.RECORDSIZE
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, ValueError, OSError),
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


def is_archive(name: str) -> bool:
    return bool(_SUFFIX.search(name)) and not name.rpartition("/")[2].startswith("._")


def without_suffix(name: str) -> str:
    return _SUFFIX.sub("", name)


def members(
    file: io.BufferedReader,
    head: bytes,
    cursor: int,
    announce: Callable[[list[tuple[str, int]]], None],
    warn: Callable[[str], None],
) -> Iterator[Member]:
    """The members from `cursor` on. Read each one's chunks before taking the next.

    `head` is the file's first 512 bytes. A zip first tells `announce` its files and their sizes.
    """
    with _damage_explained():
        if head.startswith((b"PK\3\4", b"PK\5\6", b"PK\7\x08")):
            yield from _zip_members(file, cursor, announce)
            return
        for pattern, what in _IMPOSTORS.items():
            if re.match(pattern, head):
                raise NodestageError(f"it is not an archive: it is {what}.")
        for magic, decompress in _DECOMPRESSORS.items():
            if re.match(magic, head):
                file = forward_only(decompress(file))
        yield from _tar_members(file, cursor, warn)


@contextlib.contextmanager
def _damage_explained() -> Generator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise NodestageError(
            f"it is damaged or cut short ({error}). Download or pack it again; "
            "if it is not meant to be unpacked, set `unpack: never`."
        ) from error


def _guarded(open_member: Callable[[], Any]) -> Iterator[bytes]:
    with _damage_explained(), open_member() as content:
        yield from chunks_of(content)


class _StrictTarInfo(tarfile.TarInfo):
    """Reading on past the blocks of zeros in a concatenated tar must not skip damage too."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"bad tar header at byte {archive.offset}") from error


def _tar_members(
    file: io.BufferedReader, cursor: int, warn: Callable[[str], None]
) -> Iterator[Member]:
    """A tar has no index or checksum. Only how it ends can hint that some of it is missing."""
    file.seek(cursor)
    if file.peek(1):
        for member in _tar_entries(file):
            cursor = member.cursor
            yield member
    padding_bytes = file.tell() - cursor
    if padding_bytes < tarfile.BLOCKSIZE:
        warn("has no end mark")
    elif padding_bytes > _MOST_PADDING_BYTES:
        warn(f"ends in {format_size(padding_bytes)} of zeros")


def _tar_entries(file: io.BufferedReader) -> Iterator[Member]:
    archive = tarfile.TarFile(
        fileobj=file, tarinfo=_StrictTarInfo, ignore_zeros=True, encoding="utf-8"
    )
    while info := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
        if info.isreg():
            chunks = _guarded(lambda: archive.extractfile(info))
            yield Member(info.name, "file", archive.offset, chunks=chunks, size=info.size)
        elif info.type != b"V":  # a volume's label
            kinds = {tarfile.SYMTYPE: "link", tarfile.LNKTYPE: "hard link", b"D": "folder"}
            kind = "folder" if info.isdir() else kinds.get(info.type, "special")
            yield Member(info.name, kind, archive.offset, info.linkname)
        if not archive.pax_headers.keys() - {"comment"}:  # a global header would apply to them
            file.seek(archive.offset - 1)
            if not file.read(1):
                raise tarfile.ReadError("unexpected end of data")
            if files := small_files(file.peek(1), archive.offset):
                archive.offset = files[-1][2]
                yield Member("", "small files", archive.offset, files=files)


def _zip_members(
    file: io.BufferedReader, cursor: int, announce: Callable[[list[tuple[str, int]]], None]
) -> Iterator[Member]:
    archive = zipfile.ZipFile(file)
    infos = sorted(archive.infolist(), key=lambda info: info.header_offset)[cursor:]
    for info in infos:
        if info.flag_bits & 0x1:
            raise NodestageError(f"{info.filename!r} needs a password. Pack it again without one.")
    named = [(_zip_name(info), info) for info in infos]
    announce([(name, info.file_size) for name, info in named if not name.endswith("/")])
    for after, (name, info) in enumerate(named, cursor + 1):
        chunks = _guarded(lambda info=info: _open_zip_member(archive, info))  # type: ignore[misc]
        if name.endswith("/"):
            yield Member(name, "folder", after)
        elif stat.S_ISLNK(info.external_attr >> 16):
            yield Member(name, "link", after, next(chunks, b"").decode(errors="surrogateescape"))
        else:
            yield Member(name, "file", after, chunks=chunks, size=info.file_size)


def _open_zip_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Any:
    try:
        return archive.open(info)
    except NotImplementedError:
        raise NodestageError(
            f"{info.filename!r} uses zip method {info.compress_type}, which Python cannot read. "
            "Pack it again with `zip` or `tar`."
        ) from None


def _zip_name(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & 0x800:  # macOS writes UTF-8 without saying so
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode("utf-8")
    return name if "/" in name else name.replace("\\", "/")
