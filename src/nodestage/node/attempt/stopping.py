"""The stages of a cancel or an interruption: the save flag, then SIGTERM, then SIGKILL."""

from __future__ import annotations

import math

from nodestage.protocol.coordination import StopStage, TimeLeft
from nodestage.protocol.job import Training
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Clock, Deadline

# Of the time until the scheduler kills a node: when SIGTERM is sent at the latest, and until when
# the ranks may then finish a step and begin to save. The rest is for the upload.
_TERM_AT, _KILL_AT = 1 / 10, 2 / 3


class Stopping:
    """Gives each stage `train.stop_grace`, and longer while a checkpoint is being written.

    Under a scheduler's limit, ranks that await SIGTERM get it sooner and have longer after it. No
    rank is ever killed sooner than in a cancel. All times count from the request to stop.
    """

    def __init__(self, training: Training, timing: Timing, clock: Clock) -> None:
        self.stage = StopStage.SAVE
        self._takes_sigterm = training.program.takes_sigterm
        self._grace_s = self._next_stage_at_s = training.stop_grace_s
        self._term_s = max(self._grace_s, timing.term_s)
        self._longest_s = max(self._grace_s, timing.save_s)
        self._since_request = Deadline(clock=clock)
        self._early_term_at_s = math.inf
        self._late_kill_at_s: float | None = None
        self._awaited_sigterm = False

    def limit(self, left: TimeLeft) -> None:
        """Take in when the scheduler will kill a node. The earliest limit counts."""
        now_s = self._since_request.elapsed_s
        self._early_term_at_s = min(self._early_term_at_s, now_s + left.least_s * _TERM_AT)
        kill_at_s = self._longest_s if self._late_kill_at_s is None else self._late_kill_at_s
        self._late_kill_at_s = min(kill_at_s, now_s + left.most_s * _KILL_AT)

    def advance(self, saving: bool, awaits_sigterm: bool) -> bool:
        """Move to the next stage if it is due. Return whether only a save holds that up."""
        now_s = self._since_request.elapsed_s
        if self.stage is StopStage.SAVE:
            self._awaited_sigterm = awaits_sigterm and self._takes_sigterm
        if self.stage is StopStage.KILL or now_s <= self._due_at_s():
            return False
        if saving and now_s <= self._longest_s:
            return True
        gently = self.stage is StopStage.SAVE and self._takes_sigterm
        self.stage = StopStage.TERM if gently else StopStage.KILL
        self._next_stage_at_s = max(now_s, self._grace_s) + self._term_s
        return False

    def _due_at_s(self) -> float:
        if not self._awaited_sigterm:
            return self._next_stage_at_s
        if self.stage is StopStage.SAVE:
            return min(self._next_stage_at_s, self._early_term_at_s)
        return max(self._next_stage_at_s, self._late_kill_at_s or 0)
