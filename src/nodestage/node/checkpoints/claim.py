"""Who may write to `output`, and whether a job may go on from what is there."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from nodestage.errors import NodestageError, Stopped
from nodestage.node.journal import Journal
from nodestage.output.folder import Output, logs_path
from nodestage.output.records import RAREST_HEARTBEAT_S, Claim
from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.checkpoints import Commit, Identity
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.job import Training
from nodestage.system.deadline import Deadline

# A heartbeat that is older than this, by another host's clock, needs no watching.
_MOST_CLOCK_SKEW_S = 3600.0
_POLL_S = 1.0


@dataclass(frozen=True)
class History:
    """What `output` holds for a job, with anything before a fresh start left out."""

    last_attempt: int | None
    last_claim: Claim | None
    last_result: AttemptResult | None
    first_attempt: int  # of the job as it now stands
    fresh_token: str | None
    commits: list[Commit]
    next_attempt: int


@dataclass(frozen=True)
class Claimed:
    """An attempt that has the right to write to `output`, and what it found there."""

    attempt: int
    started_at: float = 0.0
    first_attempt: int = 1
    commits: list[Commit] = field(default_factory=list)
    last_signature: str = ""  # of the failure that ended the attempt before, if it was its own


@dataclass(frozen=True)
class JobBasis:
    """What a job trains on and how far. A result records it, for later runs to compare."""

    identity: Identity
    epochs: int | None
    sources: dict[str, tuple[str, str]] = field(default_factory=dict)  # id and fingerprint


def read_history(output: Output, fresh_token: str | None) -> History:
    """Read the job's history. A token starts it afresh once: a retry with the same one resumes."""
    next_attempt = output.next_attempt()
    last = max(output.attempts(), default=None)
    claim = output.claim(last) if last else None
    result = output.result(last) if last else None
    known_token = claim.fresh_token if claim else None
    first = claim.first_attempt if claim else 1
    if fresh_token and fresh_token != known_token:
        first = next_attempt
    commits = output.commits(since_attempt=first)
    return History(last, claim, result, first, fresh_token or known_token, commits, next_attempt)


def basis_of(training: Training, digests: dict[str, str] | None = None) -> JobBasis:
    """Return the job's basis. Staged data counts by its `digests`, so that a source may move."""
    program, identity = training.program, dict(training.program.identity)
    if digests is not None:
        only = program.identity_dataset
        identity["dataset"] = digests[only] if only else digests
    return JobBasis(identity, program.epochs)


def bound_datasets(training: Training, names: Iterable[str]) -> list[str]:
    """Return the datasets that the job's checkpoints depend on."""
    only = training.program.identity_dataset
    return [only] if only else list(names)


def dataset_digests(history: History, training: Training) -> dict[str, str]:
    """Return by name the data that an unfinished job's checkpoints were made with."""
    result = history.last_result
    if not history.commits or (result and result.status is AttemptStatus.COMPLETED):
        return {}
    found, only = history.commits[-1].identity.get("dataset"), training.program.identity_dataset
    if only and isinstance(found, str):
        return {only: found}
    return found if isinstance(found, dict) else {}


def check_history(output: Output, history: History, basis: JobBasis) -> AttemptResult | None:
    """Refuse a job that its checkpoints do not fit. Return the last result if it is finished."""
    if history.commits:
        _refuse_changes(output, history.commits[-1].identity, basis.identity)
    result, fresh = history.last_result, history.first_attempt == history.next_attempt
    if not result or result.status is not AttemptStatus.COMPLETED or fresh:
        return None
    if any(result.identity.get(what) != now for what, now in basis.identity.items()):
        return None
    if basis.epochs is not None and not 0 < basis.epochs <= (result.epochs or 0):
        return None
    return result if history.commits else replace(result, checkpoint=None)


def _refuse_changes(output: Output, before: Identity, identity: Identity) -> None:
    for what, now in identity.items():
        if before.get(what) != now:
            detail = "" if what == "dataset" else f" ({before.get(what)!r}, now {now!r})"
            raise NodestageError(
                f"{output.store.url} holds checkpoints made with another {what}{detail}. "
                "Go on from them with --accept-changes, choose another `output`, or start over "
                "with --fresh, which keeps them aside."
            )


def claim_attempt(
    output: Output, history: History, place: str, run: str, journal: Journal
) -> Claimed:
    """Take the next attempt's number, and tidy up after the earlier ones. One rival succeeds."""
    attempt, first = history.next_attempt, history.first_attempt
    claim = Claim(place, run, socket.gethostname(), first, history.fresh_token, time.time())
    if not output.create_claim(attempt, claim):
        raise _taken(output, "that has just started")
    if not output.store.exclusive:
        journal.notice(
            f"{output.store.url} has no exclusive create, so two runs that start at the same "
            "moment could both write to it.",
            warning=True,
        )
    output.remove_uncommitted()
    for folder in ("records", "checkpoints", logs_path(attempt - 1)):
        output.remove_scraps(folder)
    output.set_aside(first)
    for damage in output.damaged:
        journal.notice(f"passed over: {damage}", warning=True)
    signature = history.last_result.signature if history.last_result else ""
    return Claimed(attempt, claim.started_at, first, history.commits, signature)


def history_once_free(
    output: Output, fresh_token: str | None, place: str, journal: Journal, stop: threading.Event
) -> History:
    """Read the history once its last attempt is known to be over.

    A rival may have waited out the same dead attempt, and then its own is the one to check.
    """
    history = read_history(output, fresh_token)
    while _wait_until_free(output, history, place, journal, stop):
        checked, history = history.last_attempt, read_history(output, fresh_token)
        if history.last_attempt == checked:
            break
    return history


def _wait_until_free(
    output: Output, history: History, place: str, journal: Journal, stop: threading.Event
) -> bool:
    """Refuse if the last attempt lives on elsewhere. Return whether it took a wait to find out.

    An attempt from this same place is dead: a back end runs one allocation per name.
    """
    attempt, claim = history.last_attempt, history.last_claim
    if not attempt or not claim or history.last_result or claim.place == place:
        return False
    heartbeat = output.heartbeat(attempt)
    if time.time() - (heartbeat.at if heartbeat else claim.started_at) > _MOST_CLOCK_SKEW_S:
        return False
    journal.notice(f"checking whether attempt {attempt}, started on {claim.host}, still lives")
    # That attempt may run on a slower time scale than this one.
    silence = Deadline(max(output.timing.peer_silence_s, RAREST_HEARTBEAT_S + _POLL_S))
    while not silence.expired and not output.result(attempt):
        if stop.wait(_POLL_S):
            raise Stopped("Stopped on request.")
        if output.heartbeat(attempt) != heartbeat:
            raise _taken(output, f"on {claim.host}")
    return True


def _taken(output: Output, which: str) -> NodestageError:
    return NodestageError(
        f"{output.store.url} is being written by another run {which}. "
        "Wait for it or stop it, or choose another `output`."
    )
