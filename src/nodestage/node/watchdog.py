"""Judging when an agent is stuck for good, as in a call to a dead mount. No IO.

Such a call cannot be interrupted, and the agent's heartbeats go on. Only its exit tells the
others, and frees the node.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from nodestage.system.units import format_seconds

# How long there may be no sign of work.
SUPERVISING_S = 5 * 60.0
LEAVING_S = 2 * 60.0
ABANDONED_S = 30 * 60.0
STAGING_S = 6 * 3600.0  # a listing shows no progress, and may have 100 million files
# Time in which the whole agent stood still, as in a suspended job, does not count.
_LONGEST_TICK_S = 2.0


@dataclass(frozen=True)
class Activity:
    """Any change in it is a sign of work."""

    steps: frozenset[str] = frozenset()  # under way, outside training
    signs: object = None
    supervising: bool = False
    leaving: bool = False
    abandoned: bool = False  # no flow has spoken for a while

    @property
    def limit_s(self) -> float:
        if self.supervising:
            return SUPERVISING_S
        if self.steps and self.leaving and "clean" not in self.steps:
            return LEAVING_S
        if self.steps and self.abandoned:
            return ABANDONED_S
        return STAGING_S if "stage" in self.steps else math.inf


class Watchdog:
    def __init__(self) -> None:
        self._activity = Activity()
        self._ticked_at: float | None = None
        self._still_s = 0.0

    def tick(self, now: float, activity: Activity) -> str | None:
        """Returns why the agent must end, once it must."""
        passed_s = min(now - (self._ticked_at or now), _LONGEST_TICK_S)
        self._still_s = self._still_s + passed_s if activity == self._activity else 0.0
        self._ticked_at, self._activity = now, activity
        if self._still_s <= activity.limit_s:
            return None
        still = format_seconds(self._still_s)
        if activity.supervising:
            return f"it could not look at its ranks' files for {still}. Check `cluster.scratch`."
        return (
            f"its {' and '.join(sorted(activity.steps))} step made no progress for {still}. "
            "Check that the source, `output` and `cluster.scratch` answer on this node."
        )
