"""A request to stop, which an agent has for itself and each attempt has of its own."""

from __future__ import annotations

import threading

from nodestage.errors import Stopped
from nodestage.protocol.attempt import StopKind


class StopRequest:
    def __init__(self) -> None:
        self.event = threading.Event()
        self.kind: StopKind | None = None
        self.interruption = ""  # why the scheduler wants the node back

    def make(self, kind: StopKind, interruption: str = "") -> None:
        """Ask for a stop. The first request counts, but a cancel outranks an interruption."""
        self.interruption = self.interruption or interruption
        if self.kind is None or (self.kind, kind) == (StopKind.INTERRUPT, StopKind.CANCEL):
            self.kind = kind
        self.event.set()

    def raise_if_made(self) -> None:
        if self.event.is_set():
            raise Stopped("Stopped on request.")
