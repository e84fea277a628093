"""Keeping room on a node's disk for the ranks' next save."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from nodestage.errors import NodestageError
from nodestage.node.cache.cache import Cache
from nodestage.node.journal import Journal
from nodestage.node.ranks.workspace import Workspace
from nodestage.protocol.coordination import Failure
from nodestage.system.deadline import Deadline, Interval
from nodestage.system.files import disk_bytes
from nodestage.system.units import format_size

_LOOK_EVERY_S = 0.1
_RETRY_EVERY_S = 1.0  # once all that can be freed is
# Kept free because a first save's size is unknown. On a small disk, half of it is kept instead.
_HEADROOM_BYTES = 8 << 30
_COPIES_OF_A_SAVE = 2  # the script's own, and the snapshot that is uploaded
_FULL_BYTES = 256 << 10
_RECENTLY_S = 60.0  # a script may remove the file that filled the disk before it exits
_REMEDY = (
    "Have the script keep fewer checkpoints, use `placement: partition` for a large dataset, "
    "or point `cluster.scratch` at a larger disk."
)


class Room:
    """Watches the free space, and frees what is ours before a save can fail.

    Idle cache entries go as soon as the disk is short, and then the job's copies of uploaded
    checkpoints. Each of `freers` is called in turn, with the bytes that are lacking, only while a
    save like the largest so far would still not fit. They are called from the threads that call
    `make` and `watch`, one at a time.
    """

    def __init__(
        self,
        cache: Cache,
        workspace: Workspace,
        journal: Journal,
        largest_save_bytes: Callable[[], int],
        freers: Sequence[Callable[[int], object]] = (),
        free_copies: Callable[[], None] = lambda: None,
    ) -> None:
        self._free_copies = free_copies
        self._cache = cache
        self._workspace = workspace
        self._journal = journal
        self._largest_save_bytes = largest_save_bytes
        self._freers = freers
        self._total_bytes = shutil.disk_usage(workspace.root).total
        self._reserved_bytes = 0
        self._warned = False
        self._was_full: Deadline | None = None
        self._freeing = threading.Lock()

    @property
    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._workspace.root).free

    @property
    def _needed_bytes(self) -> int:
        return _COPIES_OF_A_SAVE * self._largest_save_bytes() + _FULL_BYTES

    def is_short(self, beyond_bytes: int = 0) -> bool:
        wanted_bytes = max(self._needed_bytes, min(_HEADROOM_BYTES, self._total_bytes // 2))
        return self._free_bytes - beyond_bytes < wanted_bytes

    def make(self, beyond_bytes: int = 0) -> None:
        """Free what it takes to have room for a save, after `beyond_bytes` more are written."""
        with self._freeing, contextlib.suppress(OSError, NodestageError):
            for entry in self._cache.evict_while(lambda: self.is_short(beyond_bytes)):
                size = format_size(entry.disk_bytes)
                self._journal.notice(f"evicted {entry.source} ({size}) to leave room for saves")
            if self.is_short(beyond_bytes):
                self._free_copies()
        for free in self._freers:
            if (lacking_bytes := self._needed_bytes + beyond_bytes - self._free_bytes) > 0:
                with self._freeing, contextlib.suppress(OSError, NodestageError):
                    free(lacking_bytes)

    def watch(self, until: threading.Event) -> None:
        """Keep room, and keep other runs from staging into it, until the event is set."""
        retry = Interval(_RETRY_EVERY_S)
        with contextlib.suppress(FileNotFoundError):
            while not until.wait(_LOOK_EVERY_S):
                if self._is_full():
                    self._was_full = Deadline(_RECENTLY_S)
                self._reserve()
                if self.is_short() and retry.due():
                    self.make()
                    self._warn_if_a_save_cannot_fit()
                    retry.period_s = _RETRY_EVERY_S if self.is_short() else 0

    def _is_full(self) -> bool:
        found = os.statvfs(self._workspace.root)
        return self._free_bytes < _FULL_BYTES or (found.f_files > 0 and found.f_favail == 0)

    def _reserve(self) -> None:
        if (size_bytes := _COPIES_OF_A_SAVE * self._largest_save_bytes()) != self._reserved_bytes:
            with contextlib.suppress(OSError):
                self._cache.scratch.reserve_for_run(self._workspace.root, size_bytes)
                self._reserved_bytes = size_bytes

    def _warn_if_a_save_cannot_fit(self) -> None:
        if not self._warned and self._free_bytes < self._largest_save_bytes():
            self._warned = True
            text = f"Scratch may have no room for the next save. {self._figures()} {_REMEDY}"
            self._journal.notice(text, warning=True)

    def explain(self, failures: Iterable[Failure]) -> list[Failure]:
        """Add the figures and the remedy to the failures, if the disk may be their cause."""
        if not (failures := list(failures)):
            return []
        # Only the wording depends on what the ranks printed.
        said_so = any(os.strerror(errno.ENOSPC) in failure.message for failure in failures)
        was_full = self._was_full is not None and not self._was_full.expired
        if self._is_full() or was_full or (said_so and self.is_short()):
            finding = "Scratch ran out of room."
        elif self._free_bytes < self._largest_save_bytes():
            finding = "Scratch has no room for another save, which may be the cause."
        else:
            return failures
        note = f"{finding} {self._figures()} {_REMEDY}"
        return [replace(failure, message=f"{failure.message}\n{note}") for failure in failures]

    def _figures(self) -> str:
        workspace, found = self._workspace, os.statvfs(self._workspace.root)
        taken = {
            "datasets that are in use or pinned": self._cache.held_bytes(),
            "{checkpoints}": disk_bytes(workspace.checkpoints),
            "copies and logs that await upload": disk_bytes(workspace.outbox),
            "the working directory": disk_bytes(workspace.code),
        }
        taken["other files"] = self._total_bytes - self._free_bytes - sum(taken.values())
        parts = ", ".join(f"{what} {format_size(size)}" for what, size in taken.items() if size > 0)
        inodes = ", and no inode" if found.f_files and not found.f_favail else ""
        largest = self._largest_save_bytes()
        return (
            f"{self._cache.scratch.root} has {format_size(self._free_bytes)} free of "
            f"{format_size(self._total_bytes)}{inodes}: {parts}."
            + (f" The largest save so far took {format_size(largest)}." if largest else "")
        )
