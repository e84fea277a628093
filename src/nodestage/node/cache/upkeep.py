"""The steps behind `nodestage cache` and `nodestage sweep`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection

from nodestage.node.cache.cache import Cache
from nodestage.node.cache.entry import Entry
from nodestage.protocol.cache import Swept
from nodestage.protocol.codec import Json, encode
from nodestage.system.files import walk

# A half-filled entry is kept this long, for the next try to finish.
PARTIAL_KEPT_S = 24 * 3600
_CHECKSUMS = "(its checksums)"


def list_entries(cache: Cache) -> Json:
    with cache.scratch.locked():
        entries = [{**encode(e.describe()), "pinned": cache.is_pinned(e)} for e in cache.entries()]
    return {"entries": entries, "undelivered": cache.scratch.list_undelivered()}


def verify(cache: Cache, dataset_of: Callable[[str], str | None]) -> Json:
    """Check every published byte. A damaged copy is withdrawn, and its next staging mends it.

    `dataset_of` gives the job's name for a source's id, if it has one.
    """
    checked = []
    for entry in cache.entries():
        if lock := cache.lease_for_reading(entry.key):
            with lock:
                damaged = _damaged(entry)
                if damaged and cache.unpublish(entry, lock) and _CHECKSUMS in damaged:
                    entry.ledger.path.unlink(missing_ok=True)
            checked.append({**encode(entry.describe()), "damaged": damaged})
            if damaged:
                checked[-1] |= {
                    "dataset": dataset_of(entry.source_id),
                    "share": (share := entry.facts().share) and share.to_stored(),
                }
    return {"entries": checked}


def _damaged(entry: Entry) -> list[str]:
    """What differs from the ledger, is missing, or does not belong."""
    try:
        contents, sizes = entry.ledger.contents(), entry.ledger.sizes()
        damaged = set(entry.ledger.damaged_files(entry.data))
    except (ValueError, LookupError, TypeError):  # the ledger itself no longer reads
        return [_CHECKSUMS]
    if contents.digest != entry.facts().digest:
        return [_CHECKSUMS]
    for path, found in walk(entry.data):
        if found.is_symlink():
            belongs = contents.links.get(path) == os.readlink(found.path)
        else:
            belongs = path in sizes or found.is_dir()
        if not belongs:
            damaged.add(path)
    return sorted(damaged)


def evict(cache: Cache, source_ids: Collection[str] | None) -> Json:
    """Evict these sources' idle entries, or with None all idle entries, pinned or not."""
    evicted = cache.evict(lambda entry: source_ids is None or entry.source_id in source_ids)
    for entry in evicted:
        cache.pin(entry.source_id, False)
    left = [e for e in cache.entries() if source_ids is None or e.source_id in source_ids]
    return {"evicted": evicted, "in_use": [entry.describe() for entry in left]}


def sweep(cache: Cache, removed_earlier: list[str]) -> Swept:
    """Remove dead runs' files, and evict what is stale, superseded or over the cache's limit."""
    dead_runs = removed_earlier + cache.scratch.remove_dead_runs()
    stale_before = time.time() - PARTIAL_KEPT_S
    evicted = cache.evict(lambda entry: not entry.published and entry.last_used < stale_before)
    evicted += cache.evict_superseded() + cache.trim()
    return Swept(dead_runs, evicted, cache.scratch.list_undelivered())
