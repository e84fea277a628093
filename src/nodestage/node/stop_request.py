"""A request that an agent stop all that it is doing."""

from __future__ import annotations

import threading

from nodestage.errors import Stopped
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.coordination import TimeLeft
from nodestage.system.deadline import Deadline


class StopRequest:
    def __init__(self) -> None:
        self.event = threading.Event()
        self.kind: StopKind | None = None
        self.interruption = ""  # why the scheduler wants the node back
        self._limits: tuple[Deadline, Deadline] | None = None

    @property
    def time_left(self) -> TimeLeft | None:
        return self._limits and TimeLeft(*(limit.remaining_s for limit in self._limits))

    def limit(self, left: TimeLeft) -> None:
        """Note when the scheduler will kill this node. The earliest limit counts."""
        known = self.time_left or left
        least_s, most_s = min(left.least_s, known.least_s), min(left.most_s, known.most_s)
        self._limits = Deadline(least_s), Deadline(most_s)

    def make(self, kind: StopKind, interruption: str = "") -> None:
        """Ask for a stop. The first request counts, but a cancel outranks an interruption."""
        self.interruption = self.interruption or interruption
        if self.kind is None or (self.kind, kind) == (StopKind.INTERRUPT, StopKind.CANCEL):
            self.kind = kind
        self.event.set()

    def raise_if_made(self) -> None:
        if self.event.is_set():
            raise Stopped("Stopped on request.")
