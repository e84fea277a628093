"""A node's side of the drain: snapshots on its own disk, uploaded in the background."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nodestage.errors import NodestageError, TransientError, explain
from nodestage.node.checkpoints.scanner import CheckpointScanner, linked_folders, stamps_of
from nodestage.node.checkpoints.undelivered import note_of, write_note
from nodestage.node.journal import Journal
from nodestage.output.folder import checkpoint_path, crc32_of, upload_limit_s
from nodestage.protocol.codec import Json, digest
from nodestage.stores import WritableStore
from nodestage.stores.base import back_off, retrying
from nodestage.system.files import remove_tree
from nodestage.system.units import format_size

_UPLOADS_AT_ONCE = 4
_CLOSE_S = 120.0


class Uploader:
    """Follows the lead's list of wanted checkpoints, and reports this node's share of each."""

    def __init__(
        self,
        folder: Path,
        watcher: CheckpointScanner,
        store: WritableStore,
        journal: Journal,
        move: bool,
    ) -> None:
        self.writers_ended = False
        self._folder = folder
        self._watcher = watcher
        self._store = store
        self._journal = journal
        self._move = move  # the built-in trainer never looks at a checkpoint again
        self._wanted: dict[str, Json] = {}
        self._shares: dict[str, Json] = {}
        self._own: dict[str, list[str]] = {}  # the files that this node uploads
        self._sent: set[tuple[str, str]] = set()
        self._trouble: dict[str, Json] = {}
        self._due_at: dict[str, float] = {}  # for each upload under way
        self._closed = threading.Event()
        folder.mkdir(parents=True, exist_ok=True)
        self._snapshots = self._repeat("take a snapshot of", self._snapshot_next)
        self._repeat("upload", self._upload_next)

    def follow(self, wanted: list[Json]) -> None:
        self._wanted = {each["id"]: each for each in wanted}

    def report(self) -> Json:
        trouble = next(iter(self._trouble.copy().values()), None)
        if late := [path for path, at in self._due_at.copy().items() if time.monotonic() > at]:
            message = f"The upload of {self._store.url_of(late[0])} does not end."
            trouble = {"message": message, "transient": True}
        return {"shares": self._shares.copy(), "trouble": trouble}

    def close(self) -> list[Path]:
        """Stop, and return the snapshots that are still wanted. They stay on the disk."""
        self._closed.set()
        self._snapshots.join(_CLOSE_S)
        self._drop_unwanted()
        return [self._folder / id_ for id_, share in self._shares.items() if not share.get("stale")]

    def _repeat(self, verb: str, work: Callable[[], None]) -> threading.Thread:
        """Never gives up: training goes on while `output` is down. The lead decides when to."""

        def loop() -> None:
            failures = 0
            while not self._closed.wait(0.05):
                try:
                    work()
                except Exception as caught:
                    error = explain(caught, f"Cannot {verb} a checkpoint")
                    if not failures:
                        self._journal.notice(f"{error} (trying again)", warning=True)
                    passing = isinstance(error, TransientError)
                    message = self._journal.scrubber.text(str(error))
                    self._trouble[verb] = {"message": message, "transient": passing}
                    failures += 1
                    if not self._closed.is_set():
                        back_off(min(failures, 3))
                else:
                    failures = 0
                    self._trouble.pop(verb, None)

        thread = threading.Thread(target=loop, daemon=True, name="outbox")
        thread.start()
        return thread

    def _drop_unwanted(self) -> None:
        for id_ in self._shares.keys() - self._wanted.keys():
            self._shares.pop(id_, None)
            note_of(self._folder / id_).unlink(missing_ok=True)
            remove_tree(self._folder / id_)

    def _snapshot_next(self) -> None:
        self._drop_unwanted()
        for id_, wanted in self._wanted.items():
            share = self._shares.get(id_, {})
            if "note" in wanted and "files" in share and not share.get("noted"):
                self._own[id_] = wanted["note"]["own"]
                with contextlib.suppress(OSError):  # a full disk must not hold up the upload
                    write_note(self._folder / id_, **wanted["note"])
                self._shares[id_] = {"noted": True}
        for id_, wanted in self._wanted.items():
            if id_ not in self._shares:
                self._shares[id_] = self._snapshot(wanted)
                return

    def _snapshot(self, wanted: Json) -> Json:
        """A private copy, since a script may rewrite or delete its own during a slow upload."""
        source, name = self._watcher.folder, wanted["name"]
        stamps = stamps_of(source, name)
        aside = self._folder.parent.with_name("snapshot")
        remove_tree(aside)
        if not self._may_link:
            self._require_room(name, sum(stamp[0] for stamp in stamps.values()))
        try:
            for path in stamps:
                (aside / path).parent.mkdir(parents=True, exist_ok=True)
                self._duplicate(source / path, aside / path)
        except FileNotFoundError:
            stamps = {}
        except OSError:
            remove_tree(aside)
            raise
        if not digest(stamps) == digest(stamps_of(source, name)) == wanted["signature"]:
            remove_tree(aside)
            return {"stale": True}
        for path in linked_folders(source, name):
            self._journal.notice(f"{path} is a link to a folder, and is not saved", warning=True)
        files = [
            {
                "path": path,
                "size": stamp[0],
                "crc32": crc32_of(aside / path),
                "restored": self._watcher.restored.get(path) == stamp,
            }
            for path, stamp in stamps.items()
        ]
        aside.rename(self._folder / wanted["id"])
        if self._move:
            remove_tree(source / name)
        return {"files": files}

    @property
    def _may_link(self) -> bool:
        return self._move or self.writers_ended

    def _require_room(self, name: str, size_bytes: int) -> None:
        """A copy that fills the disk would fail the script's next write too."""
        if size_bytes > (free_bytes := shutil.disk_usage(self._folder).free):
            raise NodestageError(
                f"{name} cannot be sent until its copy has room: it needs "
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
        for id_, wanted in self._wanted.items():
            share = self._shares.get(id_, {})
            if wanted["send"] and share.get("noted") and not share.get("uploaded"):
                with ThreadPoolExecutor(min(_UPLOADS_AT_ONCE, self._store.readers)) as pool:
                    list(pool.map(self._upload, [(id_, path) for path in self._own[id_]]))
                if not self._closed.is_set():
                    self._shares[id_] = {**share, "uploaded": True}
                return

    def _upload(self, file: tuple[str, str]) -> None:
        if file not in self._sent and not self._closed.is_set():
            id_, path = file
            local, remote = self._folder / id_ / path, checkpoint_path(id_, path)
            self._due_at[remote] = time.monotonic() + upload_limit_s(local.stat().st_size)
            try:
                retrying(lambda: self._store.put(remote, local))
            finally:
                del self._due_at[remote]
            self._sent.add(file)
