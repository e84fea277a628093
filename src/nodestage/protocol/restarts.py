"""Deciding whether a failed attempt is followed by another. It does no IO.

The coordinator decides for a restart in place, and the flow for one in a new allocation. They hand
`Restarts` to each other, so both draw on one allowance.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nodestage.errors import AttemptFailed, Interrupted, NodestageError, ResumeFailed

_MOST_WITHOUT_CHECKPOINT = 3


@dataclass(frozen=True)
class Restarts:
    """What a run may still do after a failure, and what it has been through."""

    allowed: int  # `train.restarts`
    renewable: bool  # after an interruption, another allocation can be had
    failures: tuple[tuple[str, str | None], ...] = ()  # each one's signature, and the checkpoint
    fruitless: int = 0  # interruptions in a row that brought no checkpoint
    interrupted_at: str | None = None  # the checkpoint at the last interruption


@dataclass(frozen=True)
class Restart:
    reason: str
    restarts: Restarts  # for the next decision


@dataclass(frozen=True)
class GiveUp:
    error: NodestageError  # the failure, with why it is the last


def decide_restart(
    restarts: Restarts, error: NodestageError, checkpoint: str | None
) -> Restart | GiveUp:
    """Decide whether to try again. `checkpoint` is the newest that this run has committed.

    Failures use up `train.restarts`. Interruptions do not, as long as checkpoints are made. Nor is
    it worth going on after the same failure three times with no checkpoint between.
    """
    if isinstance(error, Interrupted):
        return _after_interruption(restarts, error, checkpoint)
    if isinstance(error, ResumeFailed):  # each rejects a checkpoint, so they come to an end
        return Restart("going on without that checkpoint", restarts)
    if not isinstance(error, AttemptFailed) or len(restarts.failures) >= restarts.allowed:
        return GiveUp(error)
    failures = (*restarts.failures, (error.signature, checkpoint))
    if failures[-_MOST_WITHOUT_CHECKPOINT:] == failures[-1:] * _MOST_WITHOUT_CHECKPOINT:
        return GiveUp(
            AttemptFailed(
                f"{error}\nThat makes {_MOST_WITHOUT_CHECKPOINT} like failures in a row with no "
                "new checkpoint, so the job is not started again. Mend the cause, and run it."
            )
        )
    reason = f"restart {len(failures)} of {restarts.allowed}"
    return Restart(reason, replace(restarts, failures=failures))


def _after_interruption(
    restarts: Restarts, error: Interrupted, checkpoint: str | None
) -> Restart | GiveUp:
    if not restarts.renewable:
        return GiveUp(Interrupted(f"{error} Run the job again in a new allocation to go on."))
    fruitless = restarts.fruitless + 1 if checkpoint == restarts.interrupted_at else 0
    if fruitless >= _MOST_WITHOUT_CHECKPOINT:
        return GiveUp(
            Interrupted(
                f"{error} That makes {fruitless} allocations in a row with no checkpoint. "
                "Ask for more time, save more often, or watch NODESTAGE_SAVE_FLAG."
            )
        )
    after = replace(restarts, fruitless=fruitless, interrupted_at=checkpoint)
    return Restart("going on in a new allocation", after)
