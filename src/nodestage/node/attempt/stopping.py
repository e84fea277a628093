"""The stages of a cancel or an interruption: the save flag, then SIGTERM, then SIGKILL."""

from __future__ import annotations

from nodestage.protocol.coordination import StopStage
from nodestage.protocol.job import Training
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Clock, Deadline


class Stopping:
    """Gives each stage `train.stop_grace`, and longer while a checkpoint is being written."""

    def __init__(self, training: Training, timing: Timing, clock: Clock) -> None:
        grace_s = training.stop_grace_s
        self.stage = StopStage.SAVE
        self._takes_sigterm = training.program.takes_sigterm
        self._term_s = max(grace_s, timing.term_s)
        self._grace = Deadline(grace_s, clock)
        self._saving = Deadline(max(grace_s, timing.save_s), clock)

    def advance(self, saving: bool) -> bool:
        """Move to the next stage if it is due. Return whether only a save holds that up."""
        if self.stage is StopStage.KILL or not self._grace.expired:
            return False
        if saving and not self._saving.expired:
            return True
        gently = self.stage is StopStage.SAVE and self._takes_sigterm
        self.stage = StopStage.TERM if gently else StopStage.KILL
        self._grace.limit_s = self._term_s
        self._grace.restart()
        return False
