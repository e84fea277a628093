"""Our own folder on a node's disk. Nothing outside it is written or removed.

nodestage-UID/datasets/     the cache
              kept/         what only speeds up a later start
              runs/RUN/     one run's code, logs and checkpoints; locked while it lives
              undelivered/  checkpoints and logs that could not be uploaded
              trash/        what is being removed
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import uuid
from collections.abc import Collection, Generator
from pathlib import Path

from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.codec import require_version
from nodestage.protocol.timing import Timing
from nodestage.system import processes
from nodestage.system.deadline import Deadline
from nodestage.system.disks import disk_of, is_allowed
from nodestage.system.files import (
    Lock,
    NoFlock,
    is_locked,
    private_folder,
    remove_tree,
    user_folder,
    write_json,
)

LEASE = "lease"
OUTBOX = "outbox"
_RESERVED, _RESERVED_FORMAT = "reserved.json", 1


def _own_folder(base: Path, allowed: Collection[str]) -> Path:
    root = user_folder(base, "nodestage")
    try:
        with Lock(root / "lock") as lock:
            lock.acquire()
    except NoFlock:
        kind = disk_of(base).filesystem
        if not is_allowed(kind, allowed):
            raise NodestageError(
                f"scratch {base} is on a file system without flock ({kind}). Point "
                "`cluster.scratch` at the node's own disk, or accept this with "
                f"`cluster.allow_filesystems: [{kind}]`."
            ) from None
        Lock.stand_in = user_folder(Path("/tmp"), "nodestage-locks") / "locks"
    # Such locks hold on this host alone, so no other may share the folder.
    return private_folder(root / f"on-{socket.gethostname()}") if Lock.stand_in else root


class Scratch:
    def __init__(
        self, path: str, allow_filesystems: Collection[str] = (), lock_s: float = Timing.lock_s
    ) -> None:
        self.lock_s = lock_s
        self._own_threads = threading.Lock()  # they queue here, and need not poll
        base = Path(path).resolve()
        try:
            if not base.is_dir():
                base.mkdir(parents=True, exist_ok=True)
                base.chmod(0o1777)  # as /tmp: other users keep their own folders beside ours
            self.root = _own_folder(base, allow_filesystems)
            self.datasets = private_folder(self.root / "datasets")
            self.kept = self.root / "kept"
            self.runs = private_folder(self.root / "runs")
            self.undelivered = private_folder(self.root / "undelivered")
            self.trash = private_folder(self.root / "trash")
        except OSError as error:
            raise NodestageError(
                f"scratch {path} cannot be used: {error}. `cluster.scratch` must be a folder "
                "that this user can write to, on a file system with room."
            ) from error

    @contextlib.contextmanager
    def locked(self) -> Generator[None]:
        """Hold the lock that whoever creates, leases or discards a folder here takes briefly."""
        limit = Deadline(self.lock_s)
        with contextlib.ExitStack() as held:
            if is_first := self._own_threads.acquire(timeout=self.lock_s):
                held.callback(self._own_threads.release)
            lock = held.enter_context(Lock(self.root / "lock"))
            if not (is_first and limit.wait_for(lock.acquire, longest_pause_s=0.01)):
                raise TransientError(
                    f"Another process has held {self.root}/lock for {self.lock_s:.0f} s. "
                    "Look for a frozen nodestage agent on this node."
                )
            yield

    def discard(self, folder: Path) -> None:
        """Take a folder out of sight in one step. `empty_trash` frees its space."""
        os.rename(folder, self.trash / uuid.uuid4().hex)

    def empty_trash(self) -> None:
        for folder in self.trash.iterdir():
            # Another agent may be removing the same folder. What both miss goes next time.
            with contextlib.suppress(OSError):
                remove_tree(folder)

    def open_run(self, names: list[str]) -> tuple[Path, Lock]:
        """Make and lock a run's folder, under the first name that no node on this disk has."""
        with self.locked():
            name = next(name for name in names if not is_locked(self.runs / name / LEASE))
            folder = private_folder(self.runs / name)
            lock = Lock(folder / LEASE)
            lock.acquire()
        return folder, lock

    def reserve_for_run(self, run: Path, size_bytes: int) -> None:
        """Keep other runs from staging into this much of the free space, while the run lives."""
        write_json(run / _RESERVED, {"version": _RESERVED_FORMAT, "bytes": size_bytes})

    def reserved_bytes(self) -> int:
        total = 0
        for path in self.runs.glob(f"*/{_RESERVED}"):
            with contextlib.suppress(FileNotFoundError):
                if is_locked(path.with_name(LEASE)):
                    record = json.loads(path.read_text())
                    require_version(record["version"], _RESERVED_FORMAT, str(path))
                    total += record["bytes"]
        return total

    def remove_dead_runs(self) -> list[str]:
        """End the processes and remove the files of every run that no agent has locked."""
        with self.locked():
            dead = [folder for folder in self.runs.iterdir() if not is_locked(folder / LEASE)]
            if dead:
                processes.end_all(lambda: processes.of_runs(folder.name for folder in dead))
            for folder in dead:
                try:
                    self._keep_undelivered(folder)
                except OSError:  # the run itself may have filled the disk
                    for path in set(folder.iterdir()) - {folder / OUTBOX}:
                        remove_tree(path)
                    self._keep_undelivered(folder)
                self.discard(folder)
        self.empty_trash()
        return [folder.name for folder in dead]

    def _keep_undelivered(self, run: Path) -> None:
        """Move a dead run's outbox aside: it has checkpoints and logs that `output` may lack."""
        outbox = run / OUTBOX
        for snapshot in (
            p for kind in ("[!.]*", ".*.json", ".logs-*") for p in outbox.glob(f"*/{kind}")
        ):
            kept = self.undelivered / snapshot.parent.name
            kept.mkdir(exist_ok=True)
            remove_tree(kept / snapshot.name)
            snapshot.rename(kept / snapshot.name)

    def has_dead_outbox(self, job_key: str) -> bool:
        found = self.runs.glob(f"*/{OUTBOX}/{job_key}/*")
        return any(not is_locked(path.parents[2] / LEASE) for path in found)

    def list_undelivered(self) -> list[str]:
        return sorted(map(str, self.undelivered.glob("*/[!.]*")))
