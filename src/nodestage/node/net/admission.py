"""Bounding the threads and descriptors that callers can hold before they have proved themselves."""

from __future__ import annotations

import collections
import socket
import threading
from dataclasses import dataclass, field

from nodestage.node.net.tls import shut_down
from nodestage.system.deadline import Deadline

MOST_UNPROVEN = 256
_GRACE_S = 1.0  # a peer's handshake is not cut short for a crowd
_LOOK_EVERY_S = 0.05


@dataclass(eq=False)
class Caller:
    connection: socket.socket
    address: str
    since: Deadline = field(default_factory=Deadline)


class Unproven:
    """The callers whose handshakes are under way."""

    def __init__(self) -> None:
        self._callers: list[Caller] = []  # the oldest first
        self._changed = threading.Condition()

    def add(self, caller: Caller) -> None:
        """Wait for room. It is made by dropping the oldest caller of the busiest address."""
        with self._changed:
            while len(self._callers) >= MOST_UNPROVEN:
                counts = collections.Counter(each.address for each in self._callers)
                oldest = max(self._callers, key=lambda each: counts[each.address])
                if oldest.since.elapsed_s > _GRACE_S:
                    shut_down(oldest.connection)
                self._changed.wait(_LOOK_EVERY_S)
            self._callers.append(caller)

    def remove(self, caller: Caller) -> None:
        """Call this before closing its connection, whose descriptor may then be used again."""
        with self._changed:
            self._callers.remove(caller)
            self._changed.notify()
