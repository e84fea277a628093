"""A node's part in saving checkpoints: snapshots on its own disk, uploaded in the background."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from nodestage.errors import TransientError, explain
from nodestage.node.checkpoints.local_copies import LocalCopies
from nodestage.node.checkpoints.replicas import Replicas
from nodestage.node.checkpoints.snapshots import Snapshotter
from nodestage.node.checkpoints.undelivered import note_of, write_note
from nodestage.node.journal import Journal
from nodestage.output.folder import Output, checkpoint_path
from nodestage.protocol.checkpoints import (
    CommitFile,
    FolderOrder,
    Snapshot,
    SnapshotStatus,
    UndeliveredNote,
    UploadError,
)
from nodestage.stores import transfers
from nodestage.stores.retries import back_off
from nodestage.stores.workers import run_all
from nodestage.system.checksums import crc32_of
from nodestage.system.deadline import Deadline
from nodestage.system.files import remove_tree

_TICK_S = 0.05
_REPLICATE = "hold a replica of"


@dataclass
class _Work:
    """What is to be done with a snapshot that has its note."""

    note: UndeliveredNote
    replicas: dict[str, list[CommitFile]]  # by node; emptied once they are all here
    tried_replicas: bool = False
    uploaded: set[str] = field(default_factory=set)


class Uploader:
    """Follows the coordinators' checkpoint orders, and says how far each snapshot has come.

    It outlives an attempt, so a restart in place interrupts no upload.
    """

    def __init__(
        self,
        folder: Path,
        output: Output,
        journal: Journal,
        copies: LocalCopies,
        replicas: Replicas | None = None,
    ) -> None:
        self.snapshotter: Snapshotter | None = None  # the present attempt's
        self._folder = folder
        self._output = output
        self._journal = journal
        self._copies = copies
        self._replicas = replicas
        self._order = FolderOrder()
        self._kept: list[str] | None = None  # as last carried out
        self._snapshots: dict[str, Snapshot] = {}  # these two are by key
        self._work: dict[str, _Work] = {}
        self._errors: dict[str, UploadError] = {}  # by kind of work
        self._under_way: dict[str, int] = {}  # sizes, by path in `output`
        self._since_upload = Deadline()  # since one began or ended
        self._closed = threading.Event()
        folder.mkdir(parents=True, exist_ok=True)
        self._snapshot_thread = self._repeat("take a snapshot of", self._snapshot_next)
        self._repeat("upload", self._upload_next)
        self._repeat(_REPLICATE, self._replicate_next)

    def follow(self, order: FolderOrder) -> None:
        self._order = order

    @property
    def snapshots(self) -> dict[str, Snapshot]:
        found, work = self._snapshots.copy(), self._work.copy()
        lacking = (key for key in found.keys() & work.keys() if work[key].replicas)
        return found | {key: replace(found[key], lacks_replicas=True) for key in lacking}

    @property
    def error(self) -> UploadError | None:
        under_way = self._under_way.copy()  # they share the link
        limit_s = self._output.transfer_limit_s(sum(under_way.values()))
        if under_way and self._since_upload.elapsed_s > limit_s:
            url = self._output.store.url_of(next(iter(under_way)))
            return UploadError(f"The upload of {url} does not end.", transient=True)
        errors = self._errors.copy()  # a lack of replicas holds up no upload
        return next((errors[verb] for verb in errors if verb != _REPLICATE), None)

    def close(self) -> list[Path]:
        """Stop, and return the snapshots that are not committed. They stay on the disk."""
        self._closed.set()
        self._snapshot_thread.join(self._output.timing.save_s)
        self._drop_unwanted()
        found = self._snapshots.items()
        return [
            self._folder / key for key, each in found if each.status is not SnapshotStatus.STALE
        ]

    def _repeat(self, verb: str, work: Callable[[], None]) -> threading.Thread:
        """Do `work` over and over, whatever fails. Only the coordinator gives up on `output`."""

        def loop() -> None:
            failures = 0
            while not self._closed.wait(_TICK_S):
                try:
                    work()
                except Exception as caught:
                    error = explain(caught, f"Cannot {verb} a checkpoint")
                    if not failures:
                        self._journal.notice(f"{error} (trying again)", warning=True)
                    # Only this node knows the secrets in its own environment.
                    message = self._journal.scrubber.text(str(error))
                    self._errors[verb] = UploadError(message, isinstance(error, TransientError))
                    failures += 1
                    if not self._closed.is_set():
                        back_off(min(failures + 1, 4))
                else:
                    failures = 0
                    self._errors.pop(verb, None)

        thread = threading.Thread(target=loop, daemon=True, name="uploader")
        thread.start()
        return thread

    def _status_of(self, key: str) -> SnapshotStatus | None:
        return snapshot.status if (snapshot := self._snapshots.get(key)) else None

    def _drop_unwanted(self) -> None:
        order = self._order
        for key in self._snapshots.keys() - {each.key for each in order.checkpoints}:
            del self._snapshots[key]
            if (work := self._work.pop(key, None)) and work.note.commit.id in (order.kept or ()):
                self._copies.keep(work.note.commit.id, self._folder / key)
            note_of(self._folder / key).unlink(missing_ok=True)
            remove_tree(self._folder / key)
        if order.kept is not None and order.kept != self._kept:
            self._kept = order.kept
            self._copies.keep_only(order.kept)

    def _snapshot_next(self) -> None:
        self._drop_unwanted()
        orders = self._order.checkpoints
        for order in orders:
            if order.note and self._status_of(key := order.key) is SnapshotStatus.TAKEN:
                self._work[key] = _Work(order.note, order.replicas)
                with contextlib.suppress(OSError):  # a full disk must not hold up the upload
                    write_note(self._folder / key, order.note)
                self._snapshots[key] = Snapshot(SnapshotStatus.NOTED)
        for order in orders:
            if order.plan and self.snapshotter and (key := order.key) not in self._snapshots:
                self._snapshots[key] = self.snapshotter.take(order.plan, self._folder / key)
                return

    def _replicate_next(self) -> None:
        """Get the replicas that an upload waits for, and otherwise the oldest checkpoint's."""
        tried = {key for key, work in self._work.copy().items() if work.tried_replicas}
        for order in sorted(self._order.checkpoints, key=lambda e: (e.key in tried, not e.upload)):
            if self._replicas and (work := self._work.get(order.key)) and work.replicas:
                folder = self._folder / order.key
                try:
                    self._replicas.fetch(work.note.commit.id, work.replicas, folder, self._closed)
                    work.replicas = {}
                except Exception:
                    if order.key in self._work and not self._closed.is_set():
                        raise
                finally:
                    work.tried_replicas = True
                    if order.key not in self._work:  # it was dropped meanwhile
                        remove_tree(folder)
                return

    def _upload_next(self) -> None:
        for order in self._order.checkpoints:
            if order.upload and self._status_of(key := order.key) is SnapshotStatus.NOTED:
                work = self._work[key]
                if work.replicas and not work.tried_replicas:
                    return
                paths = [path for path in work.note.own if path not in work.uploaded]
                if order.verify and not self._is_sound(key, work.note, set(paths)):
                    self._snapshots[key] = Snapshot(SnapshotStatus.STALE)
                    return
                upload = functools.partial(self._upload, key, work.note.commit.id, work.uploaded)
                run_all(
                    self._output.store.concurrency,
                    [functools.partial(upload, path) for path in paths],
                )
                if not self._closed.is_set():
                    self._snapshots[key] = Snapshot(SnapshotStatus.UPLOADED)
                return

    def _is_sound(self, key: str, note: UndeliveredNote, paths: set[str]) -> bool:
        """Check these files of a snapshot, and mend from a replica any that is damaged."""
        for file in (file for file in note.commit.files if file.path in paths):
            local = self._folder / key / file.path
            if local.is_file() and crc32_of(local) == file.crc32:
                continue
            mended = self._replicas and self._replicas.mend(
                note.commit.id, file, local, self._closed
            )
            then = "a replica takes its place" if mended else "it is not uploaded"
            self._journal.notice(f"the copy of {file.path} is damaged, so {then}", warning=True)
            if not mended:
                return False
        return True

    def _upload(self, key: str, commit_id: str, done: set[str], path: str) -> None:
        if not self._closed.is_set():
            local, remote = self._folder / key / path, checkpoint_path(commit_id, path)
            self._under_way[remote] = local.stat().st_size
            self._since_upload.restart()
            try:
                transfers.upload(self._output.store, remote, local)
            finally:
                self._since_upload.restart()
                del self._under_way[remote]
            done.add(path)
