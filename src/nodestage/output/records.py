"""The records of an attempt in `output`. Its result and its commits are types in `protocol/`."""

from __future__ import annotations

from dataclasses import dataclass

# The longest pause between two heartbeats of a live attempt, at any time scale and in any release.
RAREST_HEARTBEAT_S = 5.0


@dataclass(frozen=True)
class Claim:
    """Gives one attempt the right to write to `output`."""

    place: str  # tells clusters apart
    run: str
    host: str
    first_attempt: int  # since the last fresh start
    fresh_token: str | None
    started_at: float


@dataclass(frozen=True)
class HeartbeatRecord:
    """Shows that an attempt lives, to runs that cannot see its agents."""

    at: float
