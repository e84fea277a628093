"""Folders that outlast a job only to speed up the next start: its checkpoints, compilers' caches.

kept/NAME/lease       shared by those who use it
          size.json   written when it is let go
          files/
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from nodestage.node.cache.eviction import NOTHING, EntryUsage, Space
from nodestage.node.cache.scratch import LEASE, Scratch
from nodestage.protocol.cache import CacheEntry, EntryState
from nodestage.system.files import Lock, disk_bytes, is_locked, private_folder, write_json

_FORMAT = 1
_SIZE = "size.json"


class KeptFolder:
    """A lease on one such folder."""

    def __init__(self, scratch: Scratch, name: str, label: str) -> None:
        self._label = label
        with scratch.locked():
            self._folder = private_folder(private_folder(scratch.kept) / name)
            self.path = private_folder(self._folder / "files")
            self._lock = Lock(self._folder / LEASE)
            self._lock.share(scratch.lock_s)
            (self._folder / _SIZE).unlink(missing_ok=True)  # it would be wrong after a kill

    def release(self) -> None:
        with contextlib.suppress(OSError):
            count = sum(len(names) for _, _, names in os.walk(self.path))
            size = {"label": self._label, "files": count, "bytes": disk_bytes(self.path)}
            write_json(self._folder / _SIZE, {"version": _FORMAT, **size})
        self._lock.close()


def kept_folders(scratch: Scratch) -> list[CacheEntry]:
    """Describe each folder. Its key is its name."""
    return [_describe(lease.parent) for lease in sorted(scratch.kept.glob(f"*/{LEASE}"))]


def _describe(folder: Path) -> CacheEntry:
    label, files, last_used = folder.name, 0, (folder / "files").stat().st_mtime
    in_use = is_locked(folder / LEASE)
    try:
        record = json.loads((folder / _SIZE).read_text())
        label, files, size_bytes = record["label"], record["files"], record["bytes"]
        last_used = (folder / _SIZE).stat().st_mtime
    except (OSError, ValueError, KeyError):  # it is in use, or its user was killed
        size_bytes = 0 if in_use else disk_bytes(folder / "files")
    path, ready = str(folder / "files"), EntryState.READY
    return CacheEntry(
        folder.name, label, ready, path, files, size_bytes, size_bytes, in_use, last_used
    )


def idle_usages(scratch: Scratch) -> list[EntryUsage]:
    """List what may be evicted. A folder in use does not count against the cache's limit."""
    return [
        EntryUsage(each.key, Space(each.disk_bytes, each.files), NOTHING, False, each.last_used)
        for each in kept_folders(scratch)
        if each.disk_bytes and not each.in_use
    ]
