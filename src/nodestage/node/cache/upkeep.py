"""The steps behind `nodestage cache` and `nodestage sweep`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from nodestage.node.cache.cache import Cache
from nodestage.node.cache.entry import Entry
from nodestage.node.cache.kept import kept_folders
from nodestage.protocol.cache import (
    CacheListing,
    Eviction,
    ListedEntry,
    Swept,
    Verification,
    VerifiedEntry,
)
from nodestage.system.files import walk

# A half-filled entry is kept this long, for the next try to finish.
PARTIAL_KEPT_S = 24 * 3600
KEPT_S = 30 * 24 * 3600  # an unused copy of a checkpoint, or `{node.cache}`
_LEDGER_NAME = "(its checksums)"  # how the user is told of a damaged ledger


def list_entries(cache: Cache) -> CacheListing:
    with cache.scratch.locked():
        entries = [
            ListedEntry(**vars(entry.describe()), pinned=cache.is_pinned(entry))
            for entry in cache.entries()
        ]
        kept = [each for each in kept_folders(cache.scratch) if each.disk_bytes]
    return CacheListing(entries, cache.scratch.list_undelivered(), kept)


def verify(cache: Cache, dataset_of: Callable[[str], str | None]) -> Verification:
    """Check every published byte. A damaged entry is withdrawn, and its next staging repairs it.

    `dataset_of` gives the job's name for a source's id, if it has one.
    """
    checked = []
    for entry in cache.entries():
        if lock := cache.lease_for_reading(entry.key):
            with lock:
                files = _damaged_files(entry)
                damaged = [_LEDGER_NAME] if files is None else files
                if damaged and cache.unpublish(entry, lock) and files is None:
                    entry.ledger.path.unlink(missing_ok=True)
            found = VerifiedEntry(**vars(entry.describe()), damaged=damaged)
            if damaged:
                share = held.to_stored() if (held := entry.facts().share) else None
                found = replace(found, dataset=dataset_of(entry.source_id), share=share)
            checked.append(found)
    return Verification(checked)


def _damaged_files(entry: Entry) -> list[str] | None:
    """List what differs from the ledger, is missing or does not belong.

    Returns None if it is the ledger that is damaged.
    """
    try:
        contents, sizes = entry.ledger.contents(), entry.ledger.sizes()
        damaged = set(entry.ledger.damaged_files(entry.data))
    except (ValueError, LookupError, TypeError):
        return None
    if contents.digest != entry.facts().digest:
        return None
    for path, found in walk(entry.data):
        if found.is_symlink():
            belongs = contents.links.get(path) == os.readlink(found.path)
        else:
            belongs = path in sizes or found.is_dir()
        if not belongs:
            damaged.add(path)
    return sorted(damaged)


def evict(cache: Cache, source_ids: Collection[str] | None) -> Eviction:
    """Evict these sources' idle entries, or with None all idle entries, pinned or not."""
    evicted = cache.evict(lambda entry: source_ids is None or entry.source_id in source_ids)
    for entry in evicted:
        cache.pin(entry.source_id, False)
    evicted += cache.evict_kept(lambda _: source_ids is None)
    left = [e for e in cache.entries() if source_ids is None or e.source_id in source_ids]
    return Eviction(evicted, [entry.describe() for entry in left])


def sweep(cache: Cache, removed_earlier: list[str]) -> Swept:
    """Remove dead runs' files, and evict what is stale, superseded or over the cache's limit."""
    dead_runs = removed_earlier + cache.scratch.remove_dead_runs()
    stale_before = time.time() - PARTIAL_KEPT_S
    evicted = cache.evict(lambda entry: not entry.published and entry.last_used < stale_before)
    evicted += cache.evict_kept(lambda each: each.last_used < time.time() - KEPT_S)
    evicted += cache.evict_superseded() + cache.trim()
    return Swept(dead_runs, evicted, cache.scratch.list_undelivered())
