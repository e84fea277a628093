"""What agents ask of each other about the checkpoints on their own disks."""

from __future__ import annotations

import enum
import itertools
from dataclasses import dataclass

from nodestage.protocol.checkpoints import CommitFile
from nodestage.protocol.job import Node
from nodestage.protocol.requests import Request


class Availability(str, enum.Enum):
    SENT = "sent"  # the bytes follow
    LATER = "later"  # the node is still getting them itself
    ABSENT = "absent"


@dataclass(frozen=True)
class ReadCopy(Request[Availability], name="read_copy"):
    """Asks for some bytes of a checkpoint's file. The asker checks them."""

    commit_id: str
    file: CommitFile
    start: int
    end: int


@dataclass(frozen=True)
class Holders:
    nodes: list[list[int]] | None  # for each file of the restore; None until all have told


@dataclass(frozen=True)
class TellHoldings(Request[Holders], name="tell_holdings"):
    """Tells the first node which files of a restore this node has on its disk."""

    attempt: int
    commit_id: str
    node: int
    files: list[int]


def partners_of(node: int, count: int, extra_copies: int) -> list[int]:
    """Return the nodes that hold copies of this one's files.

    Nodes form closed groups, since then the fewest sets of lost nodes take every copy of a file.
    The last group takes in those that are left over.
    """
    size = min(extra_copies + 1, count)
    first = min(node // size, count // size - 1) * size
    members = count - first if first + 2 * size > count else size
    return [first + (node - first + step) % members for step in range(1, size)]


def nodes_to_have(file: CommitFile, nodes: list[Node], own_only: bool) -> list[int]:
    """Return the nodes that get a file: all, or those that now run the ranks which wrote it."""
    ends = list(itertools.accumulate(node.ranks for node in nodes))
    if not (own_only and (writer := file.writer) and writer.world == ends[-1]):
        return list(range(len(nodes)))
    spans = enumerate(zip([0, *ends], ends, strict=False))
    return [n for n, (first, end) in spans if first < writer.end_rank and writer.first_rank < end]
