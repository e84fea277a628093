"""What agents answer to the steps of a run."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.events import Progress
from nodestage.protocol.job import Continuation
from nodestage.protocol.streaming import Placement


class AgentState(str, enum.Enum):
    IDLE = "idle"
    CHECKING = "checking"
    STAGING = "staging"
    RESTORING = "restoring"
    TRAINING = "training"
    SAVING = "saving"


@dataclass(frozen=True)
class LocalCheckpoint:
    """One that is whole on the nodes' disks, and not yet in `output`."""

    name: str
    written_at: float
    bytes: int
    copies: int  # how many nodes hold each of its files

    @property
    def survives(self) -> str:
        nodes = "any one node" if self.copies == 2 else f"any {self.copies - 1} nodes"
        return f"the loss of {nodes}" if self.copies > 1 else "a crash, but no loss of a node"


@dataclass(frozen=True)
class CoordinatorStatus:
    attempt: int
    checkpoint: str | None  # the newest that is committed
    not_uploaded: list[str]
    quiet_s: float  # since any rank last printed or saved
    upload_error: str | None
    result: AttemptStatus | None
    checkpoint_at: float | None = None  # when the script began to write it
    not_whole: list[str] = field(default_factory=list)  # saves that are long held back, with why
    on_nodes: list[LocalCheckpoint] = field(default_factory=list)  # oldest first
    restarts_left: int | None = None  # for failures; None if the nodes make none


@dataclass(frozen=True)
class Activity:
    """What an agent is doing, for `nodestage status`."""

    state: AgentState
    progress: Progress | None = None
    coordinator: CoordinatorStatus | None = None


@dataclass(frozen=True)
class AgentStatus:
    """What a flow needs to decide whether to adopt an agent, wait for it or replace it."""

    job: str  # its digest
    token_digest: str  # differs between nodes if rival flows have provisioned some each
    hosts: list[str]
    code_digest: str | None
    fresh_token: str | None
    training: bool
    finished: bool  # its work is over or ending, so a new run needs a new agent
    watched: bool  # by a flow other than the asker
    cancelled: bool = False
    activity: Activity | None = None
    continuation: Continuation | None = None

    @property
    def live(self) -> bool:
        return self.training or self.watched


@dataclass(frozen=True)
class Interface:
    interface: str
    address: str
    infiniband: bool = False
    mbit_s: int = 0


@dataclass(frozen=True)
class Listening:
    port: int
    interfaces: list[Interface]


@dataclass(frozen=True)
class Peer:
    """Where one node's agent can be reached by the others."""

    index: int
    interface: str
    address: str
    port: int


@dataclass(frozen=True)
class HubCopy:
    url: str  # of a repository, or of a folder in it
    commit: str


@dataclass(frozen=True)
class StreamFigures:
    is_whole: bool  # the node's copy is published
    kept_bytes: int  # on one node or another; the rest is read again in each epoch
    waited_s: float  # in which any of the node's ranks waited for a file


@dataclass(frozen=True)
class StagedDataset:
    """A node's published copy of a dataset, or its stream, and what that took to get."""

    path: str
    files: int
    bytes: int
    origin_bytes: int
    peer_bytes: int
    seconds: float
    fingerprint: str  # of the source's listing
    digest: str  # the same on all nodes if they hold the same data
    share: float | None  # of a partitioned dataset
    hub: HubCopy | None = None
    placement: Placement | None = None  # unless it is replicated
    stream: StreamFigures | None = None  # unless it was whole from the start


@dataclass(frozen=True)
class Delivery:
    """What became of the checkpoints that earlier attempts left on a node."""

    delivered: list[str] = field(default_factory=list)  # URLs
    kept: dict[str, str] = field(default_factory=dict)  # by path, why
    outage: str = ""  # the error, if `output` could not be reached
