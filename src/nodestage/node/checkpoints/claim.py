"""Who may write to `output`, and whether a job may go on from what is there."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from nodestage.errors import NodestageError, Stopped
from nodestage.node.journal import Journal
from nodestage.output import catalog
from nodestage.output.folder import Output, logs_path
from nodestage.output.records import RAREST_HEARTBEAT_S, Acceptance, Claim, Rewind
from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.checkpoints import Commit, Identity
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.job import Continuation, Training
from nodestage.protocol.setup import Setup
from nodestage.system.deadline import Deadline

# A heartbeat that is older than this, by another host's clock, needs no watching.
_MOST_CLOCK_SKEW_S = 3600.0
_POLL_S = 1.0


@dataclass(frozen=True)
class History:
    """What `output` holds for a job, without what a fresh start or a rewind has left behind."""

    last_attempt: int | None
    last_claim: Claim | None
    last_result: AttemptResult | None
    first_attempt: int  # of the job as it now stands
    fresh_token: str | None
    commits: list[Commit]
    next_attempt: int
    rewinds: list[Rewind]  # with this run's, if it asks for one
    acceptance: Acceptance | None
    accept_token: str | None  # this run's, if it accepts changes

    @property
    def completion(self) -> AttemptResult | None:
        """The result with which the job finished, unless this run goes back before that."""
        result, starts = self.last_result, [self.first_attempt, *(r.attempt for r in self.rewinds)]
        is_complete = result and result.status is AttemptStatus.COMPLETED
        return result if is_complete and self.next_attempt not in starts else None

    @property
    def identities(self) -> list[Identity]:
        """What the newest checkpoint was made with, and then what has been accepted since."""
        if not self.commits:
            return []
        newest, accepted = self.commits[-1], self.acceptance
        is_later = accepted and accepted.attempt > newest.attempt
        return [newest.identity, accepted.identity] if accepted and is_later else [newest.identity]

    @property
    def accepts_anew(self) -> bool:
        """Whether this run accepts changes, and has claimed no attempt yet."""
        return self.accept_token not in (None, self.acceptance and self.acceptance.token)


@dataclass(frozen=True)
class Claimed:
    """An attempt that has the right to write to `output`, and what it found there."""

    attempt: int
    started_at: float = 0.0
    first_attempt: int = 1
    commits: list[Commit] = field(default_factory=list)
    last_signature: str = ""  # of the failure that ended the attempt before, if it was its own
    rewinds: list[Rewind] = field(default_factory=list)


@dataclass(frozen=True)
class JobBasis:
    """What a job trains on and how far. A result records it, for later runs to compare."""

    identity: Identity
    epochs: int | None
    sources: dict[str, tuple[str, str]] = field(default_factory=dict)  # id and fingerprint
    setup: Setup | None = None


def read_history(
    output: Output, fresh_token: str | None, continuation: Continuation | None = None
) -> History:
    """Read the job's history, as a run with these requests is to see it.

    A fresh start or a rewind is made once: a retry with the same token resumes.
    """
    next_attempt = output.next_attempt()
    last = max(output.attempts(), default=None)
    claim = output.claim(last) if last else None
    result = output.result(last) if last else None
    known_token = claim.fresh_token if claim else None
    first, rewinds, acceptance = 1, [], None
    if fresh_token and fresh_token != known_token:
        first = next_attempt
    elif claim:
        first, rewinds, acceptance = claim.first_attempt, claim.rewinds, claim.acceptance
    token = continuation.token if continuation else ""
    if continuation and continuation.resume_from and all(r.token != token for r in rewinds):
        chosen = catalog.find(output.commits(first, every=True), continuation.resume_from)
        rewind = Rewind(token, next_attempt, chosen.id, chosen.age_order, chosen.priority)
        rewinds, acceptance = [*rewinds, rewind], None
    return History(
        last,
        claim,
        result,
        first,
        fresh_token or known_token,
        output.commits(first, rewinds),
        next_attempt,
        rewinds,
        acceptance,
        token if continuation and continuation.accept_changes else None,
    )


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
    """Return by name the data that an unfinished job is to keep."""
    if not history.commits or history.completion or history.accepts_anew:
        return {}
    found, only = history.identities[-1].get("dataset"), training.program.identity_dataset
    if only and isinstance(found, str):
        return {only: found}
    return found if isinstance(found, dict) else {}


def check_history(output: Output, history: History, basis: JobBasis) -> AttemptResult | None:
    """Refuse a job that its checkpoints do not fit. Return the last result if it is finished."""
    if not history.accept_token and (changes := _changes(history.identities, basis.identity)):
        raise NodestageError(
            f"{output.store.url} holds checkpoints made with {' and '.join(changes)}. "
            "Go on from them with --accept-changes, choose another `output`, or start over "
            "with --fresh, which keeps them aside."
        )
    if not (result := history.completion):
        return None
    if any(result.identity.get(what) != now for what, now in basis.identity.items()):
        return None
    if basis.epochs is not None and not 0 < basis.epochs <= (result.epochs or 0):
        return None
    return result if history.commits else replace(result, checkpoint=None)


def _changes(allowed: list[Identity], identity: Identity) -> list[str]:
    """Describe each part of `identity` that none of the allowed ones has."""
    return [
        f"another {what}{_difference(what, allowed[-1].get(what), now)}"
        for what, now in identity.items()
        if allowed and all(each.get(what) != now for each in allowed)
    ]


def _difference(what: str, before: object, now: object) -> str:
    if what != "dataset":
        return f" ({before!r}, now {now!r})"
    if isinstance(before, dict) and isinstance(now, dict):
        return f" ({', '.join(sorted(n for n in before | now if before.get(n) != now.get(n)))})"
    return ""


def _accept(history: History, identity: Identity, journal: Journal) -> Acceptance | None:
    """Return the acceptance that the next claim records, and say what a new one changes."""
    if not history.accept_token:
        return history.acceptance
    if not history.accepts_anew and not _changes(history.identities[-1:], identity):
        return history.acceptance
    changes = _changes(history.identities[:1], identity)
    if changes:
        text = f"--accept-changes: going on from checkpoints made with {' and '.join(changes)}"
        journal.notice(text, warning=True)
    else:
        journal.notice("--accept-changes: nothing has changed")
    return Acceptance(history.accept_token, history.next_attempt, identity, changes)


def claim_attempt(
    output: Output,
    history: History,
    identity: Identity,
    place: str,
    run: str,
    journal: Journal,
    setup: Setup | None = None,
    uploading: Collection[str] = (),
) -> Claimed:
    """Take the next attempt's number, and tidy up after the earlier ones. One rival succeeds."""
    attempt, first = history.next_attempt, history.first_attempt
    claim = Claim(place, run, socket.gethostname(), first, history.fresh_token, time.time())
    acceptance = _accept(history, identity, journal)
    claim = replace(claim, rewinds=history.rewinds, acceptance=acceptance, setup=setup)
    if not output.create_claim(attempt, claim):
        raise _taken(output, "that has just started")
    if not output.store.exclusive:
        journal.notice(
            f"{output.store.url} has no exclusive create, so two runs that start at the same "
            "moment could both write to it.",
            warning=True,
        )
    output.remove_uncommitted(spared=uploading)
    for folder in ("records", "checkpoints", logs_path(attempt - 1)):
        output.remove_scraps(folder)
    output.set_aside(first)
    for damage in output.damaged:
        journal.notice(f"passed over: {damage}", warning=True)
    signature = history.last_result.signature if history.last_result else ""
    return Claimed(attempt, claim.started_at, first, history.commits, signature, history.rewinds)


def history_once_free(
    output: Output,
    fresh_token: str | None,
    place: str,
    journal: Journal,
    stop: threading.Event,
    continuation: Continuation | None = None,
) -> History:
    """Read the history once its last attempt is known to be over.

    A rival may have waited out the same dead attempt, and then its own is the one to check.
    """
    history = read_history(output, fresh_token, continuation)
    while _wait_until_free(output, history, place, journal, stop):
        checked, history = history.last_attempt, read_history(output, fresh_token, continuation)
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
