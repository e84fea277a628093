"""What the supervisors and the coordinator of an attempt say to each other.

Several times a second each supervisor sends its whole node state and gets a whole order back, so
a lost message needs no repair.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from nodestage.protocol.attempt import NodeResult, StopKind
from nodestage.protocol.checkpoints import FolderOrder, FolderState, Restore
from nodestage.protocol.codec import Json
from nodestage.protocol.requests import Request
from nodestage.protocol.stack_report import StackRecord


class NodePhase(str, enum.Enum):
    """How far a node has come in an attempt."""

    PREPARING = "preparing"  # unpacking the code and restoring the checkpoint
    READY = "ready"
    RUNNING = "running"
    ENDED = "ended"  # its ranks have, and their logs are being uploaded
    CLOSED = "closed"

    @property
    def ranks_ended(self) -> bool:
        return self in (NodePhase.ENDED, NodePhase.CLOSED)


class StopStage(str, enum.Enum):
    """How firmly the ranks are being stopped."""

    SAVE = "save"  # the save flag is raised
    TERM = "term"
    KILL = "kill"


@dataclass(frozen=True)
class TimeLeft:
    """How long it is until the scheduler kills a node. A signal does not say, hence two bounds."""

    least_s: float
    most_s: float


@dataclass(frozen=True)
class Failure:
    """A rank that exited with an error, or a node that could not do its part."""

    message: str
    signature: str  # as in `AttemptFailed`
    at: float
    is_secondary: bool = False  # it failed only because another rank had
    restartable: bool = True
    exit_code: int | None = None  # of a rank; negative for a signal

    @property
    def raised(self) -> bool:
        """Whether the script gave up by itself. A launcher passes a signal on as 128 and more."""
        is_own = self.restartable and not self.is_secondary
        return is_own and self.exit_code is not None and 0 < self.exit_code < 128

    @property
    def cause_order(self) -> tuple[bool, float]:
        """Sorts first the failure that most likely caused the others."""
        return self.is_secondary, self.at


@dataclass(frozen=True)
class Order:
    """All that the coordinator wants of one node just now."""

    resume: Restore | None = None  # set while the node has restored another
    master_port: int | None = None  # set once the ranks are to start
    stop: StopStage | None = None
    hung: bool = False  # the node is to collect its ranks' stacks
    head_done: bool = False  # the first node's ranks have ended
    folder: FolderOrder = field(default_factory=FolderOrder)
    result: NodeResult | None = None


@dataclass(frozen=True)
class NodeState(Request[Order], name="node_state"):
    """All that the coordinator needs to know of one node."""

    node: str
    phase: NodePhase = NodePhase.PREPARING
    resume_id: str | None = None  # of the commit that it restores
    damaged_url: str | None = None  # a file of that commit which is missing or damaged
    stop_request: StopKind | None = None
    interruption: str = ""  # why the scheduler wants the node back
    time_left: TimeLeft | None = None  # set with that
    awaits_sigterm: bool = False  # its ranks catch it, and show no sign of watching the save flag
    # Its ranks have yet to have `stop_grace` with the save flag, or what they wrote in that time
    # has yet to be heard. A busy node may be late with either.
    in_grace: bool = False
    failures: list[Failure] = field(default_factory=list)
    killed: bool = False  # its ranks were ended by force, or never started
    cut_short: bool = False  # its ranks exited 0 or 143, but only after a signal
    progress_marker: str = ""
    frozen: bool = False  # a rank is stopped by a signal
    stacks: list[StackRecord] | None = None  # once it has been told that the job hangs
    folder: FolderState = field(default_factory=FolderState)
    summary: Json | None = None  # what the ranks left in `summary.json`
    attempt: int = 0  # whose coordinator it is for
