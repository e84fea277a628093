"""Lets the ranks open their data together, over a gloo group."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nodestage.errors import NodestageError
from nodestage.protocol.endings import ErrorRecord
from nodestage.system.parallel import in_background
from nodestage.trainer.data.dataset import Collective
from nodestage.trainer.recipe import Position

T = TypeVar("T")
_ROUND_S = 0.25


class GlooCollective(Collective):
    def __init__(
        self,
        position: Position,
        group: Any,
        advanced: Callable[[str], None] = lambda activity: None,
        between_rounds: Callable[[], None] = lambda: None,
    ) -> None:
        """`advanced` is called with this rank's progress, and `between_rounds` while it waits."""
        self._position, self._group = position, group
        self.node, self.local_rank = position.node, position.local_rank
        self.local_world = position.local_world
        self._advanced, self._between_rounds = advanced, between_rounds

    def advanced(self, activity: str) -> None:
        self._advanced(activity)

    def say(self, text: str) -> None:
        if self._position.rank == 0:
            print(text, flush=True)

    def gather(self, value: Any) -> list[Any]:
        firsts = self._all_gather([value] if self._position.local_rank == 0 else [])
        return [each for first in firsts for each in first]

    def work(self, task: Callable[[], T]) -> T:
        """Run the task in the background, and wait until it has ended on every rank.

        The ranks all-reduce their status in short rounds, so the task may outlast any time-out.
        """
        outcome = in_background(task, "prepare")
        while True:
            done = bool(wait([outcome], _ROUND_S).done)
            counts = torch.tensor([not done, done and outcome.exception() is not None]).int()
            dist.all_reduce(counts, group=self._group)
            working, failed = counts.tolist()
            if failed:
                self._raise_first(outcome.exception() if done else None)
            if not working:
                return outcome.result()
            self._between_rounds()

    def _raise_first(self, own: BaseException | None) -> None:
        """Raise this rank's error, or else the first other rank's.

        It keeps its class, because the rank that exits first decides whether there is a restart.
        """
        errors = self._all_gather(
            own and (ErrorRecord.of(own) if isinstance(own, NodestageError) else repr(own))
        )
        if own:
            raise own
        rank, error = next((rank, error) for rank, error in enumerate(errors) if error)
        where = f"On rank {rank}: "
        raise RuntimeError(where + error) if isinstance(error, str) else error.to_error(where)

    def _all_gather(self, value: Any) -> list[Any]:
        gathered: list[Any] = [None] * self._position.world
        dist.all_gather_object(gathered, value, group=self._group)
        return gathered
