"""Who is told of a run as it goes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator
from contextvars import ContextVar

from nodestage.protocol.codec import Json
from nodestage.report.result import RunResult


class WaitingNews:
    """Says what the nodes wait for: not at once, then when it changes, and now and again."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._said = ""
        self._said_at = time.monotonic()

    def __call__(self, reason: str) -> None:
        if time.monotonic() - self._said_at > (300 if reason == self._said else 3):
            self._said, self._said_at = reason, time.monotonic()
            self._say(f"waiting: {reason}")


class Observer:
    """Hears of a run as it goes. The command line puts its display here."""

    def began(self, report: RunResult) -> None:
        """An attempt has begun, and will fill in this report."""

    def progress(self, node: str, event: Json) -> None:
        """Staging or training has come this far."""

    def line(self, text: str, warning: bool = False) -> None:
        """Something that also goes to the run's log."""


_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def observer() -> Observer:
    return _observer.get() or Observer()


@contextlib.contextmanager
def observed_by(new: Observer) -> Generator[None]:
    token = _observer.set(new)
    try:
        yield
    finally:
        _observer.reset(token)
