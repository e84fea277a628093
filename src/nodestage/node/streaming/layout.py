"""One node's part in a stream: what stays on it, and whom it asks for each file. Pure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from nodestage.node.streaming.files import FileTable
from nodestage.node.streaming.homes import NO_HOME, choose_homes, window_bytes
from nodestage.protocol.peers import StagingPlan


class StreamLayout:
    """A file's *home* reads it from the source and keeps it. Where all fits, every node keeps all.

    A file with no home is read anew in each epoch, by the one node whose ranks then want it.
    """

    def __init__(
        self, table: FileTable, plan: StagingPlan, ranks: Sequence[int], node: int
    ) -> None:
        self._table, self._node = table, node
        self._readers, self._seeds = plan.readers or [node], plan.seeds
        largest = max(table.costs)
        windows = [window_bytes(room, largest, n) for room, n in zip(plan.rooms, ranks)]  # noqa: B905
        keep = [room - window for room, window in zip(plan.rooms, windows, strict=True)]
        self._homes = choose_homes(
            table.group_costs(), self._readers, keep or [math.inf] * len(ranks)
        )
        self.keeps_all = not plan.rooms or node in plan.seeds
        self.room_bytes = math.inf if self.keeps_all else plan.rooms[node]
        self.window_bytes = math.inf if self.keeps_all else windows[node]
        self.least_window_bytes = min(filter(None, windows), default=None)
        pairs = zip(table.groups, table.sizes, strict=True)
        self.kept_bytes = sum(size for group, size in pairs if self._homes[group] != NO_HOME)

    def stays(self) -> bytearray:
        if self.keeps_all:
            return bytearray([True]) * len(self._table)
        return bytearray(self._homes[group] == self._node for group in self._table.groups)

    def background(self) -> Iterator[int]:
        """Yield the files of which this node is the home, and then the others that it keeps."""
        groups = range(len(self._homes))
        own = (group for group in groups if self._homes[group] == self._node)
        others = groups if self.keeps_all else ()
        return (f for group in itertools.chain(own, others) for f in self._table.files_in(group))

    def peers_for(self, file: int, by_all_nodes: bool) -> tuple[int, ...]:
        """Return whom to ask for a file before the source. None of them asks this node in turn."""
        group = self._table.groups[file]
        home = self._homes[group]
        if home == NO_HOME and (by_all_nodes or self._node not in self._readers):
            home = self._readers[group % len(self._readers)]
        seed = [self._seeds[group % len(self._seeds)]] if self._seeds else []
        peers = dict.fromkeys([home, *seed])
        return tuple(peer for peer in peers if peer not in (NO_HOME, self._node))
