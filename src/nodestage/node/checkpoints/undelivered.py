"""Delivering what an earlier attempt left on this node because `output` was out of reach.

undelivered/JOB/ID/NAME         this node's files of a checkpoint
                .ID.json        its whole commit record, and which of the files are this node's
                .logs-ATTEMPT/  logs that were not uploaded to their end
                .logs-ATTEMPT.files/  the same, of the script's own logs and results

Nodes need not be up together: each uploads its own files, and whichever then finds all of them
there commits. A node keeps its copy until it has seen that.
"""

from __future__ import annotations

import json
import posixpath
from dataclasses import replace
from pathlib import Path

from nodestage.errors import NodestageError, TransientError, explain
from nodestage.node.checkpoints import claim
from nodestage.node.checkpoints.local_copies import LocalCopies
from nodestage.node.transfer.tree import inside_path
from nodestage.output import catalog
from nodestage.output.folder import (
    FILES,
    Output,
    checkpoint_path,
    earlier_path,
    logs_path,
)
from nodestage.protocol.checkpoints import UndeliveredNote
from nodestage.protocol.codec import decode, digest, encode, require_version
from nodestage.protocol.replies import Delivery
from nodestage.stores import segments
from nodestage.system.checksums import crc32_of
from nodestage.system.files import remove_tree, write_json
from nodestage.system.parallel import within
from nodestage.system.redaction import Scrubber

FORMAT = 2
FILES_SUFFIX = ".files"


def job_key(output: Output) -> str:
    """Return the name of a job's folder on the nodes. It may ask the disk, to resolve a path."""
    return digest(within(output.timing.call_s, lambda: output.store.identity, output.store.url))


def note_of(snapshot: Path) -> Path:
    return snapshot.with_name(f".{snapshot.name}.json")


def write_note(snapshot: Path, note: UndeliveredNote) -> None:
    write_json(note_of(snapshot), {"version": FORMAT, **encode(note)})


def _read_note(snapshot: Path) -> UndeliveredNote:
    if not note_of(snapshot).exists():
        raise NodestageError(
            "it is not known what other nodes hold of it. Copy it by hand if you need it; "
            "it goes when the job completes here."
        )
    record = json.loads(note_of(snapshot).read_text())
    if record["version"] == 1:
        note = decode(UndeliveredNote, record)
        return replace(note, commit=catalog.upgraded(note.commit))
    require_version(record["version"], FORMAT, str(note_of(snapshot)))
    return decode(UndeliveredNote, record)


def deliver(
    folder: Path,
    output: Output,
    scrubber: Scrubber,
    copies: LocalCopies | None = None,
    *,
    replicas: bool = False,
) -> Delivery:
    """Upload the checkpoints, newest first, and then the logs. Once stored, each is only a copy.

    With `replicas`, this node also uploads the other nodes' files that it has.
    """
    delivered, kept, outage = [], {}, ""
    for path in [*sorted(folder.glob("[!.]*"), reverse=True), *folder.glob(".logs-*")]:
        try:
            if outage:
                raise TransientError(outage)
            if path.name.startswith("."):
                _deliver_logs(path, output)
            else:
                delivered.append(_LeftSnapshot(path, output).deliver(replicas))
                if copies:
                    copies.keep(path.name.partition(".")[0], path)
                note_of(path).unlink()
            remove_tree(path)
        except Exception as caught:
            error = explain(caught, "it cannot be read")
            why = kept[str(path)] = scrubber.text(str(error))
            outage = why if isinstance(error, TransientError) else outage
    return Delivery(delivered, kept, outage)


def _deliver_logs(logs: Path, output: Output) -> None:
    attempt = int(logs.name.removeprefix(".logs-").removesuffix(FILES_SUFFIX))
    files = [path for path in logs.rglob("*") if path.is_file()]
    if files and all(_is_newer(output, attempt, path) for path in (logs, *files)):
        raise _another_job(output)
    folder = _prefix_for(output, attempt) + logs_path(attempt)
    if logs.name.endswith(FILES_SUFFIX):  # a later attempt may have newer ones of the same names
        folder = f"{folder}/{FILES}" if output.is_superseded(attempt) else FILES
        for path in files:
            output.upload(f"{folder}/{path.relative_to(logs)}", path)
        return

    def upload_segments() -> None:
        for path in sorted(files):
            segments.put(output.store, folder, path)
        for name in {segments.whole_name(path.name) for path in files}:
            segments.join(output.store, f"{folder}/{name}", logs)

    size_bytes = sum(path.stat().st_size for path in files)
    limit_s = output.timing.stuck_s + output.transfer_limit_s(size_bytes)
    within(limit_s, upload_segments, output.store.url)


