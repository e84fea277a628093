"""Where the members of an uncompressed tar lie. Several times as fast as `tarfile` at that."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable

from nodestage.errors import NodestageError

_BLOCK = 512
_EMPTY = bytes(_BLOCK)
_LONGEST_HEADER = 1 << 20
_MOST_LINK_HOPS = 8


def members(
    file: str, start: int, length: int, shown: str, pulse: Callable[[], None]
) -> dict[str, tuple[int, int]]:
    """By path, the offset in `file` and the length of each file in the tar that begins at `start`.

    As when unpacking, a later member replaces an earlier one, and concatenated tars are read on.
    """
    fd = os.open(file, os.O_RDONLY)
    try:
        return _scan(fd, start, start + length, pulse)
    except ValueError as error:
        raise NodestageError(
            f"{shown} is not a whole tar: {error}. Download or pack it again."
        ) from None
    finally:
        os.close(fd)


def _scan(fd: int, at: int, end: int, pulse: Callable[[], None]) -> dict[str, tuple[int, int]]:
    found: dict[str, tuple[int, int]] = {}
    links: dict[str, str] = {}
    extra: dict[bytes, bytes] = {}  # what earlier headers say about the next member
    start = at
    while at < end:
        header = os.pread(fd, min(_BLOCK, end - at), at)
        at += _BLOCK
        if _EMPTY.startswith(header):
            continue
        size, kind = _checked_size(header, at - _BLOCK - start), header[156:157]
        if kind in b"xXLK":
            data = os.pread(fd, min(size, _LONGEST_HEADER), at)
            key = b"path" if kind == b"L" else b"linkpath"
            extra |= _pax(data) if kind in b"xX" else {key: data.rstrip(b"\0")}
        elif kind != b"g":
            path = _clean(extra.get(b"path") or _name(header))
            size = int(extra.get(b"size", size)) * (kind not in b"123456")
            if kind == b"S" or (extra and any(key.startswith(b"GNU.sparse") for key in extra)):
                raise ValueError(f"{path} is stored sparse, which needs `unpack: nested`")
            if kind in b"0\x007":
                found[path] = at, size
            elif kind in b"12":
                target = os.fsdecode(extra.get(b"linkpath") or _text(header[157:257]))
                beside = posixpath.dirname(path) if kind == b"2" else ""
                links[path] = _clean(posixpath.join(beside, target))
            extra = {}
            pulse()
        at += -(-size // _BLOCK) * _BLOCK
        if size < 0 or at > end:
            raise ValueError("it is cut short")
    for path, target in links.items():
        for _ in range(_MOST_LINK_HOPS):
            target = links.get(target, target)
        if target in found:
            found[path] = found[target]
    return found


def _checked_size(header: bytes, offset: int) -> int:
    if len(header) < _BLOCK:
        raise ValueError("it is cut short")
    try:
        if _number(header[148:156]) == sum(header) - sum(header[148:156]) + 8 * ord(" "):
            return _number(header[124:136])
    except ValueError:
        pass
    raise ValueError(f"there is no valid header at byte {offset:,}")


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    return int(_text(field).strip() or b"0", 8)


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
    return prefix + b"/" + _text(header[:100])


def _clean(path: bytes | str) -> str:
    return posixpath.normpath("/" + os.fsdecode(path)).lstrip("/")


def _pax(data: bytes) -> dict[bytes, bytes]:
    fields = {}
    while data.strip(b"\0"):
        digits = data.partition(b" ")[0]
        if int(digits) <= len(digits):
            raise ValueError("an extended header is damaged")
        key, _, value = data[len(digits) + 1 : int(digits) - 1].partition(b"=")
        fields[key], data = value, data[int(digits) :]
    return fields
