"""Watching `{checkpoints}` on one node: its candidates, and how long each has been still."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from nodestage.protocol.checkpoints import Candidate
from nodestage.protocol.codec import digest


class Stamp(NamedTuple):
    """What changes when a file is written or replaced."""

    size: int
    mtime_ns: int
    inode: int


def stamps_of(folder: Path, name: str) -> dict[str, Stamp]:
    """Return a candidate's files, by their paths from `folder`. Links to files count as files."""
    paths = [name]
    for parent, _, files in os.walk(folder / name):
        paths += [os.path.relpath(os.path.join(parent, file), folder) for file in files]
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if (folder / path).is_file():
                found = (folder / path).stat()
                stamps[path] = Stamp(found.st_size, found.st_mtime_ns, found.st_ino)
    return stamps


def linked_folders(folder: Path, name: str) -> list[str]:
    """Return a candidate's links to folders. They are not followed: one may lead to a dataset."""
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
        """Mark what was just restored, which is no candidate until the script changes it."""
        self.restored = stamps_of(self.folder, name)
        self._restored_signature = digest(self.restored)

    def scan(self, being_written: Collection[str]) -> dict[str, Candidate]:
        """Return the candidates by name, given the paths of the files that are open for writing."""
        now = time.monotonic()
        candidates, still_since, same_since = {}, {}, {}
        prefix = f"{self.folder}/"
        busy = {p[len(prefix) :].partition("/")[0] for p in being_written if p.startswith(prefix)}
        for name in os.listdir(self.folder) if self.folder.is_dir() else []:
            # A link such as `latest` is another name for a candidate, and not one itself.
            stamps = {} if (self.folder / name).is_symlink() else stamps_of(self.folder, name)
            signature = digest(stamps)
            if not stamps or signature == self._restored_signature:
                continue
            same_since[name, signature] = self._same_since.get((name, signature), now)
            still_s = None
            if name not in busy:
                still_since[name, signature] = self._still_since.get((name, signature), now)
                still_s = now - still_since[name, signature]
            candidates[name] = Candidate(
                signature=signature,
                files=len(stamps),
                written_ns=max(stamp.mtime_ns for stamp in stamps.values()),
                still_s=still_s,
                unchanged_s=now - same_since[name, signature],
            )
        self._still_since, self._same_since = still_since, same_since
        return candidates
