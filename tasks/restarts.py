"""Trying again after a failed attempt. `protocol/restarts.py` decides whether to."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from nodestage.control.plan import Plan
from nodestage.errors import AttemptFailed, NodestageError
from nodestage.protocol.attempt import Rendezvous
from nodestage.protocol.restarts import GiveUp, Restart, Restarts, decide_restart
from nodestage.report.record import RunRecord
from nodestage.tasks.announce import announce_failure
from nodestage.tasks.gang import Gang, GangNode
from nodestage.tasks.log import say

R = TypeVar("R")


class Attempts:
    """The attempts that one flow run makes at a job: in place, or with a new gang of nodes."""

    def __init__(self, plan: Plan, run: RunRecord) -> None:
        assert plan.job.train
        self._run = run
        self.restarts = Restarts(plan.job.train.restarts, plan.cluster.layout.renewable)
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
        return decide_restart(self.restarts, error, committed[-1] if committed else None)

    def restart_follows(self, error: NodestageError) -> bool:
        return isinstance(self._decide(error), Restart)

    def follow_in_place(self, gang: Gang, error: AttemptFailed) -> Rendezvous | None:
        """Return the attempt that the nodes have begun by themselves after this failure, if any."""
        verdict = gang.node_results.get(gang.nodes[0].name)
        if verdict and verdict.restarts:
            self.restarts = verdict.restarts
        if not (verdict and verdict.restart) or gang.reachable != gang.nodes:
            return None
        self._announce(error, f"{verdict.restart.reason}, on the same nodes")
        gang.follow_restart(error, verdict.restart.rendezvous)
        return verdict.restart.rendezvous

    def preferring_sound_nodes(self, plan: Plan) -> Plan:
        """Ask again for the last gang's nodes that were not lost, as they have the checkpoints."""
        sound = self._gangs[-1].allocation.reachable if self._gangs else []
        if not (sound and self._gangs[-1].nodes):
            return plan
        request = plan.request
        prefer = dict.fromkeys([*sound, *request.prefer] if request.prefer else [])
        return plan.preferring(list(prefer), list(dict.fromkeys([*sound, *request.warm])))

    def _announce(self, error: AttemptFailed, then: str) -> None:
        announce_failure(self._run, str(error), final=False)
        say(f"{error}\n{then}", warning=True)

    def until_done(self, attempt: Callable[[], R]) -> R:
        """Call `attempt` until it returns, or fails in a way that no restart follows."""
        while True:
            try:
                return attempt()
            except AttemptFailed as error:
                decision = self._decide(error)
                if isinstance(decision, GiveUp):
                    raise decision.error from error.__cause__
                self.restarts = decision.restarts
                self._announce(error, decision.reason)
