"""The figures that are charted while the ranks run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

CURVES_FILE, CURVES_FORMAT = "curves.json", 1  # beside an attempt's logs

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Curves:
    """All that the ranks have logged so far, thinned. It replaces the one before."""

    series: dict[str, Points] = field(default_factory=dict)  # by name, as (step, value)
    diverged: list[str] = field(default_factory=list)  # those that end in NaN or infinity
    kind: Literal["curves"] = "curves"

    @property
    def last_values(self) -> dict[str, float | None]:
        last: dict[str, float | None] = {name: p[-1][1] for name, p in self.series.items()}
        return last | dict.fromkeys(self.diverged)


@dataclass(frozen=True)
class GpuUse:
    """One look at a node's GPUs. Both are fractions."""

    utilisation: float | None  # their mean; MIG devices have none
    memory: float | None  # of the fullest
    kind: Literal["gpus"] = "gpus"
