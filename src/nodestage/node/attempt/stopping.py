"""The timing of a cancel or an interruption: the save flag, then SIGTERM, then SIGKILL. No IO."""

from __future__ import annotations

from nodestage.protocol.job import Training

# A stop waits past `stop_grace` for a checkpoint that is under way, but no longer than this.
SAVE_LIMIT_S = 120.0
_LEAST_TERM_S = 5.0


class Stopping:
    def __init__(self, training: Training, now: float) -> None:
        self.stage = "save"
        self._grace_s = training.stop_grace_s
        self._built_in = training.recipe is not None  # it has no use for SIGTERM
        self._began_at = self._stage_at = now

    def advance(self, now: float, saving: bool) -> bool:
        """Returns whether it is only a checkpoint under way that holds it up."""
        grace_s = self._grace_s if self.stage == "save" else max(self._grace_s, _LEAST_TERM_S)
        if self.stage == "kill" or now - self._stage_at <= grace_s:
            return False
        if saving and now - self._began_at <= max(self._grace_s, SAVE_LIMIT_S):
            return True
        self.stage = "term" if self.stage == "save" and not self._built_in else "kill"
        self._stage_at = now
        return False
