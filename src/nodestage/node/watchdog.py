"""Deciding when an agent is stuck for good, as in a call to a dead mount. It does no IO.

Such a call cannot be interrupted, and the agent's heartbeats go on. Only its exit tells the
others, and frees the node.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import Any

from nodestage.protocol.steps import Clean, Stage, StageAll, Step
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import AwakeClock, Clock, Deadline
from nodestage.system.units import format_seconds


@dataclass(frozen=True)
class Workload:
    """What an agent is doing. Any change in it counts as progress."""

    steps: frozenset[type[Step[Any]]] = frozenset()  # under way, outside training
    progress_marker: object = None
    supervising: bool = False
    leaving: bool = False
    abandoned: bool = False  # no flow has spoken for a while

    def limit_s(self, timing: Timing) -> float:
        """How long it may stay unchanged."""
        if self.supervising:
            return timing.stuck_s
        if self.steps and self.leaving and Clean not in self.steps:
            return timing.save_s
        if self.steps and self.abandoned:
            return timing.abandoned_s
        return timing.listing_s if self.steps & {Stage, StageAll} else math.inf


class Watchdog:
    def __init__(self, timing: Timing, clock: Clock = time.monotonic) -> None:
        self._timing = timing
        self._unchanged = Deadline(clock=AwakeClock(clock))

    def check(self, workload: Workload) -> str | None:
        """Return why the agent must exit, once it must. Call it every second or so."""
        self._unchanged.restart_on_progress(workload)
        if self._unchanged.elapsed_s <= workload.limit_s(self._timing):
            return None
        still = format_seconds(self._unchanged.elapsed_s)
        if workload.supervising:
            return f"it could not look at its ranks' files for {still}. Check `cluster.scratch`."
        steps = " and ".join(sorted(step.name for step in workload.steps))
        return (
            f"its {steps} step made no progress for {still}. "
            "Check that the source, `output` and `cluster.scratch` answer on this node."
        )
