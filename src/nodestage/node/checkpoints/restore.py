"""Bringing a committed checkpoint back onto a node, checked against its commit record."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nodestage.errors import NotFound
from nodestage.node.checkpoints.queue import series_of
from nodestage.node.transfer.tree import inside_path
from nodestage.output.folder import Output, checkpoint_path
from nodestage.output.logs import is_only_logs
from nodestage.protocol.checkpoints import Commit, CommitFile
from nodestage.stores import FileInfo, Store
from nodestage.stores.base import read_span
from nodestage.system.files import remove_tree
from nodestage.system.parallel import within

_FILES_AT_ONCE = 8
_SECONDS_PER_FILE = 1.0


def restore(output: Output, commit: Commit, folder: Path, stop: threading.Event) -> str | None:
    """Make `folder` hold just this checkpoint. Return the URL of a missing or damaged file."""
    remove_tree(folder)
    folder.mkdir()
    limit_s = output.transfer_limit_s(commit.size_bytes) + len(commit.files) * _SECONDS_PER_FILE
    return within(limit_s, lambda: _download(output.store, commit, folder, stop), output.store.url)


def fallback_for(damaged: Commit, others: Iterable[Commit]) -> Commit | None:
    """Return what to resume from instead: the newest of the same series, or else of any."""
    series = series_of(damaged.name)
    usable = (commit for commit in others if not is_only_logs(commit))
    return max(usable, key=lambda c: (series_of(c.name) == series, c.age_order), default=None)


def _download(store: Store, commit: Commit, folder: Path, stop: threading.Event) -> str | None:
    def fetch(file: CommitFile) -> bool:
        remote = FileInfo(checkpoint_path(commit.id, file.path), None, "")
        target = folder / inside_path(file.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        size = crc32 = 0
        try:
            with target.open("wb") as local:
                for chunk in read_span(store, remote, 0, None, stop):
                    size += local.write(chunk)
                    crc32 = zlib.crc32(chunk, crc32)
        except NotFound:
            return False
        return (size, crc32) == (file.size, file.crc32)

    with ThreadPoolExecutor(min(_FILES_AT_ONCE, store.readers)) as pool:
        # Twice, as the damage may have been done on the way.
        sound = list(pool.map(lambda file: fetch(file) or fetch(file), commit.files))
    if all(sound):
        return None
    return store.url_of(checkpoint_path(commit.id, commit.files[sound.index(False)].path))
