"""Work on other threads: for each node at once, or under a time limit."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from nodestage.errors import NodestageError, TransientError

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(work: Callable[[T], R], items: Iterable[T], most: int = 256) -> list[R]:
    """Do the work for each item, `most` at once, and return the results in order.

    After a failure, the work under way is finished before the failure is raised.
    """
    items = list(items)
    pool = ThreadPoolExecutor(min(len(items), most) or 1)
    try:
        return list(pool.map(work, items))
    except Exception:
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C is not held up


def in_background(work: Callable[[], R], name: str) -> Future[R]:
    """Start the work in a thread that, unlike a pool's, does not hold up the process's exit."""
    outcome: Future[R] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True, name=name).start()
    return outcome


def within(limit_s: float, work: Callable[[], R], what: str) -> R:
    """Do the work, or abandon it and raise TransientError after `limit_s`.

    It is for a call that may never return, as on a dead mount.
    """
    outcome = in_background(work, "within")
    if not wait([outcome], limit_s).done:
        raise TransientError(f"{what} has not answered for {limit_s:.0f} s. Check that it is up.")
    return outcome.result()


def answer_of(what: str, limit_s: float, ask: Callable[[], R]) -> R:
    """Ask a part of this node. A time-out is final: a retry would hang another thread."""
    try:
        return within(limit_s, ask, what)
    except TransientError:
        raise NodestageError(
            f"{what} has not answered for {limit_s:.0f} s. Have the node repaired, or use another."
        ) from None
