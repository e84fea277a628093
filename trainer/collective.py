"""The ranks opening their data together, over a gloo group."""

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
        """`advanced` hears of this rank's own progress."""
        self._position, self._group = position, group
        self._advanced, self._between_rounds = advanced, between_rounds

    def advanced(self, activity: str) -> None:
        self._advanced(activity)

    def say(self, text: str) -> None:
        if self._position.rank == 0:
            print(text, flush=True)

    def gather(self, value: Any) -> list[Any]:
        firsts = self._of_ranks([value] if self._position.local_rank == 0 else [])
        return [each for first in firsts for each in first]

    def work(self, task: Callable[[], T]) -> T:
        """Ranks keep meeting while they work, so a node may take longer than any time-out."""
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
        """Of the same kind on every rank, as whichever exits first decides on a restart."""
        errors = self._of_ranks(
            own and (ErrorRecord.of(own) if isinstance(own, NodestageError) else repr(own))
        )
        if own:
            raise own
        rank, error = next((rank, error) for rank, error in enumerate(errors) if error)
        where = f"On rank {rank}: "
        raise RuntimeError(where + error) if isinstance(error, str) else error.to_error(where)

    def _of_ranks(self, value: Any) -> list[Any]:
        gathered: list[Any] = [None] * self._position.world
        dist.all_gather_object(gathered, value, group=self._group)
        return gathered
