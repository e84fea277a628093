"""Sharing out a changed source so that each sample stays on the node that has it. Pure.

Dealt afresh, one new file would move most of those after it.
"""

from __future__ import annotations

import base64
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence

from nodestage.node.staging.selection import Partitioner, Selection
from nodestage.stores import FileInfo

# Past this, a node's part of the data has drifted too far from its share.
_MOST_EXCESS = 1.05


def repartition(
    files: Iterable[FileInfo],
    held: Mapping[int, Iterable[FileInfo]],
    selection: Selection,
    weights: Sequence[float],
) -> str:
    """Each dealt file's node, packed as text. Empty if a fresh deal is the same, or is needed."""
    keeping, fresh = Partitioner(weights), Partitioner(weights)
    for node, its_files in held.items():
        for file in its_files:
            if selection.deals(file.path):
                keeping.pin(file.path, node)
    owners, differs = array("H"), False
    for path, size, _ in files:
        if selection.deals(path):
            owners.append(keeping.node_of(path, size or 0))
            differs |= owners[-1] != fresh.node_of(path, size or 0)
    if not differs or keeping.excess > _MOST_EXCESS * fresh.excess:
        return ""
    return base64.b64encode(zlib.compress(owners.tobytes())).decode()


def own_files(
    files: Iterable[FileInfo], owners: str, selection: Selection, node: int
) -> Iterator[FileInfo]:
    """What a node stages: its share by `repartition` or by a fresh deal, and what all nodes get."""
    dealt = iter(array("H", zlib.decompress(base64.b64decode(owners)))) if owners else None
    for file in files:
        if dealt and selection.deals(file.path):
            if next(dealt) == node:
                yield file
        elif selection.unpacks(file.path) or selection.keeps(file.path, file.size or 0):
            yield file
