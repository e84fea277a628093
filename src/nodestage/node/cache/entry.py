"""One version of one dataset on one node.

KEY/entry.json    what it is and how much space it takes
    lease         share-locked by every run that uses it; its mtime is the last use
    filling       locked by the one agent that is filling it
    manifest      the source's listing, cut into units
    ledger        the finished parts, with their checksums
    loose         the same for files that were streamed, and whose parts are not finished
    partial/      the tree while it is being filled, renamed to
    data/         the published tree, read-only
    kept-for-JOB  an unfinished job trains on it, so a newer version does not replace it
    derived/      what the trainer has made from it: see trainer/data/derived.py
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nodestage.node.cache.eviction import NOTHING, EntryUsage, Space
from nodestage.node.cache.ledger import Ledger
from nodestage.node.cache.scratch import LEASE
from nodestage.protocol.cache import CacheEntry, EntryState
from nodestage.protocol.codec import decode, encode, require_version
from nodestage.protocol.peers import Share
from nodestage.system.files import (
    is_locked,
    remove_tree,
    sync_filesystem,
    sync_path,
    walk,
    write_json,
)

FORMAT = 1


@dataclass(frozen=True)
class Facts:
    """What `entry.json` holds. Names and order are fixed."""

    source: str = ""
    files: int = 0
    bytes: int = 0
    digest: str = ""
    disk_bytes: float = 0
    inodes: float = 0
    reserved_bytes: float = 0
    reserved_inodes: float = 0
    listed_at: float = 0  # when the source was last seen to be this version
    listing: str = ""  # that version's fingerprint
    share: Share | None = None


class Entry:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.key = folder.name
        self.source_id, _, self.fingerprint = folder.name.partition("-")
        self.data = folder / "data"
        self.partial = folder / "partial"
        self.derived = folder / "derived"
        self.filling = folder / "filling"
        self.ledger = Ledger(folder / "ledger")
        self.loose = Ledger(folder / "loose")
        self.manifest = folder / "manifest"

    @property
    def published(self) -> bool:
        return self.data.is_dir()

    @property
    def in_use(self) -> bool:
        return is_locked(self.folder / LEASE)

    @property
    def is_kept_for_a_job(self) -> bool:
        return any(self.folder.glob(self.kept_for("*").name))

    def kept_for(self, job_key: str) -> Path:
        return self.folder / f"kept-for-{job_key}"

    @property
    def last_used(self) -> float:
        try:
            return (self.folder / LEASE).stat().st_mtime
        except FileNotFoundError:
            return 0.0

    def facts(self) -> Facts:
        try:
            fields = json.loads((self.folder / "entry.json").read_text())
        except (FileNotFoundError, ValueError):
            return Facts()
        require_version(fields.pop("version"), FORMAT, f"The cache entry {self.folder}")
        share = fields.pop("share", None)
        return dataclasses.replace(decode(Facts, fields), share=share and Share.from_stored(share))

    def update(self, **changes: Any) -> None:
        """Change some of the facts."""
        facts = dataclasses.replace(self.facts(), **changes)
        record = {
            "version": FORMAT,
            **encode(facts),
            "share": facts.share and facts.share.to_stored(),
        }
        write_json(self.folder / "entry.json", record)

    def count_files(self) -> tuple[int, int]:
        """Count the files in the published tree, and their bytes."""
        files = size_bytes = 0
        for _, found in walk(self.data):
            if found.is_file(follow_symlinks=False):
                files, size_bytes = files + 1, size_bytes + found.stat().st_size
        return files, size_bytes

    def derived_space(self) -> Space:
        """Measure `derived/`. It is a few files, and their makers do not update the facts."""
        size_bytes = inodes = 0
        for parent, _, names in os.walk(self.derived):
            inodes += 1 + len(names)
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    size_bytes += os.lstat(os.path.join(parent, name)).st_blocks * 512
        return Space(size_bytes, inodes)

    def publish(self) -> None:
        """Rename the tree to `data`, once it, its ledger and its facts are on the disk."""
        remove_tree(self.derived)  # of a repaired copy: it may have been made from the damage
        self.loose.path.unlink(missing_ok=True)
        sync_filesystem(self.folder)
        os.rename(self.partial, self.data)
        sync_path(self.folder)

    def usage(self) -> EntryUsage:
        facts, in_use = self.facts(), self.in_use
        taken = Space(facts.disk_bytes, facts.inodes) + self.derived_space()
        promised = NOTHING
        if in_use and not self.published:
            promised = Space(
                max(facts.reserved_bytes - taken.bytes, 0),
                max(facts.reserved_inodes - taken.inodes, 0),
            )
        return EntryUsage(self.key, taken, promised, in_use, self.last_used)

    def describe(self) -> CacheEntry:
        facts, published = self.facts(), self.published
        return CacheEntry(
            key=self.key,
            source=facts.source,
            state=EntryState.READY if published else EntryState.PARTIAL,
            path=str(self.data) if published else None,
            files=facts.files,
            bytes=facts.bytes,
            disk_bytes=int(facts.disk_bytes + self.derived_space().bytes),
            in_use=self.in_use,
            last_used=self.last_used,
        )
