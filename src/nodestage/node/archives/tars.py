"""A tar's members, as `tar -xi` reads them."""

from __future__ import annotations

import io
import stat
import tarfile
from collections.abc import Callable, Iterator
from typing import Any

from nodestage.errors import NodestageError
from nodestage.node.archives.limits import LARGEST_HEADER_BYTES, Expansion
from nodestage.node.archives.members import ArchiveMember, MemberKind, damage_explained
from nodestage.node.archives.streams import chunks_of
from nodestage.node.archives.tar_headers import small_files
from nodestage.system.units import format_size

_MOST_PADDING_BYTES = 2 * tarfile.RECORDSIZE
_KINDS = {
    tarfile.SYMTYPE: MemberKind.LINK,
    tarfile.LNKTYPE: MemberKind.HARD_LINK,
    b"D": MemberKind.FOLDER,
}
_NO_FILE = (b"V", b"A")  # a volume's label, and Solaris's access rights
_CONTINUED = b"M"


class _CappedFile:
    """The file, with a cap on headers. `tarfile` would read whatever one says that it needs."""

    def __init__(self, file: io.BufferedReader, expansion: Expansion) -> None:
        self.tell, self.seek = file.tell, file.seek
        self.left_bytes: int | None = LARGEST_HEADER_BYTES  # None while content is read
        self._file = file
        self._expansion = expansion

    def read(self, size: int) -> bytes:
        if self.left_bytes is not None:
            if not 0 <= size <= self.left_bytes:
                raise tarfile.ReadError(f"a header of over {format_size(LARGEST_HEADER_BYTES)}")
            self.left_bytes -= size
        return self._file.read(size)

    def skip_zeros(self) -> int:
        ahead = self._file.peek(1)
        zeros = (len(ahead) - len(ahead.lstrip(b"\0"))) // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE
        self._expansion.add(zeros + tarfile.BLOCKSIZE)
        self.left_bytes = LARGEST_HEADER_BYTES
        return len(self._file.read(zeros))


class _StrictTarInfo(tarfile.TarInfo):
    """Reads on past the zeros in a concatenated tar, but not past damage."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            archive.offset += archive.fileobj.skip_zeros()
            raise
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"bad tar header at byte {archive.offset}") from error


def tar_members(
    file: io.BufferedReader, cursor: int, expansion: Expansion, warn: Callable[[str], None]
) -> Iterator[ArchiveMember]:
    """Yield the members from `cursor` on, and `warn` of an odd end.

    A tar has no index or checksum. Only how it ends can hint that some of it is missing.
    """
    file.seek(cursor)
    if file.peek(1):
        for member in _read_members(file, expansion):
            cursor = member.cursor
            yield member
    padding_bytes = file.tell() - cursor
    if padding_bytes < tarfile.BLOCKSIZE:
        warn("has no end mark")
    elif padding_bytes > _MOST_PADDING_BYTES:
        warn(f"ends in {format_size(padding_bytes)} of zeros")


def _read_members(file: io.BufferedReader, expansion: Expansion) -> Iterator[ArchiveMember]:
    capped: Any = _CappedFile(file, expansion)
    archive = tarfile.TarFile(
        fileobj=capped, tarinfo=_StrictTarInfo, ignore_zeros=True, encoding="utf-8"
    )
    while info := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
        if info.size < 0 or archive.offset < info.offset_data:  # it would go round for ever
            raise tarfile.ReadError(f"bad tar header at byte {info.offset}")
        stored_bytes = archive.offset - info.offset
        expansion.add(max(stored_bytes, info.size if info.isreg() else 0), 1)
        capped.left_bytes = None
        if info.type == _CONTINUED:
            raise NodestageError("it is one volume of several. Pack it again as one tar.")
        if info.isreg():
            chunks = _content(archive, info)
            yield ArchiveMember(
                info.name,
                MemberKind.FILE,
                archive.offset,
                chunks=chunks,
                size=info.size,
                is_executable=bool(info.mode & stat.S_IXUSR),
            )
        elif info.type not in _NO_FILE:
            kind = MemberKind.FOLDER if info.isdir() else _KINDS.get(info.type, MemberKind.SPECIAL)
            yield ArchiveMember(info.name, kind, archive.offset, info.linkname)
        capped.left_bytes = LARGEST_HEADER_BYTES
        if not archive.pax_headers.keys() - {"comment"}:  # a global header would apply to them
            file.seek(archive.offset - 1)
            if not file.read(1):
                raise tarfile.ReadError("unexpected end of data")
            if files := small_files(file.peek(1), archive.offset):
                expansion.add(files[-1][2] - archive.offset, len(files))
                archive.offset = files[-1][2]
                yield ArchiveMember("", MemberKind.SMALL_FILES, archive.offset, files=files)


def _content(archive: Any, info: tarfile.TarInfo) -> Iterator[bytes]:
    with damage_explained():
        yield from chunks_of(tarfile.ExFileObject(archive, info))
