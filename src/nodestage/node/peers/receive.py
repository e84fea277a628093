"""Fetching one part from a peer, and checking it before it counts."""

from __future__ import annotations

import time
import zlib
from array import array
from collections.abc import Callable, Iterator
from itertools import groupby

from nodestage.node import calls
from nodestage.node.cache.ledger import PIECE_BYTES, Part, Piece
from nodestage.node.staging.board import LACKING
from nodestage.node.staging.manifest import Unit
from nodestage.node.staging.tree import Tree, check_link, inside_path
from nodestage.stores.base import CHUNK_BYTES
from nodestage.wire import Json

# A peer slower than this is given up, since another, or the source, will do better.
_GRACE_S, _LEAST_BYTES_PER_S = 30.0, 1 << 20


class BadPeer(Exception):
    """What it sent, or failed to, cannot be used."""


def receive(
    client: calls.Client,
    request: Json,
    unit: Unit,
    kept: array[int] | None,
    tree: Tree,
    basename: str,
    count: Callable[[int], None],
) -> Part:
    """`kept` says which of a unit's files are here already. `count` is told of each read."""
    only = None if kept is None else [i for i, crc32 in enumerate(kept) if crc32 == LACKING]
    answer = client.exchange({**request, "only": only})
    if not answer or "line" not in answer:
        raise BadPeer("it did not send a part that it offered")
    part = Part.decode(answer["line"].encode())
    _check(part, request["id"], unit, basename)
    if kept and any(c not in (LACKING, p[3]) for c, p in zip(kept, part.pieces, strict=True)):
        raise BadPeer("its checksums differ from this node's")
    pieces = part.pieces if only is None else [part.pieces[index] for index in only]
    deadline = time.monotonic() + _GRACE_S + sum(p[2] for p in pieces) / _LEAST_BYTES_PER_S

    def chunks(length: int) -> Iterator[bytes]:
        while length:
            data = client.read_some(min(length, CHUNK_BYTES))
            if not data or time.monotonic() > deadline:
                raise BadPeer("it is too slow" if data else "its connection broke")
            length -= len(data)
            count(len(data))
            yield data

    for small, run in groupby(
        _files(pieces), lambda file: len(file) == 1 and file[0][2] < PIECE_BYTES
    ):
        files = list(run)
        if small and unit.kind != "piece":
            _write_small([file[0] for file in files], chunks, tree)
            continue
        for file in files:
            path, offset, content = file[0][0], file[0][1], chunks(sum(piece[2] for piece in file))
            whole = unit.kind != "piece"
            if (
                tree.write(path, content) if whole else tree.write_at(path, offset, content)
            ) != file:
                raise BadPeer(f"its copy of {path} is damaged")
    return part


def _files(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """The pieces, with those of one file together."""
    file: list[Piece] = []
    for piece in pieces:
        if file and not piece[1]:
            yield file
            file = []
        file.append(piece)
    if file:
        yield file


def _write_small(pieces: list[Piece], chunks: Callable[[int], Iterator[bytes]], tree: Tree) -> None:
    content = memoryview(b"".join(chunks(sum(piece[2] for piece in pieces))))
    files, at = [], 0
    for path, _, length, crc32 in pieces:
        files.append((path, data := content[at : at + length]))
        at += length
        if zlib.crc32(data) != crc32:
            raise BadPeer(f"its copy of {path} is damaged")
    tree.write_small(files)


def _check(part: Part, id_: str, unit: Unit, basename: str) -> None:
    paths = [piece[0] for piece in part.pieces]
    if unit.kind == "archive":
        names = (*paths, *part.folders, *(path for path, _ in part.links))
        fits = all(inside_path(name) == name for name in names)
        for link in part.links:
            check_link(*link)
    elif unit.kind == "files":
        listed = [(inside_path(path or basename), 0, size) for path, size, _ in unit.files]
        fits = [piece[:3] for piece in part.pieces] == listed
    else:
        fits = set(paths) == {inside_path(unit.files[0][0] or basename)}
        fits &= unit.files[0][1] is None or sum(p[2] for p in part.pieces) == unit.size_bytes
    if not fits or part.id != id_:
        raise BadPeer("it sent a part that is not the manifest's")
