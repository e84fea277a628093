"""Deciding whether a failed attempt is followed by another."""

from __future__ import annotations

from collections.abc import Callable

from nodestage import wire
from nodestage.errors import AttemptFailed, Interrupted, NodestageError
from nodestage.plan import Plan
from nodestage.tasks.run import say

_MOST_FRUITLESS = 3


class Restarts:
    """Failures use up `train.restarts`. Interruptions do not, as long as checkpoints are made."""

    def __init__(self, plan: Plan) -> None:
        self.checkpoint: str | None = None  # the newest that this run has committed
        self._allowed = plan.job.train.restarts if plan.job.train else 0
        self._renewable = plan.cluster.layout.renewable
        self._used = self._fruitless = 0
        self._checkpoint_before: str | None = None

    def _fruitless_now(self) -> int:
        return self._fruitless + 1 if self.checkpoint == self._checkpoint_before else 0

    def allows(self, error: NodestageError) -> bool:
        if isinstance(error, Interrupted):
            return self._renewable and self._fruitless_now() < _MOST_FRUITLESS
        return isinstance(error, AttemptFailed) and self._used < self._allowed

    def count(self, error: AttemptFailed) -> str:
        """Returns what comes next. Raises if nothing does."""
        if not isinstance(error, Interrupted):
            if not self.allows(error):
                raise error
            self._used += 1
            return f"restart {self._used} of {self._allowed}"
        if not self._renewable:
            raise Interrupted(f"{error} Run the job again in a new allocation to go on.")
        if not self.allows(error):
            raise Interrupted(
                f"{error} That makes {_MOST_FRUITLESS} allocations in a row with no checkpoint. "
                "Ask for more time, save more often, or watch NODESTAGE_SAVE_FLAG."
            )
        self._fruitless, self._checkpoint_before = self._fruitless_now(), self.checkpoint
        return "going on in a new allocation"


def with_restarts(plan: Plan, attempt: Callable[[Plan, Restarts], wire.Json]) -> wire.Json:
    restarts = Restarts(plan)
    while True:
        try:
            return attempt(plan, restarts)
        except AttemptFailed as error:
            say(f"{error}\n{restarts.count(error)}", warning=True)
