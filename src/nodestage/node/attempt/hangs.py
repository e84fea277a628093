"""The lead's judgement of a gang that lives and gets nowhere: when, and which rank. No IO."""

from __future__ import annotations

from nodestage.protocol.codec import Json
from nodestage.protocol.job import Training
from nodestage.protocol.stack_report import describe_stacks
from nodestage.system.units import format_seconds

TRAINER_TIMEOUT_S = 15 * 60.0
FROZEN_S = 40.0
FIRST_WARNING_S = 10 * 60.0
# Time in which the lead itself stood still, as in a suspended job, is not the ranks' silence.
_LONGEST_TICK_S = 2.0
_STACKS_WAIT_S = 20.0


class HangWatch:
    def __init__(self, training: Training) -> None:
        self.quiet_s = 0.0
        self.hung = False
        given = training.hang_timeout_s
        usual = TRAINER_TIMEOUT_S if training.recipe is not None else 0.0
        self._timeout_s = usual if given is None else given
        self._minds_frozen = given is None
        self._signs: object = None
        self._ticked_at: float | None = None
        self._frozen_s = self._asked_s = 0.0
        self._warn_at_s = FIRST_WARNING_S

    def tick(self, now: float, signs: object, frozen: bool) -> str | None:
        """`signs` changes whenever any rank prints or saves. Returns a warning, when one is due."""
        passed_s = min(now - (self._ticked_at or now), _LONGEST_TICK_S)
        self._ticked_at = now
        if self.hung:
            self._asked_s += passed_s
            return None
        if signs != self._signs:
            self._signs, self.quiet_s, self._warn_at_s = signs, 0.0, FIRST_WARNING_S
        self.quiet_s += passed_s
        self._frozen_s = min(self._frozen_s + passed_s, self.quiet_s) if frozen else 0.0
        self.hung = 0 < self._timeout_s < self.quiet_s or (
            self._minds_frozen and self._frozen_s > FROZEN_S
        )
        if self.hung or self.quiet_s < self._warn_at_s:
            return None
        self._warn_at_s *= 2
        return (
            f"no rank has printed or saved anything for {format_seconds(self.quiet_s)}. "
            "`nodestage status --stacks JOB` shows where they are, and `train.hang_timeout` "
            "sets when such a job is stopped."
        )

    def is_settled(self, stacks: dict[str, list[Json] | None]) -> bool:
        """Whether the hung ranks may now be ended: every node has told where its ranks are."""
        return self.hung and (None not in stacks.values() or self._asked_s > _STACKS_WAIT_S)

    def explain(self, stacks: dict[str, list[Json] | None]) -> str:
        verdict, details = describe_stacks(stacks)
        remedy = "If a step may take so long, raise `train.hang_timeout`."
        quiet = format_seconds(self.quiet_s)
        return f"The job hung: it made no progress for {quiet}. {verdict} {remedy}\n{details}"
