"""Watching `{checkpoints}` on one node: its entries, and how long each has been still."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path

from nodestage.protocol.codec import Json, digest

Stamp = tuple[int, int, int]  # size, mtime in ns, inode
OPEN = -1.0


def stamps_of(folder: Path, name: str) -> dict[str, Stamp]:
    """An entry's files, by their paths from `folder`. Links to files count as files."""
    paths = [name]
    for parent, _, files in os.walk(folder / name):
        paths += [os.path.relpath(os.path.join(parent, file), folder) for file in files]
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if (folder / path).is_file():
                found = (folder / path).stat()
                stamps[path] = (found.st_size, found.st_mtime_ns, found.st_ino)
    return stamps


def linked_folders(folder: Path, name: str) -> list[str]:
    """Not followed: such a link may lead to a whole dataset."""
    paths = (os.path.join(at, each) for at, names, _ in os.walk(folder / name) for each in names)
    return [os.path.relpath(path, folder) for path in paths if os.path.islink(path)]


class CheckpointScanner:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.restored: dict[str, Stamp] = {}
        self._restored_signature = ""
        self._still_since: dict[tuple[str, str], float] = {}
        self._same_since: dict[tuple[str, str], float] = {}

    def note_restored(self, name: str) -> None:
        """What we put there ourselves is no new checkpoint until the script changes it."""
        self.restored = stamps_of(self.folder, name)
        self._restored_signature = digest(self.restored)

    def scan(self, being_written: Collection[str]) -> Json:
        """Per entry: its `signature`, `files`, `written_ns`, `unchanged_s` and `still_s`.

        The last counts only the time for which it has been closed too, and is OPEN while it is not.
        """
        now = time.monotonic()
        entries, still_since, same_since = {}, {}, {}
        prefix = f"{self.folder}/"
        busy = {p[len(prefix) :].partition("/")[0] for p in being_written if p.startswith(prefix)}
        for name in os.listdir(self.folder) if self.folder.is_dir() else []:
            # A link such as `latest` is another name for an entry, and not one itself.
            stamps = {} if (self.folder / name).is_symlink() else stamps_of(self.folder, name)
            signature = digest(stamps)
            if not stamps or signature == self._restored_signature:
                continue
            same_since[name, signature] = self._same_since.get((name, signature), now)
            still_s = OPEN
            if name not in busy:
                still_since[name, signature] = self._still_since.get((name, signature), now)
                still_s = now - still_since[name, signature]
            entries[name] = {
                "signature": signature,
                "files": len(stamps),
                "written_ns": max(stamp[1] for stamp in stamps.values()),
                "unchanged_s": now - same_since[name, signature],
                "still_s": still_s,
            }
        self._still_since, self._same_since = still_since, same_since
        return entries
