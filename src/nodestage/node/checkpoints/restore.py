"""Bringing a committed checkpoint back onto a node, checked against its commit record."""

from __future__ import annotations

import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nodestage.errors import NotFound
from nodestage.node.transfer.tree import inside_path
from nodestage.output.folder import checkpoint_path
from nodestage.protocol.checkpoints import Commit, CommitFile
from nodestage.stores import FileInfo, Store
from nodestage.stores.base import read_span


def restore(store: Store, commit: Commit, folder: Path, stop: threading.Event) -> str | None:
    """Returns the URL of a file that is missing or damaged, if one is."""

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

    with ThreadPoolExecutor(min(8, store.readers)) as pool:
        # Twice, as the damage may have been done on the way.
        sound = list(pool.map(lambda file: fetch(file) or fetch(file), commit.files))
    if all(sound):
        return None
    return store.url_of(checkpoint_path(commit.id, commit.files[sound.index(False)].path))
