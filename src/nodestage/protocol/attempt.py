"""What the flow and the nodes say about an attempt at training."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from nodestage.protocol.checkpoints import Identity, Restore, RestoreFigures
from nodestage.protocol.codec import Json
from nodestage.protocol.endings import AttemptStatus, ErrorRecord
from nodestage.protocol.restarts import Restarts
from nodestage.protocol.setup import Setup


class StopKind(str, enum.Enum):
    CANCEL = "cancel"  # by the user; training is asked for a checkpoint first
    INTERRUPT = "interrupt"  # the same, by the scheduler
    ABORT = "abort"  # at once, after a failure


@dataclass(frozen=True)
class AttemptResult:
    """How an attempt ended. The coordinator records it in `output`."""

    status: AttemptStatus
    error: ErrorRecord | None = None
    attempt: int | None = None
    checkpoint: str | None = None
    training: Json | None = None  # the summary that the ranks left
    ended_at: float | None = None
    signature: str = ""  # of a rank's failure, unless a checkpoint was blamed for it
    # What the next run compares with its own job, to tell whether there is more to do.
    identity: Identity = field(default_factory=dict)
    epochs: int | None = None
    sources: dict[str, tuple[str, str]] = field(default_factory=dict)  # id and fingerprint
    setup: Setup | None = None
    save_s: float | None = None  # how long the ranks took to write a checkpoint, on average


@dataclass(frozen=True)
class Rendezvous:
    """Where the nodes of an attempt meet, and what they resume from."""

    attempt: int
    address: str
    port: int
    resume: Restore | None = None
    checkpoint: str | None = None  # its URL


@dataclass(frozen=True)
class InPlace:
    """The attempt that follows a failed one on the same nodes."""

    reason: str
    rendezvous: Rendezvous


@dataclass(frozen=True)
class NodeResult(AttemptResult):
    """The result as one node heard it, with what is not recorded in `output`."""

    undelivered: list[str] = field(default_factory=list)  # checkpoints that it could not upload
    restart: InPlace | None = None
    restarts: Restarts | None = None  # what the run may still do


@dataclass(frozen=True)
class AlreadyFinished:
    """`output` holds all that the job asks for, so no attempt was begun."""

    finished: AttemptResult


@dataclass(frozen=True)
class RanksEnded:
    """One node's ranks have ended, with these failures. The verdict is still to come."""

    failures: list[str]
    signature: str = ""  # of the first, as in `AttemptFailed`
    ran_s: float | None = None  # since they started
    restore: RestoreFigures | None = None
