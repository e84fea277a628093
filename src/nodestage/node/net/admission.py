"""Bounding the threads and descriptors that callers can hold before they have proved themselves."""

from __future__ import annotations

import collections
import socket
import threading
from dataclasses import dataclass, field

from nodestage.node.net.tls import shut_down
from nodestage.system.deadline import Deadline

MOST_UNPROVEN = 256
# A large job's nodes all call the first at once, and may wait seconds for it. So a caller is
# dropped only if its address has more than one node would open at once, and only after a while.
_MOST_OF_A_PEER, _GRACE_S = 16, 1.0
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
        """Wait for room, which may be made by dropping the busiest address's oldest caller."""
        with self._changed:
            while len(self._callers) >= MOST_UNPROVEN:
                counts = collections.Counter(each.address for each in self._callers)
                oldest = max(self._callers, key=lambda each: counts[each.address])
                if counts[oldest.address] > _MOST_OF_A_PEER and oldest.since.elapsed_s > _GRACE_S:
                    shut_down(oldest.connection)
                self._changed.wait(_LOOK_EVERY_S)
            self._callers.append(caller)

    def remove(self, caller: Caller) -> None:
        """Call this before closing its connection, whose descriptor may then be used again."""
        with self._changed:
            self._callers.remove(caller)
            self._changed.notify()
