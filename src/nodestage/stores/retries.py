"""Trying a request again, after a failure that may pass."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Generator
from typing import TypeVar

from nodestage.errors import SourceChanged, Stopped, Throttled, TransientError
from nodestage.stores.base import FileInfo, Store

T = TypeVar("T")

_TRIES = 6


def back_off(failures: int, stop: threading.Event | None = None) -> None:
    """Wait longer after each failure, at random so that nodes do not return together."""
    _wait(min(0.025 * 3**failures, 10.0) * random.uniform(0.5, 1.5), stop)


def _wait(seconds: float, stop: threading.Event | None) -> None:
    if (stop or threading.Event()).wait(seconds):
        raise Stopped("Stopped on request.")


def _recover(error: TransientError, failures: int, stop: threading.Event | None) -> int:
    """Wait for the next try and return the new count of failures, or else raise the error.

    A pause that the server asks for is no failure. The store that obeys it bounds such pauses.
    """
    if isinstance(error, Throttled):
        _wait(error.wait_s + random.uniform(0, 0.1), stop)
        return failures
    if isinstance(error, SourceChanged) or failures + 1 >= _TRIES:
        raise error
    back_off(failures, stop)
    return failures + 1


def retrying(action: Callable[[], T], stop: threading.Event | None = None) -> T:
    """Do it, and try again a few times if it fails in a way that may pass."""
    failures = 0
    while True:
        try:
            return action()
        except TransientError as error:
            failures = _recover(error, failures, stop)


def read_span(
    store: Store, file: FileInfo, start: int, end: int | None, stop: threading.Event
) -> Generator[bytes]:
    """Yield exactly the bytes from `start` to `end`, going on where a broken read left off."""
    failures = 0
    while end is None or start < end:
        began_at = start
        try:
            for chunk in store.read(file, start, end):
                if stop.is_set():
                    raise Stopped("Stopped on request.")
                start += len(chunk)
                if end is not None and start > end:
                    raise store.changed(file.path)
                yield chunk
            if end is None or start == end:
                return
            raise TransientError(
                f"{store.url_of(file.path)} ended after {start} of its {file.size} bytes."
            )
        except TransientError as error:
            got_further = start > began_at and store.ranges and end is not None
            failures = _recover(error, 0 if got_further else failures, stop)
