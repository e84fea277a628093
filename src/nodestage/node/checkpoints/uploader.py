"""A node's part in saving checkpoints: snapshots on its own disk, uploaded in the background."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nodestage.errors import NodestageError, TransientError, explain
from nodestage.node.checkpoints.scanner import CheckpointScanner, linked_folders, stamps_of
from nodestage.node.checkpoints.undelivered import note_of, write_note
from nodestage.node.journal import Journal
from nodestage.output.folder import Output, checkpoint_path, crc32_of
from nodestage.protocol.checkpoints import (
    CheckpointOrder,
    Snapshot,
    SnapshotFile,
    SnapshotStatus,
    UploadError,
)
from nodestage.protocol.codec import digest
from nodestage.stores.base import back_off, retrying
from nodestage.system.deadline import Deadline
from nodestage.system.files import remove_tree
from nodestage.system.units import format_size

_UPLOADS_AT_ONCE = 4
_TICK_S = 0.05


class Uploader:
    """Follows the coordinator's checkpoint orders, and says how far each snapshot has come."""

    def __init__(
        self,
        folder: Path,
        scanner: CheckpointScanner,
        output: Output,
        journal: Journal,
        move: bool,
    ) -> None:
        """With `move`, a snapshot takes the candidate's files away and needs no copy."""
        self.writers_ended = False
        self._folder = folder
        self._scanner = scanner
        self._output = output
        self._journal = journal
        self._move = move
        self._orders: dict[str, CheckpointOrder] = {}  # these three are by checkpoint id
        self._snapshots: dict[str, Snapshot] = {}
        self._own: dict[str, list[str]] = {}  # the files that this node uploads
        self._uploaded: set[tuple[str, str]] = set()
        self._errors: dict[str, UploadError] = {}  # by kind of work
        self._under_way: dict[str, Deadline] = {}  # by path in `output`
        self._closed = threading.Event()
        folder.mkdir(parents=True, exist_ok=True)
        self._snapshot_thread = self._repeat("take a snapshot of", self._snapshot_next)
        self._repeat("upload", self._upload_next)

    def follow(self, orders: list[CheckpointOrder]) -> None:
        self._orders = {order.id: order for order in orders}

    @property
    def snapshots(self) -> dict[str, Snapshot]:
        return self._snapshots.copy()

    @property
    def error(self) -> UploadError | None:
        if late := [path for path, limit in self._under_way.copy().items() if limit.expired]:
            url = self._output.store.url_of(late[0])
            return UploadError(f"The upload of {url} does not end.", transient=True)
        return next(iter(self._errors.copy().values()), None)

    def close(self) -> list[Path]:
        """Stop, and return the snapshots that are not committed. They stay on the disk."""
        self._closed.set()
        self._snapshot_thread.join(self._output.timing.save_s)
        self._drop_unwanted()
        found = self._snapshots.items()
        return [
            self._folder / id_ for id_, each in found if each.status is not SnapshotStatus.STALE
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
                        back_off(min(failures, 3))
                else:
                    failures = 0
                    self._errors.pop(verb, None)

        thread = threading.Thread(target=loop, daemon=True, name="uploader")
        thread.start()
        return thread

    def _status_of(self, id_: str) -> SnapshotStatus | None:
        return snapshot.status if (snapshot := self._snapshots.get(id_)) else None

    def _drop_unwanted(self) -> None:
        for id_ in self._snapshots.keys() - self._orders.keys():
            self._snapshots.pop(id_, None)
            note_of(self._folder / id_).unlink(missing_ok=True)
            remove_tree(self._folder / id_)

    def _snapshot_next(self) -> None:
        self._drop_unwanted()
        for id_, order in self._orders.items():
            if order.note and self._status_of(id_) is SnapshotStatus.TAKEN:
                self._own[id_] = order.note.own
                with contextlib.suppress(OSError):  # a full disk must not hold up the upload
                    write_note(self._folder / id_, order.note)
                self._snapshots[id_] = Snapshot(SnapshotStatus.NOTED)
        for id_, order in self._orders.items():
            if id_ not in self._snapshots:
                self._snapshots[id_] = self._snapshot(order)
                return

    def _snapshot(self, order: CheckpointOrder) -> Snapshot:
        """Make a private copy, as a script may rewrite or delete its own during a slow upload."""
        source, name = self._scanner.folder, order.name
        stamps = stamps_of(source, name)
        aside = self._folder.parent.with_name("snapshot")
        remove_tree(aside)
        if not self._may_link:
            self._require_space(name, sum(stamp.size for stamp in stamps.values()))
        try:
            for path in stamps:
                (aside / path).parent.mkdir(parents=True, exist_ok=True)
                self._duplicate(source / path, aside / path)
        except FileNotFoundError:
            stamps = {}
        except OSError:
            remove_tree(aside)
            raise
        if not digest(stamps) == digest(stamps_of(source, name)) == order.signature:
            remove_tree(aside)
            return Snapshot(SnapshotStatus.STALE)
        for path in linked_folders(source, name):
            self._journal.notice(f"{path} is a link to a folder, and is not saved", warning=True)
        restored = self._scanner.restored
        files = [
            SnapshotFile(path, stamp.size, crc32_of(aside / path), restored.get(path) == stamp)
            for path, stamp in stamps.items()
        ]
        aside.rename(self._folder / order.id)
        if self._move:
            remove_tree(source / name)
        return Snapshot(SnapshotStatus.TAKEN, files)

    @property
    def _may_link(self) -> bool:
        return self._move or self.writers_ended

    def _require_space(self, name: str, size_bytes: int) -> None:
        """Refuse a copy that would fill the disk, and so fail the script's next write too."""
        if size_bytes > (free_bytes := shutil.disk_usage(self._folder).free):
            raise NodestageError(
                f"{name} cannot be uploaded until its copy has room: it needs "
                f"{format_size(size_bytes)}, and {format_size(free_bytes)} is free. Free some "
                "space on `cluster.scratch`, or lower `cluster.cache_limit`."
            )

    def _duplicate(self, source: Path, target: Path) -> None:
        if self._may_link and not source.is_symlink():
            with contextlib.suppress(OSError):  # not every file system has hard links
                os.link(source, target)
                return
        shutil.copyfile(source, target)

    def _upload_next(self) -> None:
        for id_, order in self._orders.items():
            if order.upload and self._status_of(id_) is SnapshotStatus.NOTED:
                with ThreadPoolExecutor(min(_UPLOADS_AT_ONCE, self._output.store.readers)) as pool:
                    list(pool.map(self._upload, [(id_, path) for path in self._own[id_]]))
                if not self._closed.is_set():
                    self._snapshots[id_] = Snapshot(SnapshotStatus.UPLOADED)
                return

    def _upload(self, file: tuple[str, str]) -> None:
        if file not in self._uploaded and not self._closed.is_set():
            id_, path = file
            local, remote = self._folder / id_ / path, checkpoint_path(id_, path)
            self._under_way[remote] = Deadline(self._output.transfer_limit_s(local.stat().st_size))
            try:
                retrying(lambda: self._output.store.put(remote, local))
            finally:
                del self._under_way[remote]
            self._uploaded.add(file)
