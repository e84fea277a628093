"""The steps behind `nodestage cache` and `nodestage sweep`."""

from __future__ import annotations

import time
from collections.abc import Collection

from nodestage.node.cache.cache import Cache
from nodestage.wire import Json

# A half-filled entry is kept this long, for the next try to finish.
PARTIAL_KEPT_S = 24 * 3600


def list_entries(cache: Cache) -> Json:
    with cache.scratch.locked():
        entries = [entry.describe() for entry in cache.entries()]
    return {"entries": entries, "undelivered": cache.scratch.list_undelivered()}


def verify(cache: Cache) -> Json:
    """Check every published byte. A damaged copy is withdrawn, and its next staging mends it."""
    checked = []
    for entry in cache.entries():
        if lock := cache.lease_for_reading(entry.key):
            with lock:
                damaged = entry.ledger.damaged_files(entry.data)
                if entry.ledger.contents().digest != entry.facts().digest:
                    damaged.append("(its checksums)")
                if damaged:
                    cache.unpublish(entry, lock)
            checked.append({**entry.describe(), "damaged": damaged})
    return {"entries": checked}


def evict(cache: Cache, source_ids: Collection[str] | None) -> Json:
    """Evict these sources' idle entries, or with None all idle entries."""
    evicted = cache.evict(lambda entry: source_ids is None or entry.source_id in source_ids)
    left = [e for e in cache.entries() if source_ids is None or e.source_id in source_ids]
    return {"evicted": evicted, "in_use": [entry.describe() for entry in left]}


def sweep(cache: Cache) -> Json:
    dead_runs = cache.scratch.remove_dead_runs()
    stale_before = time.time() - PARTIAL_KEPT_S
    evicted = cache.evict(lambda entry: not entry.published and entry.last_used < stale_before)
    evicted += cache.evict_superseded() + cache.trim()
    return {
        "dead_runs": dead_runs,
        "evicted": evicted,
        "undelivered": cache.scratch.list_undelivered(),
    }
