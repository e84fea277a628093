"""The ranks that open a run's data together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Collective:
    """This base class is a node by itself, with one rank."""

    node, local_rank, local_world = 0, 0, 1
    can_gather = True  # false if there are other ranks, and no way to reach them

    def advanced(self, activity: str) -> None:
        """Report that the work at hand has made progress."""

    def work(self, task: Callable[[], T]) -> T:
        """Do long work of this node's own. If it fails on one node, it fails on all."""
        return task()

    def gather(self, value: Any) -> list[Any]:
        """Each node's value."""
        return [value]

    def say(self, text: str) -> None:
        print(text, flush=True)
