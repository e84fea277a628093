"""Lets the ranks agree on the step at which to stop, when any of them is asked to.

A vote is an all-reduce around the ring of ranks, so its time and messages grow with their number.
Votes are therefore spaced out in the same proportion, and each runs in the background until the
next begins. What a rank spends on them in a second does not depend on the number of ranks.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nodestage.system.deadline import Clock

_PERIOD_PER_RANK_US = 5_000


class StopVote:
    """Agrees when to stop. Every rank must call `before_step` and `after_step` at each step."""

    def __init__(
        self, group: Any, asked: Callable[[], bool], clock: Clock = time.monotonic
    ) -> None:
        """`group` is a gloo group, and `asked` tells whether this rank is asked to stop."""
        self._group, self._asked, self._clock = group, asked, clock
        self._steps_per_vote = self._steps_left = 1
        self._began, self._step_us = 0.0, 0
        self._sums = torch.zeros(2, dtype=torch.int64)
        self._under_way: Any = None

    def before_step(self) -> None:
        """Begin a vote, unless one is under way."""
        if self._under_way is None:
            self._began = self._clock()
            self._sums = torch.tensor([self._asked(), self._step_us], dtype=torch.int64)
            self._under_way = dist.all_reduce(self._sums, group=self._group, async_op=True)

    def after_step(self) -> bool:
        """Whether to stop now. All ranks get the same answer."""
        self._steps_left -= 1
        if self._steps_left:
            return False
        self._step_us = math.ceil(1e6 * (self._clock() - self._began) / self._steps_per_vote)
        self.finish()
        yes, summed_step_us = self._sums.tolist()
        # From the ranks' mean step time, which all of them know, and not from their own clocks.
        world = self._group.size()
        wanted = math.ceil(_PERIOD_PER_RANK_US * world * world / max(summed_step_us, 1))
        # It grows slowly, as the first steps only fill the GPU's queue and so seem very short.
        self._steps_per_vote = min(wanted, 2 * self._steps_per_vote) if summed_step_us else 1
        self._steps_left = self._steps_per_vote
        return bool(yes)

    def finish(self) -> None:
        """Wait for the vote that is under way, if any."""
        if self._under_way is not None:
            self._under_way.wait()
            self._under_way = None
