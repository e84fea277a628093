"""Reading a tar's headers, several times faster than `tarfile` does."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Protocol
from zlib import adler32

# The kinds of header, as tar numbers them.
FILE, OLD_FILE, CONTIGUOUS_FILE, HARD_LINK, SYMBOLIC_LINK, SPARSE, GLOBAL = b"0\x00712Sg"
ZEROS = -1  # no header, but the padding at a tar's end
_LONG_NAME, _LONG_TARGET, _PAX, _SOLARIS_PAX = _EXTENSIONS = b"LKxX"
_WITHOUT_CONTENT = b"123456"

_BLOCK = 512
_EMPTY = bytes(_BLOCK)
_LONGEST_EXTENSION_BYTES = 1 << 20
_USUAL_PAX = re.compile(rb"(?:\d+ (?:(?:[amc]time|[ug]id|[ug]name)=.*|path=(.*))\n)*")

# Kind, name, a link's target, the content's offset and size, and the next header's offset.
# Plain tuples, since there is one for each file.
Header = tuple[int, bytes, bytes, int, int, int]
SmallFile = tuple[str, memoryview, int, bool]  # name, content, the next's offset, if executable


class Sliceable(Protocol):
    def __getitem__(self, where: slice, /) -> bytes: ...


def read_headers(tar: Sliceable, size_bytes: int) -> Iterator[Header]:
    """Yield each member's header, with its extensions applied. Raises ValueError at damage.

    It is one long loop because a call for each header would slow it measurably.
    """
    at, long_name = 0, b""
    extended: dict[bytes, bytes] = {}  # what else earlier headers say about the next member
    while at < size_bytes:
        start = at + _BLOCK
        header = tar[at:start]
        try:
            size = int(header[124:135], 8)
            # Adler-32's low half is the bytes' sum plus one, far faster than `sum`.
            total = (adler32(header) & 0xFFFF) - sum(header[148:156]) + 255
            usual = total == int(header[148:154], 8) and header[135] in b" \0"
        except ValueError:
            usual = False
        if not usual:
            if _EMPTY.startswith(header):
                yield ZEROS, b"", b"", start, 0, (at := start)
                continue
            size = _checked_size(header, at)
        kind, target = header[156] if start <= size_bytes else FILE, b""
        if kind != FILE:
            if kind in _EXTENSIONS and size >= 0:
                at = start + (size + _BLOCK - 1 & -_BLOCK)
                if at > size_bytes:
                    raise ValueError("it is cut short")
                content = tar[start : start + min(size, _LONGEST_EXTENSION_BYTES)]
                if kind == _LONG_NAME:
                    long_name = content.partition(b"\0")[0]
                elif kind == _LONG_TARGET:
                    extended[b"linkpath"] = content.partition(b"\0")[0]
                elif usual_pax := _USUAL_PAX.fullmatch(content):
                    long_name = usual_pax[1] or long_name
                else:
                    extended |= _pax_fields(content)
                    long_name = extended.get(b"path", long_name)
                continue
            target = extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]
            size *= kind not in _WITHOUT_CONTENT
        if extended and kind != GLOBAL:
            size = int(extended.get(b"size", size)) * (kind not in _WITHOUT_CONTENT)
            kind = SPARSE if b"GNU.sparse" in b"".join(extended) else kind
            extended = {}
        if long_name and kind != GLOBAL:
            name, long_name = long_name, b""
        else:
            name = header[:100].partition(b"\0")[0]
            if header[257:263] == b"ustar\0" and header[345:346] != b"\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
        at = start + (size + _BLOCK - 1 & -_BLOCK)
        if size < 0 or at > size_bytes:
            raise ValueError("it is cut short")
        yield kind, name, target, start, size, at


def small_files(data: bytes, offset: int) -> list[SmallFile]:
    """Return the ordinary files that lie whole at the start of `data`, a tar from `offset` on.

    It stops at anything else, damage included, and `tarfile` takes over for that member.
    """
    files: list[SmallFile] = []
    view = memoryview(data)
    with contextlib.suppress(ValueError):
        for kind, name, _, start, size, after in read_headers(data, len(data)):
            if kind != FILE or name[-1:] == b"/":
                break
            path = name.decode("utf-8", "surrogateescape")
            mode = int(data[start - 412 : start - 404].strip(b" \0") or b"0", 8)
            files.append((path, view[start : start + size], offset + after, mode & 0o100 > 0))
    return files


def _checked_size(header: bytes, offset: int) -> int:
    """Return the size in a header whose numbers are written in one of the rarer ways."""
    if len(header) < _BLOCK:
        raise ValueError("it is cut short")
    with contextlib.suppress(ValueError):
        if _number(header[148:156]) == sum(header) - sum(header[148:156]) + 8 * ord(" "):
            return _number(header[124:136])
    raise ValueError(f"there is no valid header at byte {offset:,}")


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _pax_fields(content: bytes) -> dict[bytes, bytes]:
    fields = {}
    while content.strip(b"\0"):
        digits = content.partition(b" ")[0]
        if (length := int(digits)) <= len(digits):
            raise ValueError("an extended header is damaged")
        key, _, value = content[len(digits) + 1 : length - 1].partition(b"=")
        fields[key], content = value, content[length:]
    return fields
