"""Deciding whether a failed attempt is followed by another."""

from __future__ import annotations

import re
from collections.abc import Callable

from nodestage.control.plan import Plan
from nodestage.errors import AttemptFailed, Interrupted, NodestageError
from nodestage.protocol.codec import Json
from nodestage.tasks.run import say

_MOST_FRUITLESS = 3


def likeness(error: NodestageError) -> str:
    """The same for one fault met twice, whichever rank met it first, and at whatever time."""
    first, *rest = str(error).strip().splitlines() or [""]
    if not (failed := re.match(r"\S+: (?:rank \d+|mpirun) (.*)", first)):
        return re.sub(r"for \d+ \w+|pid \d+", "", first)
    raised = (line for line in reversed(rest) if re.search(r"\w(Error|Exception)\b", line))
    cause = next(raised, rest[-1] if rest else "")
    return re.sub(r"0x\w+|[\da-f]{8,}|\d+", "#", f"{failed[1]} {cause}")


class Restarts:
    """Failures use up `train.restarts`. Interruptions do not, as long as checkpoints are made.

    Nor is it worth going on after the same failure three times with no checkpoint between.
    """

    def __init__(self, plan: Plan) -> None:
        self.checkpoint: str | None = None  # the newest that this run has committed
        self._allowed = plan.job.train.restarts if plan.job.train else 0
        self._renewable = plan.cluster.layout.renewable
        self._used = self._fruitless = 0
        self._checkpoint_before: str | None = None
        self._failures: list[tuple[str, str | None]] = []  # each with the checkpoint then newest

    def _repeats(self, error: NodestageError) -> bool:
        earlier = [(likeness(error), self.checkpoint)] * (_MOST_FRUITLESS - 1)
        return self._failures[-len(earlier) :] == earlier

    def _fruitless_now(self) -> int:
        return self._fruitless + 1 if self.checkpoint == self._checkpoint_before else 0

    def allows(self, error: NodestageError) -> bool:
        if isinstance(error, Interrupted):
            return self._renewable and self._fruitless_now() < _MOST_FRUITLESS
        left = self._used < self._allowed
        return isinstance(error, AttemptFailed) and left and not self._repeats(error)

    def count(self, error: AttemptFailed) -> str:
        """Returns what comes next. Raises if nothing does."""
        if not isinstance(error, Interrupted):
            if self._used >= self._allowed:
                raise error
            if self._repeats(error):
                raise AttemptFailed(
                    f"{error}\nThat makes {_MOST_FRUITLESS} like failures in a row with no new "
                    "checkpoint, so the job is not started again. Mend the cause, and run it."
                )
            self._failures.append((likeness(error), self.checkpoint))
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


def with_restarts(plan: Plan, attempt: Callable[[Plan, Restarts], Json]) -> Json:
    restarts = Restarts(plan)
    while True:
        try:
            return attempt(plan, restarts)
        except AttemptFailed as error:
            say(f"{error}\n{restarts.count(error)}", warning=True)
