"""Who may write to `output`, and whether a job may go on from what is there."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass

from nodestage.errors import NodestageError, Stopped
from nodestage.node.journal import Journal
from nodestage.output.folder import Output
from nodestage.output.records import Claim
from nodestage.protocol.checkpoints import Commit
from nodestage.protocol.codec import Json, decode
from nodestage.protocol.job import Training

BEAT_S = 5.0
# An attempt started from elsewhere counts as dead when its beat has stood still this long.
_DEAD_AFTER_S = 30.0
_SURELY_DEAD_AFTER_S = 3600.0
_CHOOSE_SAMPLES = ("train_path", "train_labels", "image_key", "label_key", "label_offset")


@dataclass(frozen=True)
class History:
    """What `output` holds for a job, with anything before a fresh start left out."""

    last_attempt: int | None
    last_claim: Json | None
    last_result: Json | None
    first_attempt: int  # of the job as it now stands
    fresh_token: str | None
    commits: list[Commit]
    next_attempt: int


def read_history(output: Output, fresh_token: str | None) -> History:
    """A token asks for a fresh start once: a retry that brings the same one resumes."""
    next_attempt = output.next_attempt()
    last = max(output.attempts(), default=None)
    claim = output.record(last, "claim") if last else None
    result = output.record(last, "result") if last else None
    known_token = claim["fresh_token"] if claim else None
    first = claim["first_attempt"] if claim else 1
    if fresh_token and fresh_token != known_token:
        first = next_attempt
    commits = output.commits(since_attempt=first)
    return History(last, claim, result, first, fresh_token or known_token, commits, next_attempt)


def identity_of(training: Training, digests: dict[str, str] | None) -> Json:
    """What a checkpoint depends on. Data is known by its content, so a source may move."""
    recipe = training.recipe
    identity: Json = {"model": recipe and recipe["model"], "command": training.command}
    if recipe:  # None where the job gives none of them, as in records from before they existed
        chosen = {key: recipe[key] for key in _CHOOSE_SAMPLES if recipe.get(key)}
        identity["training split"] = chosen or None
    if digests is not None:
        identity["dataset"] = digests[recipe["dataset"]] if recipe else digests
    return identity


def refuse_changes(output: Output, history: History, identity: Json) -> None:
    if not history.commits:
        return
    before = history.commits[-1].identity
    for what, now in identity.items():
        if before.get(what) != now:
            detail = "" if what == "dataset" else f" ({before.get(what)!r}, now {now!r})"
            raise NodestageError(
                f"{output.store.url} holds checkpoints made with another {what}{detail}. "
                "Choose another `output`, or start over with --fresh, which keeps them aside."
            )


def finished_result(history: History, training: Training, same: Json) -> Json | None:
    """The last attempt's result, if it already is all that this job asks for."""
    result = history.last_result
    if not result or result["status"] != "completed":
        return None
    if history.first_attempt == history.next_attempt:
        return None
    if any(result["identity"].get(what) != now for what, now in same.items()):
        return None
    if training.recipe and not 0 < training.recipe["epochs"] <= result["epochs"]:
        return None
    return result if history.commits else {**result, "checkpoint": None}


def claim_attempt(output: Output, history: History, owner: Json, journal: Journal) -> int:
    """Take the next attempt's number. Of several rivals, one succeeds."""
    claim = {
        **owner,
        "first_attempt": history.first_attempt,
        "fresh_token": history.fresh_token,
        "started_at": time.time(),
    }
    if not output.create_claim(history.next_attempt, decode(Claim, claim)):
        raise _taken(output, "that has just started")
    if not output.store.exclusive:
        journal.notice(
            f"{output.store.url} has no exclusive create, so two runs that start at the same "
            "moment could both write to it.",
            warning=True,
        )
    return history.next_attempt


def history_once_free(
    output: Output, fresh_token: str | None, place: str, journal: Journal, stop: threading.Event
) -> History:
    """A rival may have waited out the same dead attempt, and then its own is the one to check."""
    history = read_history(output, fresh_token)
    while _wait_until_free(output, history, place, journal, stop):
        checked, history = history.last_attempt, read_history(output, fresh_token)
        if history.last_attempt == checked:
            break
    return history


def _wait_until_free(
    output: Output, history: History, place: str, journal: Journal, stop: threading.Event
) -> bool:
    """Refuse if the last attempt lives on elsewhere. True if it took a wait to find out.

    An attempt from this same place is dead: a back end runs one allocation per name.
    """
    attempt, claim = history.last_attempt, history.last_claim
    if not attempt or not claim or history.last_result or claim["place"] == place:
        return False
    beat = output.record(attempt, "alive")
    if time.time() - (beat["at"] if beat else claim["started_at"]) > _SURELY_DEAD_AFTER_S:
        return False
    journal.notice(f"checking whether attempt {attempt}, started on {claim['host']}, still lives")
    deadline = time.monotonic() + _DEAD_AFTER_S
    while time.monotonic() < deadline and not output.record(attempt, "result"):
        if stop.wait(1):
            raise Stopped("Stopped on request.")
        if output.record(attempt, "alive") != beat:
            raise _taken(output, f"on {claim['host']}")
    return True


def _taken(output: Output, which: str) -> NodestageError:
    return NodestageError(
        f"{output.store.url} is being written by another run {which}. "
        "Wait for it or stop it, or choose another `output`."
    )
