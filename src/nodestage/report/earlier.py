"""Saying that a run's result is an earlier run's, and what this run asked for in vain."""

from __future__ import annotations

import time
from dataclasses import dataclass

from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.codec import Json
from nodestage.protocol.setup import Setup, differences


@dataclass(frozen=True)
class EarlierResult:
    result: AttemptResult
    asked: Setup

    @property
    def differences(self) -> list[str] | None:
        """What this run would have changed, or None if the attempt's release did not record it."""
        return differences(before, self.asked) if (before := self.result.setup) else None

    @property
    def message(self) -> str:
        result, changes = self.result, self.differences
        ended = time.strftime(" at %Y-%m-%d %H:%M UTC", time.gmtime(result.ended_at))
        where = f" on {result.setup.layout}" if result.setup else ""
        unused = f"Not used: this run's {'; '.join(changes)}. " if changes else ""
        if changes is None:
            unused = "Its code and settings were not recorded, and may differ from this run's. "
        return (
            f"Nothing ran. The results are those of attempt {result.attempt}, which finished"
            f"{where}{ended * bool(result.ended_at)}. {unused}To train again, start over with "
            "`--fresh`, choose another `output`, or go on from a checkpoint with `--resume-from`."
        )

    def to_json(self) -> Json:
        setup = self.result.setup
        return {
            "attempt": self.result.attempt,
            "nodes": setup and setup.nodes,
            "differences": self.differences,
            "message": self.message,
        }
