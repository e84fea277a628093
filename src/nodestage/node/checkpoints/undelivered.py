"""Delivering what an earlier attempt left on this node because `output` was out of reach.

undelivered/JOB/ID/NAME         this node's files of a checkpoint
                .ID.json        its whole commit record, and which of the files are this node's
                .logs-ATTEMPT/  logs that were not saved to their end

Nodes need not be up together: each uploads its own files, and whichever then finds all of them
there commits. A node keeps its copy until it has seen that.
"""

from __future__ import annotations

import json
import posixpath
from pathlib import Path

from nodestage.errors import NodestageError, TransientError, explain
from nodestage.node.checkpoints import claim
from nodestage.node.checkpoints.queue import surplus
from nodestage.node.transfer.tree import inside_path
from nodestage.output.folder import (
    ANSWER_S,
    Output,
    checkpoint_path,
    crc32_of,
    upload_limit_s,
)
from nodestage.protocol.checkpoints import Commit
from nodestage.protocol.codec import Json, decode, digest, require_version
from nodestage.stores import WritableStore
from nodestage.stores.base import retrying
from nodestage.system.files import remove_tree, write_json
from nodestage.system.parallel import within

FORMAT = 1


def job_key(store: WritableStore) -> str:
    return digest(within(ANSWER_S, lambda: store.identity, store.url))  # a path is resolved


def note_of(snapshot: Path) -> Path:
    return snapshot.with_name(f".{snapshot.name}.json")


def write_note(snapshot: Path, commit: Json, own: list[str], keep: int | None) -> None:
    write_json(note_of(snapshot), {"version": FORMAT, "commit": commit, "own": own, "keep": keep})


def deliver(folder: Path, output: Output) -> Json:
    """Returns the URLs now `delivered`, the paths that are `kept` with why, and any `outage`."""
    delivered, kept, outage = [], {}, ""
    for path in [*sorted(folder.glob("[!.]*"), reverse=True), *folder.glob(".logs-*")]:
        try:
            if outage:
                raise TransientError(outage)
            if path.name.startswith("."):
                _send_logs(path, output)
            else:
                delivered.append(_Parcel(path, output).send())
                note_of(path).unlink()
            remove_tree(path)
        except Exception as caught:
            error = explain(caught, "it cannot be read")
            kept[str(path)] = str(error)
            outage = str(error) if isinstance(error, TransientError) else outage
    return {"delivered": delivered, "kept": kept, "outage": outage}


def _send_logs(logs: Path, output: Output) -> None:
    attempt = logs.name.removeprefix(".logs-")
    place = _place(output, int(attempt))
    for log in logs.iterdir():
        _put(output.store, f"{place}logs/{attempt}/{log.name}", log)


def _place(output: Output, attempt: int) -> str:
    """What dates from before a fresh start goes where that set the rest aside."""
    last = max(output.attempts(), default=None)
    record = output.record(last, "claim") if last else None
    first = record["first_attempt"] if record else 1
    return f"earlier/before-{first:04d}/" if attempt < first else ""


def _put(store: WritableStore, path: str, content: Path) -> None:
    limit_s = upload_limit_s(content.stat().st_size)
    within(limit_s, lambda: retrying(lambda: store.put(path, content)), store.url)


class _Parcel:
    def __init__(self, snapshot: Path, output: Output) -> None:
        if not note_of(snapshot).exists():
            raise NodestageError(
                "it is not known what other nodes hold of it. Copy it by hand if you need it; "
                "it goes when the job completes here."
            )
        note = json.loads(note_of(snapshot).read_text())
        require_version(note["version"], FORMAT, str(note_of(snapshot)))
        self._snapshot = snapshot
        self._note = note
        self._output = output
        self._commit = decode(Commit, note["commit"])
        self._place = _place(output, self._commit.attempt)
        self._files = {self._path(file.path): file.path for file in self._commit.files}
        self._folders = set(map(posixpath.dirname, self._files))

    def _path(self, path: str) -> str:
        return self._place + checkpoint_path(self._commit.id, path)

    def _missing(self) -> set[str]:
        paths = dict(self._files)
        for folder in self._folders:
            for name in self._output.names(folder):
                paths.pop(f"{folder}/{name}", None)
        return set(paths.values())

    def send(self) -> str:
        """Returns its URL, once it is committed."""
        unsent = set(self._note["own"])
        if self._output.store.atomic:  # elsewhere, a file that is there may be half of one
            unsent &= self._missing()
        for file in self._commit.files:
            local = self._snapshot / inside_path(file.path)
            if file.path in unsent:
                if not local.is_file() or crc32_of(local) != file.crc32:
                    raise NodestageError(f"{file.path} is damaged on this disk.")
                _put(self._output.store, self._path(file.path), local)
        if not self._missing():
            self._output.commit(self._commit, self._place)
        # Asked again, because an attempt that starts now removes what is not committed.
        if self._missing():
            nodes = ", ".join(self._commit.nodes)
            raise NodestageError(f"it is not whole until each of {nodes} has delivered its share.")
        for folder in self._folders:
            self._output.remove_scraps(folder, spared=self._files)
        self._prune()
        return self._output.store.url_of(self._path(self._commit.name))

    def _prune(self) -> None:
        """Never under a later attempt, which may be resuming from what would go."""
        history = claim.read_history(self._output, None)
        if history.last_attempt == self._commit.attempt:
            for commit in surplus(history.commits, self._note["keep"]):
                self._output.remove_checkpoint(commit.id)
