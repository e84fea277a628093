"""Reading a tar's ordinary small files several times faster than `tarfile` does.

It stops at anything else, damage included, and `tarfile` takes over for that member.
"""

from __future__ import annotations

import re
from zlib import adler32

SmallFile = tuple[str, memoryview, int]  # name, content, and the offset of the next member

_BLOCK = 512
_PLAIN_RECORD = re.compile(rb"\d+ (?:[amc]time|[ug]id|[ug]name|(path))=([^\n]*)\n")


def small_files(data: bytes, offset: int) -> list[SmallFile]:
    """The members that lie whole at the start of `data`, which is at `offset` in the tar."""
    files: list[SmallFile] = []
    view, at, long_name = memoryview(data), 0, None
    while at + _BLOCK <= len(data):
        header = data[at : at + _BLOCK]
        try:
            size, checksum = int(header[124:135], 8), int(header[148:154], 8)
        except ValueError:
            break
        start = at + _BLOCK
        at = start + -(-size // _BLOCK) * _BLOCK
        # Adler-32's low half is the bytes' sum plus one, far faster than `sum`.
        total = (adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 8 * 0x20
        if at > len(data) or total != checksum or size < 0 or header[135] not in b" \0":
            break
        kind = header[156]
        if kind == 0x30:
            name = long_name or header[:100].partition(b"\0")[0]
            if not long_name and header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if name.endswith(b"/"):
                break
            files.append(
                (name.decode("utf-8", "surrogateescape"), view[start : start + size], offset + at)
            )
            long_name = None
        elif kind == 0x4C:  # GNU's long name
            long_name = data[start : start + size].partition(b"\0")[0]
        elif kind == 0x78 and not _PLAIN_RECORD.sub(b"", records := data[start : start + size]):
            if b" path=" in records:
                long_name = next((v for path, v in _PLAIN_RECORD.findall(records) if path), None)
        else:
            break
    return files
