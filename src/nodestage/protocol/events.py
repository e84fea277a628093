"""What an agent writes to its journal. Each line is one of these, with its number as `n`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from nodestage.protocol.curves import Curves, GpuUse
from nodestage.protocol.endings import ErrorRecord

# Of the steps and replies. The agents that speak version 1 do not say so.
PROTOCOL = 2


@dataclass(frozen=True)
class Heartbeat:
    """The agent is alive. Every journal file begins with one."""

    protocol: int = 1
    kind: Literal["heartbeat"] = "heartbeat"


@dataclass(frozen=True)
class Reply:
    """The outcome of the step that the message with this id asked for."""

    id: str
    value: Any = None  # the step's reply type, encoded
    error: ErrorRecord | None = None
    kind: Literal["reply"] = "reply"


@dataclass(frozen=True)
class Notice:
    """A sentence for the run's log."""

    text: str
    warning: bool = False
    kind: Literal["notice"] = "notice"


@dataclass(frozen=True)
class RankOutput:
    rank: int
    lines: list[str]
    kind: Literal["log"] = "log"


@dataclass(frozen=True)
class CheckpointCommitted:
    name: str
    url: str
    kind: Literal["checkpoint"] = "checkpoint"


@dataclass(frozen=True)
class PeerLost:
    """This node has given up on another."""

    node: str
    kind: Literal["lost"] = "lost"


@dataclass(frozen=True)
class StagingProgress:
    dataset: str
    done: int  # bytes
    total: int
    phase: Literal["stage"] = "stage"
    kind: Literal["progress"] = "progress"


@dataclass(frozen=True)
class TrainingProgress:
    """How far the built-in trainer has come. It writes this to `progress.json`."""

    done: int = 0  # steps
    total: int = 0
    epoch: int = 0
    loss: float | None = None
    images_per_s: float = 0.0
    activity: str = "training"  # or in words what it does instead, such as indexing
    at: float = 0.0
    phase: Literal["train"] = "train"
    kind: Literal["progress"] = "progress"

    @property
    def stepping(self) -> bool:
        return self.activity == "training"


Progress = StagingProgress | TrainingProgress
Event = (
    Heartbeat
    | Reply
    | Notice
    | RankOutput
    | CheckpointCommitted
    | PeerLost
    | Progress
    | Curves
    | GpuUse
)
