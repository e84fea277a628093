"""The copies of a job's checkpoints on this node's disk, apart from the script's own folder.

Those that `output` lacks are the snapshots in the outbox. Once committed, the ones that a restart
would need move to a kept folder, where they may be deleted at any time. Every reader verifies.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from nodestage.node.cache.kept import KeptFolder
from nodestage.node.cache.scratch import Scratch
from nodestage.node.transfer.tree import inside_path
from nodestage.output.folder import Output
from nodestage.protocol.checkpoints import CommitFile
from nodestage.system.files import remove_tree, walk


def lease_copies(scratch: Scratch, job_key: str, output: Output) -> KeptFolder:
    return KeptFolder(scratch, f"checkpoints-{job_key}", f"checkpoints of {output.store.url}")


class LocalCopies:
    def __init__(self, kept: Path, outbox: Path | None = None) -> None:
        self._kept = kept
        self._outbox = outbox

    def find(self, commit_id: str, file: CommitFile) -> list[Path]:
        """Return the copies that have the right size."""
        snapshots = self._outbox.glob(f"{inside_path(commit_id)}*") if self._outbox else ()
        found = []
        for folder in (*snapshots, self._kept / inside_path(commit_id)):
            with contextlib.suppress(OSError):
                if (path := folder / inside_path(file.path)).stat().st_size == file.size:
                    found.append(path)
        return found

    def keep(self, commit_id: str, folder: Path, paths: Collection[str] | None = None) -> None:
        """Link these of the folder's files, or all. Nothing may write to them any more."""
        with contextlib.suppress(OSError):  # it is only a cache
            if paths is None:
                paths = [path for path, entry in walk(folder) if entry.is_file()]
            for path in paths:
                target = self._kept / commit_id / path
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                os.link(folder / path, target)

    def keep_only(self, commit_ids: Collection[str]) -> None:
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self._kept)) - set(commit_ids):
                remove_tree(self._kept / name)
