"""Deciding when ranks that live and make no progress count as hung. It does no IO."""

from __future__ import annotations

import math

from nodestage.protocol.job import Training
from nodestage.protocol.stack_report import Stacks
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import AwakeClock, Clock, Deadline
from nodestage.system.units import format_seconds

_FIRST_WARNING_S = 10 * 60.0


class HangWatch:
    """Counts only time in which this process ran: a suspended job has not hung."""

    def __init__(self, training: Training, timing: Timing, clock: Clock) -> None:
        given_s, awake = training.hang_timeout_s, AwakeClock(clock)
        timeout_s = training.program.hang_timeout_s if given_s is None else given_s
        self.quiet_s = 0.0  # as of the last tick
        self.hung = False
        self._quiet = Deadline(timeout_s or math.inf, awake)
        self._frozen = Deadline(timing.frozen_s if given_s is None else math.inf, awake)
        self._stacks = Deadline(timing.stacks_s, awake)
        self._warn_at_s = _FIRST_WARNING_S

    def tick(self, progress_marker: object, frozen: bool) -> str | None:
        """Take in the ranks' state, and return a warning when one is due."""
        if self.hung:
            return None
        if progressed := self._quiet.restart_on_progress(progress_marker):
            self._warn_at_s = _FIRST_WARNING_S
        if progressed or not frozen:
            self._frozen.restart()
        self._stacks.restart()
        self.quiet_s = self._quiet.elapsed_s
        self.hung = self._quiet.expired or self._frozen.expired
        if self.hung or self.quiet_s < self._warn_at_s:
            return None
        self._warn_at_s *= 2
        return (
            f"no rank has printed or saved anything for {format_seconds(self.quiet_s)}. "
            "`nodestage status --stacks JOB` shows where they are, and `train.hang_timeout` "
            "sets when such a job is stopped."
        )

    def may_kill(self, stacks: Stacks) -> bool:
        """Return whether the ranks are hung, and the nodes have had their chance to say where."""
        return self.hung and (None not in stacks.values() or self._stacks.expired)
