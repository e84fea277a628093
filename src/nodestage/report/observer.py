"""The hook through which the command line's display follows a run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from contextvars import ContextVar

from nodestage.protocol.events import Progress
from nodestage.report.result import RunResult
from nodestage.system.deadline import Deadline


class WaitingNews:
    """Says what the nodes wait for: after 3 s, when the reason changes, and every 5 minutes."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._said = ""
        self._quiet = Deadline()

    def __call__(self, reason: str) -> None:
        if self._quiet.elapsed_s > (300 if reason == self._said else 3):
            self._said = reason
            self._quiet.restart()
            self._say(f"waiting: {reason}")


class Observer:
    """Receives what happens in a run. This base class ignores it all."""

    def began(self, result: RunResult) -> None:
        """An allocation has been asked for, and its tasks will fill in this result."""

    def progress(self, node: str, event: Progress) -> None:
        """Show how far staging or training has come."""

    def staged(self, node: str, dataset: str) -> None:
        """The node has published its copy of the dataset."""

    def line(self, text: str, warning: bool = False) -> None:
        """Show a line that also goes to the run's log."""


class _Guarded(Observer):
    """Passes everything on. A display that fails is no reason to end a run."""

    def __init__(self, inner: Observer) -> None:
        self._inner = inner

    def began(self, result: RunResult) -> None:
        with contextlib.suppress(Exception):
            self._inner.began(result)

    def progress(self, node: str, event: Progress) -> None:
        with contextlib.suppress(Exception):
            self._inner.progress(node, event)

    def staged(self, node: str, dataset: str) -> None:
        with contextlib.suppress(Exception):
            self._inner.staged(node, dataset)

    def line(self, text: str, warning: bool = False) -> None:
        with contextlib.suppress(Exception):
            self._inner.line(text, warning)


_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def observer() -> Observer:
    return _observer.get() or Observer()


@contextlib.contextmanager
def observed_by(new: Observer) -> Generator[None]:
    token = _observer.set(_Guarded(new))
    try:
        yield
    finally:
        _observer.reset(token)
