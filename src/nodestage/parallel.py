"""Doing the same thing for each node at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(work: Callable[[T], R], items: Iterable[T], most: int = 256) -> list[R]:
    """The results in order. After a failure, the work under way is finished before it is raised."""
    items = list(items)
    pool = ThreadPoolExecutor(min(len(items), most) or 1)
    try:
        return list(pool.map(work, items))
    except Exception:
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C is not held up
