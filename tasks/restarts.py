"""Trying again after a failed attempt. `control/restarts.py` decides whether to."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from nodestage.control.plan import Plan
from nodestage.control.restarts import GiveUp, Restart, Restarts, decide_restart
from nodestage.errors import AttemptFailed, NodestageError
from nodestage.report.record import RunRecord
from nodestage.tasks.announce import announce_failure
from nodestage.tasks.gang import Gang, GangNode
from nodestage.tasks.log import say

R = TypeVar("R")


class Attempts:
    """The attempts that one flow run makes at a job, each with a new gang of nodes."""

    def __init__(self, plan: Plan, run: RunRecord) -> None:
        assert plan.job.train
        self._run = run
        self._restarts = Restarts(plan.job.train.restarts, plan.cluster.layout.renewable)
        self._gangs: list[Gang] = []

    def new_gang(self, plan: Plan) -> Gang:
        self._gangs.append(Gang(plan, self._run))
        return self._gangs[-1]

    @property
    def earlier_nodes(self) -> list[GangNode]:
        """The nodes of the gang before the newest, whose last tasks lead up to it."""
        return self._gangs[-2].nodes if len(self._gangs) > 1 else []

    def _decide(self, error: NodestageError) -> Restart | GiveUp:
        committed = [url for each in self._run.allocations for _, url in each.checkpoints]
        return decide_restart(self._restarts, error, committed[-1] if committed else None)

    def restart_follows(self, error: NodestageError) -> bool:
        return isinstance(self._decide(error), Restart)

    def until_done(self, attempt: Callable[[], R]) -> R:
        """Call `attempt` until it returns, or fails in a way that no restart follows."""
        while True:
            try:
                return attempt()
            except AttemptFailed as error:
                decision = self._decide(error)
                if isinstance(decision, GiveUp):
                    raise decision.error from error.__cause__
                self._restarts = decision.restarts
                announce_failure(self._run, str(error), final=False)
                say(f"{error}\n{decision.reason}", warning=True)
