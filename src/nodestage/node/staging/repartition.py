"""Partitioning a changed source so that each sample stays on the node that has it. Pure.

Partitioned from scratch, one new file would move most of those after it.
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
    """Return the node of each file that goes to one only, packed as text.

    It is empty if partitioning from scratch gives the same, or is needed for even shares.
    """
    keeping, fresh = Partitioner(weights), Partitioner(weights)
    for node, its_files in held.items():
        for file in its_files:
            if selection.goes_to_one_node(file.path):
                keeping.pin(file.path, node)
    owners, differs = array("H"), False
    for path, size, _ in files:
        if selection.goes_to_one_node(path):
            owners.append(keeping.node_of(path, size or 0))
            differs |= owners[-1] != fresh.node_of(path, size or 0)
    if not differs or keeping.excess > _MOST_EXCESS * fresh.excess:
        return ""
    return base64.b64encode(zlib.compress(owners.tobytes())).decode()


def own_files(
    files: Iterable[FileInfo], owners: str, selection: Selection, node: int
) -> Iterator[FileInfo]:
    """Yield a node's share, by `owners` or else from scratch, and the files that all nodes get."""
    owner_of_next = iter(array("H", zlib.decompress(base64.b64decode(owners)))) if owners else None
    for file in files:
        if owner_of_next and selection.goes_to_one_node(file.path):
            if next(owner_of_next) == node:
                yield file
        elif selection.unpacks(file.path) or selection.keeps(file.path, file.size or 0):
            yield file
