"""A source's listing as a version of the dataset, cut into parts to copy. Pure."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from nodestage.node.cache.ledger import PIECE_BYTES
from nodestage.stores import FileInfo, Listing

_PART_FILES = 256


class Span(NamedTuple):
    """A stretch of a source file, and the path that the file takes in the dataset."""

    file: FileInfo
    path: str
    start: int
    end: int | None


def fingerprint(listing: Listing) -> str:
    """Names this version. A source that cannot show a change gets a new name every time."""
    if not all(file.version for file in listing.files):
        return uuid.uuid4().hex[:16]
    state = hashlib.sha256()
    for record in (*sorted(listing.files), *zip(sorted(listing.empty_folders))):
        state.update(("\0".join(map(str, record)) + "\0\n").encode(errors="surrogateescape"))
    return state.hexdigest()[:16]


def missing_spans(
    files: Iterable[tuple[FileInfo, str]], done: Container[tuple[str, int]], ranges: bool
) -> Iterator[Span]:
    """What is left to read, given the (path, offset) of each finished piece."""
    for file, path in files:
        if file.size is None:
            yield Span(file, path, 0, None)
            continue
        starts = [at for at in range(0, file.size or 1, PIECE_BYTES) if (path, at) not in done]
        if ranges:
            yield from (Span(file, path, at, min(at + PIECE_BYTES, file.size)) for at in starts)
        elif starts:
            yield Span(file, path, starts[0], file.size)


def cut_parts(spans: list[Span], readers: int) -> list[list[Span]]:
    """Group spans into parts: small enough to keep all readers busy and to lose little."""
    most_files = max(1, min(_PART_FILES, len(spans) // (4 * readers)))
    parts: list[list[Span]] = []
    size_bytes = PIECE_BYTES
    for span in spans:
        length = PIECE_BYTES if span.end is None else span.end - span.start
        if not parts or len(parts[-1]) >= most_files or size_bytes + length > PIECE_BYTES:
            parts.append([])
            size_bytes = 0
        parts[-1].append(span)
        size_bytes += length
    return parts
