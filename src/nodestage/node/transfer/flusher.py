"""Sending a copy to the disk while it is being made, so that publishing has little to wait for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Generator
from pathlib import Path

from nodestage.system.files import sync_filesystem

_EVERY_S = 0.1
_LEAST_BYTES = 16 << 20


@contextlib.contextmanager
def flushing(folder: Path, written_bytes: Callable[[], float]) -> Generator[None]:
    """Sync the folder's file system in the background, as the bytes add up.

    Left alone, the kernel begins only after 30 s, or once a tenth of the memory is dirty.
    """
    over = threading.Event()
    failures: list[OSError] = []

    def flush() -> None:
        flushed_bytes = written_bytes()
        while not failures and not over.wait(_EVERY_S):
            if written_bytes() - flushed_bytes >= _LEAST_BYTES:
                flushed_bytes = written_bytes()
                try:
                    sync_filesystem(folder)
                except OSError as error:
                    failures.append(error)

    (thread := threading.Thread(target=flush, daemon=True, name="flush")).start()
    try:
        yield
    finally:
        over.set()
    thread.join()
    if failures:  # the kernel tells of a failed write only once
        raise failures[0]