def _is_newer(output: Output, attempt: int, written: Path) -> bool:
    """Return whether the attempt of that number in `output` began after this was written."""
    found = output.claim(attempt)
    return found is not None and found.started_at > written.stat().st_mtime


def _another_job(output: Output) -> NodestageError:
    return NodestageError(
        f"it is of a job that {output.store.url} no longer holds. Copy it by hand if you need "
        "it; it goes when a job with that `output` completes here."
    )


def _prefix_for(output: Output, attempt: int) -> str:
    """Return where in `output` an attempt's files belong. A fresh start has moved older ones."""
    record = output.last_claim()
    first = record.first_attempt if record else 1
    return f"{earlier_path(first)}/" if attempt < first else ""


class _LeftSnapshot:
    """This node's files of one checkpoint that was never committed."""

    def __init__(self, folder: Path, output: Output) -> None:
        self._folder = folder
        self._note = _read_note(folder)
        self._output = output
        self._commit = self._note.commit
        self._prefix = _prefix_for(output, self._commit.attempt)
        self._files = {self._path(file.path): file.path for file in self._commit.files}
        self._folders = set(map(posixpath.dirname, self._files))

    def _path(self, path: str) -> str:
        return self._prefix + checkpoint_path(self._commit.id, path)

    def _missing(self) -> set[str]:
        paths = dict(self._files)
        for folder in self._folders:
            for name in self._output.names(folder):
                paths.pop(f"{folder}/{name}", None)
        return set(paths.values())

    def deliver(self, replicas: bool) -> str:
        """Upload this node's files, and commit if that completes it. Return its URL, or raise."""
        self._require_same_job()
        stored = self._output.read_commit(self._commit.id, self._prefix)
        url = self._output.store.url_of(self._path(self._commit.name))
        if stored and stored.revision > self._commit.revision:
            return url
        wanted = set(self._note.own)
        if replicas:
            paths = (file.path for file in self._commit.files)
            wanted |= {path for path in paths if (self._folder / inside_path(path)).exists()}
        if self._output.store.atomic:  # elsewhere, a file that is there may be half of one
            wanted &= self._missing()
        damaged = []
        for file in self._commit.files:
            local = self._folder / inside_path(file.path)
            if file.path in wanted:
                if local.is_file() and crc32_of(local) == file.crc32:
                    self._output.upload(self._path(file.path), local)
                else:
                    damaged.append(file.path)
        if damaged:
            raise NodestageError(f"{damaged[0]} is damaged on this disk.")
        if not self._missing():
            self._output.commit(self._commit, self._prefix)
        # Asked again, because an attempt that starts now removes what is not committed.
        if self._missing():
            nodes = ", ".join(self._commit.nodes)
            raise NodestageError(f"it is not whole until each of {nodes} has delivered its files.")
        for folder in self._folders:
            self._output.remove_scraps(folder, spared=self._files)
        self._prune()
        return url

    def _require_same_job(self) -> None:
        """Refuse an `output` that has been deleted since, and perhaps taken by another job."""
        if self._note.claim:
            attempt, started_at = self._note.claim
            found = self._output.claim(attempt)
            is_same = found is not None and found.started_at == started_at
        else:
            is_same = not _is_newer(self._output, self._commit.attempt, note_of(self._folder))
        if not is_same:
            raise _another_job(self._output)

    def _prune(self) -> None:
        """Remove surplus checkpoints, unless a later attempt may be resuming from one."""
        history = claim.read_history(self._output, None)
        if self._note.keep and history.last_attempt == self._commit.attempt:
            commits = self._output.commits(history.first_attempt, history.rewinds, every=True)
            for commit in catalog.surplus(commits, self._note.keep):
                self._output.remove_checkpoint(commit.id)
