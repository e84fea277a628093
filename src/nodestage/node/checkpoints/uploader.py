"""A node's part in saving checkpoints: snapshots on its own disk, uploaded in the background."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from pathlib import Path

from nodestage.errors import TransientError, explain
from nodestage.node.checkpoints.snapshots import Snapshotter
from nodestage.node.checkpoints.undelivered import note_of, write_note
from nodestage.node.journal import Journal
from nodestage.output.folder import Output, checkpoint_path
from nodestage.protocol.checkpoints import (
    CheckpointOrder,
    Snapshot,
    SnapshotStatus,
    UndeliveredNote,
    UploadError,
)
from nodestage.stores import transfers
from nodestage.stores.retries import back_off
from nodestage.stores.workers import run_all
from nodestage.system.deadline import Deadline
from nodestage.system.files import remove_tree

_TICK_S = 0.05


class Uploader:
    """Follows the coordinator's checkpoint orders, and says how far each snapshot has come."""

    def __init__(
        self, folder: Path, snapshotter: Snapshotter, output: Output, journal: Journal
    ) -> None:
        self._folder = folder
        self._snapshotter = snapshotter
        self._output = output
        self._journal = journal
        self._orders: dict[str, CheckpointOrder] = {}  # these four are by key
        self._snapshots: dict[str, Snapshot] = {}
        self._notes: dict[str, UndeliveredNote] = {}
        self._uploaded: dict[str, set[str]] = {}
        self._errors: dict[str, UploadError] = {}  # by kind of work
        self._under_way: dict[str, int] = {}  # sizes, by path in `output`
        self._since_upload = Deadline()  # since one began or ended
        self._closed = threading.Event()
        folder.mkdir(parents=True, exist_ok=True)
        self._snapshot_thread = self._repeat("take a snapshot of", self._snapshot_next)
        self._repeat("upload", self._upload_next)

    def follow(self, orders: list[CheckpointOrder]) -> None:
        self._orders = {order.key: order for order in orders}

    @property
    def snapshots(self) -> dict[str, Snapshot]:
        return self._snapshots.copy()

    @property
    def error(self) -> UploadError | None:
        under_way = self._under_way.copy()  # they share the link
        limit_s = self._output.transfer_limit_s(sum(under_way.values()))
        if under_way and self._since_upload.elapsed_s > limit_s:
            url = self._output.store.url_of(next(iter(under_way)))
            return UploadError(f"The upload of {url} does not end.", transient=True)
        return next(iter(self._errors.copy().values()), None)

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
        for key in self._snapshots.keys() - self._orders.keys():
            for table in (self._snapshots, self._notes, self._uploaded):
                table.pop(key, None)
            note_of(self._folder / key).unlink(missing_ok=True)
            remove_tree(self._folder / key)

    def _snapshot_next(self) -> None:
        self._drop_unwanted()
        for key, order in self._orders.items():
            if order.note and self._status_of(key) is SnapshotStatus.TAKEN:
                self._notes[key], self._uploaded[key] = order.note, set()
                with contextlib.suppress(OSError):  # a full disk must not hold up the upload
                    write_note(self._folder / key, order.note)
                self._snapshots[key] = Snapshot(SnapshotStatus.NOTED)
        for key, order in self._orders.items():
            if order.plan and key not in self._snapshots:
                self._snapshots[key] = self._snapshotter.take(order.plan, self._folder / key)
                return

    def _upload_next(self) -> None:
        for key, order in self._orders.items():
            if order.upload and self._status_of(key) is SnapshotStatus.NOTED:
                note, done = self._notes[key], self._uploaded[key]
                upload = functools.partial(self._upload, key, note.commit.id, done)
                jobs = [functools.partial(upload, path) for path in note.own if path not in done]
                run_all(self._output.store.concurrency, jobs)
                if not self._closed.is_set():
                    self._snapshots[key] = Snapshot(SnapshotStatus.UPLOADED)
                return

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
