"""Fetching parts from a peer, and checking each before it counts."""

from __future__ import annotations

import time
import zlib
from array import array
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from nodestage.node.cache.ledger import PIECE_BYTES, Part, Piece
from nodestage.node.net import rpc
from nodestage.node.transfer.manifest import Unit
from nodestage.node.transfer.part_tracker import LACKING
from nodestage.node.transfer.tree import TreeWriter, check_link, inside_path
from nodestage.protocol.codec import Json

# A peer slower than this is given up, since another, or the source, will do better.
_GRACE_S, _LEAST_BYTES_PER_S = 30.0, 1 << 20


class BadPeer(Exception):
    """What it sent, or failed to, cannot be used."""


class ExpectedPart(NamedTuple):
    id: str
    unit: Unit
    kept: array[int] | None  # says which of the unit's files are here already

    @property
    def only(self) -> list[int] | None:
        return None if self.kept is None else [i for i, c in enumerate(self.kept) if c == LACKING]


def receive(
    client: rpc.Client,
    request: Json,
    batch: list[ExpectedPart],
    tree: TreeWriter,
    basename: str,
    count: Callable[[int], None],
) -> Iterator[Part]:
    """Each part as soon as it is written and checked. `count` is told of each read."""
    answer = client.exchange({**request, "ask": "parts", "wanted": {w.id: w.only for w in batch}})
    if not answer or "lines" not in answer:
        raise BadPeer("it did not send a part that it offered")
    deadline = time.monotonic() + _GRACE_S

    def chunks(length: int) -> Iterator[bytes]:
        nonlocal deadline
        deadline += length / _LEAST_BYTES_PER_S
        try:
            for data in client.body(length):
                if time.monotonic() > deadline:
                    raise BadPeer("it is too slow")
                count(len(data))
                yield data
        except ConnectionError:
            raise BadPeer("its connection broke") from None

    for wanted, line in zip(batch, answer["lines"], strict=True):
        part = Part.decode(line.encode())
        _check(part, wanted, basename)
        pieces = part.pieces if (only := wanted.only) is None else [part.pieces[i] for i in only]
        _write(pieces, wanted.unit, chunks, tree)
        yield part


def _write(
    pieces: list[Piece], unit: Unit, chunks: Callable[[int], Iterator[bytes]], tree: TreeWriter
) -> None:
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


def _write_small(
    pieces: list[Piece], chunks: Callable[[int], Iterator[bytes]], tree: TreeWriter
) -> None:
    content = memoryview(b"".join(chunks(sum(piece[2] for piece in pieces))))
    files, at = [], 0
    for path, _, length, crc32 in pieces:
        files.append((path, data := content[at : at + length]))
        at += length
        if zlib.crc32(data) != crc32:
            raise BadPeer(f"its copy of {path} is damaged")
    tree.write_small(files)


def _check(part: Part, wanted: ExpectedPart, basename: str) -> None:
    id_, unit, kept = wanted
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
    if kept and any(c not in (LACKING, p[3]) for c, p in zip(kept, part.pieces, strict=True)):
        raise BadPeer("its checksums differ from this node's")
