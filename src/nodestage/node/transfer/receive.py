"""Fetching parts from a peer, and checking each before it counts."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from nodestage.node.cache.ledger import Part, Range
from nodestage.node.net import rpc
from nodestage.node.transfer.manifest import Unit, UnitKind
from nodestage.node.transfer.meter import Meter
from nodestage.node.transfer.part_tracker import LACKING
from nodestage.node.transfer.tree import TreeWriter, check_link, inside_path
from nodestage.protocol.peers import GetParts, PartId
from nodestage.protocol.timing import Timing
from nodestage.system.checksums import crc32
from nodestage.system.deadline import Deadline

_SMALL_FILE_BYTES = 256 << 10

Take = Callable[[int], Iterator[memoryview]]  # the next so many bytes, each step until the next


class BadPeer(Exception):
    """A peer sent what cannot be used, or failed to send."""


class ExpectedPart(NamedTuple):
    id: PartId
    unit: Unit
    kept: array[int] | None  # says which of the unit's files are here already

    @property
    def only(self) -> list[int] | None:
        """Which of the part's ranges are needed, or None for all."""
        return None if self.kept is None else [i for i, c in enumerate(self.kept) if c == LACKING]


class Receiver:
    """Writes what peers send into one tree."""

    def __init__(self, tree: TreeWriter, basename: str, meter: Meter, timing: Timing) -> None:
        self._tree = tree
        self._basename = basename
        self._meter = meter
        self._timing = timing

    def receive(
        self, client: rpc.Client, request: GetParts, batch: list[ExpectedPart]
    ) -> Iterator[Part]:
        """Make the request, and yield each part as soon as it is written and checked."""
        if not (head := client.ask(request)):
            raise BadPeer("it did not send a part that it offered")
        chunks = functools.partial(self._chunks, client, Deadline(self._timing.peer_grace_s))
        executables = set(head.executables)
        for wanted, line in zip(batch, head.lines, strict=True):
            part, only = Part.decode(line.encode()), wanted.only
            _check(part, wanted, self._basename)
            ranges = part.ranges if only is None else [part.ranges[index] for index in only]
            _write(ranges, wanted.unit.kind is UnitKind.RANGE, chunks, self._tree)
            for path in executables.intersection(range_[0] for range_ in ranges):
                self._tree.make_executable(path)
            yield part

    def receive_ranges(self, client: rpc.Client, ranges: list[Range], *, are_files: bool) -> None:
        """Write and check the next bytes of a body. Each range is a file, or else part of one."""
        chunks = functools.partial(self._chunks, client, Deadline(self._timing.peer_grace_s))
        for some in [ranges] if are_files else ([range_] for range_ in ranges):
            _write(some, not are_files, chunks, self._tree)

    def _chunks(self, client: rpc.Client, deadline: Deadline, length: int) -> Iterator[memoryview]:
        """Yield the next bytes. A slow peer is given up: another, or the source, will do better."""
        deadline.limit_s += length / (1 << 20) * self._timing.peer_per_mib_s
        try:
            for data in client.body(length):
                if deadline.expired:
                    raise BadPeer("it is too slow")
                self._meter.add_from_peer(len(data))
                yield data
        except ConnectionError:
            raise BadPeer("its connection broke") from None


def _write(ranges: list[Range], of_large_file: bool, take: Take, tree: TreeWriter) -> None:
    def is_whole(file: list[Range]) -> bool:
        """Whether the part has the file from its start. An archive's may go on in the next."""
        return not of_large_file and not file[0][1]

    for small, files in groupby(
        _files(ranges), lambda f: is_whole(f) and f[0][2] < _SMALL_FILE_BYTES
    ):
        if small:
            _write_small([file[0] for file in files], take, tree)
            continue
        for file in files:
            (path, offset, _, _), content = file[0], take(sum(range_[2] for range_ in file))
            found = (
                tree.write(path, content)
                if is_whole(file)
                else tree.write_at(path, offset, content)
            )
            if found != file:
                raise BadPeer(f"its copy of {path} is damaged")


def _files(ranges: list[Range]) -> Iterator[list[Range]]:
    """Group the ranges by file."""
    file: list[Range] = []
    for range_ in ranges:
        if file and not range_[1]:
            yield file
            file = []
        file.append(range_)
    if file:
        yield file


def _write_small(ranges: list[Range], take: Take, tree: TreeWriter) -> None:
    content = memoryview(b"".join(map(bytes, take(sum(range_[2] for range_ in ranges)))))
    files, at = [], 0
    for path, _, length, expected in ranges:
        files.append((path, data := content[at : at + length]))
        at += length
        if crc32(data) != expected:
            raise BadPeer(f"its copy of {path} is damaged")
    tree.write_small(files)


def _check(part: Part, wanted: ExpectedPart, basename: str) -> None:
    """Raise BadPeer unless the part is what the manifest, and this node's own files, say."""
    id_, unit, kept = wanted
    paths = [range_[0] for range_ in part.ranges]
    if unit.kind is UnitKind.ARCHIVE:
        names = (*paths, *part.folders, *(path for path, _ in part.links))
        fits = all(inside_path(name) == name for name in names)
        for link in part.links:
            check_link(*link)
    elif unit.kind is UnitKind.FILES:
        listed = [(inside_path(path or basename), 0, size) for path, size, _ in unit.files]
        fits = [range_[:3] for range_ in part.ranges] == listed
    else:
        fits = set(paths) == {inside_path(unit.files[0][0] or basename)}
        fits &= unit.files[0][1] is None or sum(p[2] for p in part.ranges) == unit.size_bytes
    if not fits or part.id != id_ or (unit.kind is not UnitKind.ARCHIVE and part.links):
        raise BadPeer("it sent a part that is not the manifest's")
    if kept and any(c not in (LACKING, p[3]) for c, p in zip(kept, part.ranges, strict=True)):
        raise BadPeer("its checksums differ from this node's")
