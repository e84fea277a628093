"""The records of an attempt in `output`. Its result and its commits are types in `protocol/`."""

from __future__ import annotations

from dataclasses import dataclass, field

from nodestage.protocol.checkpoints import Identity, Priority
from nodestage.protocol.setup import Setup

# The longest pause between two heartbeats of a live attempt, at any time scale and in any release.
RAREST_HEARTBEAT_S = 5.0


@dataclass(frozen=True)
class Rewind:
    """A `--resume-from`. It describes the chosen commit, whose own record may be pruned later."""

    token: str  # of the run that asked
    attempt: int  # the first that went on from the commit
    commit_id: str
    age_order: tuple[int, int, str]
    priority: Priority


@dataclass(frozen=True)
class Acceptance:
    """An `--accept-changes`. It speaks for the job until a checkpoint is made under it."""

    token: str  # of the run that asked
    attempt: int  # the first under it
    identity: Identity
    changes: list[str]


@dataclass(frozen=True)
class Claim:
    """Gives one attempt the right to write to `output`. It carries on what earlier runs chose."""

    place: str  # tells clusters apart
    run: str
    host: str
    first_attempt: int  # since the last fresh start
    fresh_token: str | None
    started_at: float
    rewinds: list[Rewind] = field(default_factory=list)  # since the last fresh start, in order
    acceptance: Acceptance | None = None
    setup: Setup | None = None


@dataclass(frozen=True)
class HeartbeatRecord:
    """Shows that an attempt lives, to runs that cannot see its agents."""

    at: float
