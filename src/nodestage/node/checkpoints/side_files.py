"""The coordinator's account of logs, configs and results, and its orders about single files."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import islice

from nodestage.output.layout import Kind, Place
from nodestage.protocol.checkpoints import FileAction, FileChange, FileOrder

_MOST_EXTRAS = 64  # in one checkpoint
_ORDERS_AT_ONCE = 2000


class SideFiles:
    """Knows which node has each, and which belong in a copy of the checkpoint beside them."""

    def __init__(self, nodes: Iterable[str]) -> None:
        self._owners: dict[str, str] = {}
        self._extras: dict[str, dict[str, str]] = defaultdict(dict)  # by name, then by path
        self._orders: dict[str, deque[FileOrder]] = {node: deque() for node in nodes}
        self._count = 0

    def hear(self, node: str, change: FileChange, place: Place) -> None:
        if change.stamp is None:
            self._owners.pop(change.path, None)
            self._extras[_beside(place)].pop(change.path, None)
        elif self._owners.setdefault(change.path, node) == node:
            self.add_extra(node, place)
        else:
            self.order(node, FileAction.SET_APART, change.path)

    def add_extra(self, node: str, place: Place) -> None:
        if place.kind is Kind.CONFIG or (place.kind is Kind.RESULT and "/" in place.path):
            extras = self._extras[_beside(place)]
            if len(extras) < _MOST_EXTRAS or place.path in extras:
                extras[place.path] = node

    def extras_of(self, name: str) -> dict[str, str]:
        """Return the node of each config and result in a folder, or with "" directly in all."""
        return self._extras.get(name, {})

    def order(self, node: str, action: FileAction, path: str) -> None:
        self._count += 1
        self._orders[node].append(FileOrder(self._count, action, path))

    def orders_for(self, node: str, heard: int) -> tuple[list[FileOrder], bool]:
        """Return the node's next orders, and whether those are all that there are."""
        orders = self._orders[node]
        while orders and orders[0].number <= heard:
            orders.popleft()
        return list(islice(orders, _ORDERS_AT_ONCE)), len(orders) <= _ORDERS_AT_ONCE


def _beside(place: Place) -> str:
    return place.name if "/" in place.path else ""
