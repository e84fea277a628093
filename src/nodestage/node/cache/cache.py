"""The cache as a whole: leases, reservations and eviction. Data in use is never evicted."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from nodestage.node.cache import eviction
from nodestage.node.cache.entry import Entry
from nodestage.node.cache.eviction import NOTHING, EntryUsage, NoSpace, Space
from nodestage.node.cache.kept import idle_usages, kept_folders
from nodestage.node.cache.scratch import LEASE, Scratch
from nodestage.protocol.cache import CacheEntry
from nodestage.system.files import Lock, private_folder, sync_path

# Left free for ledgers and logs: this much, or a hundredth of a small disk.
_MARGIN_BYTES = 64 << 20
_MARGIN_INODES = 16
_GRANTED_FRACTION = 0.125  # of the room beyond what is needed: others may be staging too


class Lease:
    """Keeps an entry from being evicted, until it is released or its holder dies."""

    def __init__(self, entry: Entry, lock_s: float) -> None:
        self.entry = entry
        self.lock = Lock(entry.folder / LEASE)
        self.lock.share(lock_s)
        os.utime(entry.folder / LEASE)

    def release(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.entry.folder / LEASE)
        self.lock.close()


class Cache:
    def __init__(self, scratch: Scratch, limit_bytes: int | None) -> None:
        self.scratch = scratch
        self._limit_bytes = math.inf if limit_bytes is None else limit_bytes
        self._leased: set[str] = set()  # keys, by this process at any time

    def entries(self) -> list[Entry]:
        return [Entry(f) for f in sorted(self.scratch.datasets.iterdir()) if f.is_dir()]

    def _pin_of(self, source_id: str) -> Path:
        return self.scratch.root / "pins" / source_id

    def pin(self, source_id: str, pinned: bool) -> None:
        """Pin or unpin a source. The pin passes to each newer version that is published."""
        if pinned:
            private_folder(self._pin_of(source_id).parent)
            self._pin_of(source_id).touch()
        else:
            self._pin_of(source_id).unlink(missing_ok=True)

    def keep_for_job(self, job_key: str, source_id: str, kept: Entry | None) -> None:
        """Mark the one version of a source that a job needs, if any. It may still go for room."""
        for entry in (each for each in self.entries() if each.source_id == source_id):
            with contextlib.suppress(OSError):
                if kept and entry.key == kept.key:
                    entry.kept_for(job_key).touch()
                else:
                    entry.kept_for(job_key).unlink()

    def is_pinned(self, entry: Entry) -> bool:
        return entry.published and self._pin_of(entry.source_id).exists()

    def _usages(self, beside: Entry | None = None) -> list[EntryUsage]:
        """List the other entries. A pinned one counts as in use, except to its own successor."""
        usages = []
        for entry in self.entries():
            if beside is None or entry.key != beside.key:
                usage = entry.usage()
                held = self.is_pinned(entry) and not (
                    beside and beside.source_id == entry.source_id
                )
                usages.append(dataclasses.replace(usage, in_use=True) if held else usage)
        return usages + idle_usages(self.scratch)

    def lease(self, source_id: str, fingerprint: str) -> Lease:
        with self.scratch.locked():
            return self._lease(self._entry(source_id, fingerprint))

    def lease_unused(self, source_id: str, fingerprints: Iterable[str]) -> Lease:
        """Lease the first of these entries that no other run has leased."""
        with self.scratch.locked():
            entries = (self._entry(source_id, fingerprint) for fingerprint in fingerprints)
            return self._lease(next(entry for entry in entries if not entry.in_use))

    def _entry(self, source_id: str, fingerprint: str) -> Entry:
        return Entry(private_folder(self.scratch.datasets / f"{source_id}-{fingerprint}"))

    def _lease(self, entry: Entry) -> Lease:
        self._leased.add(entry.key)
        return Lease(entry, self.scratch.lock_s)

    def lease_newest(self, source_id: str, listing: str | None = None) -> Lease | None:
        """Lease a source's most recently listed copy, or its copy of one listing."""
        with self.scratch.locked():
            ready = [e for e in self.entries() if e.source_id == source_id and e.published]
            ready = [e for e in ready if listing in (None, e.facts().listing)]
            return self._lease(max(ready, key=lambda e: e.facts().listed_at)) if ready else None

    def lease_for_reading(self, key: str) -> Lock | None:
        """Hold a published entry without counting that as a use."""
        with self.scratch.locked():
            entry = Entry(self.scratch.datasets / key)
            if not entry.published:
                return None
            lock = Lock(entry.folder / LEASE)
            lock.share(self.scratch.lock_s)
            return lock

    def unpublish(self, entry: Entry, own_lease: Lock) -> bool:
        """Turn a damaged copy back into a partial one, unless another run is using it."""
        with self.scratch.locked():
            alone = own_lease.acquire()
            own_lease.share(self.scratch.lock_s)
            if alone and entry.published:
                os.rename(entry.data, entry.partial)
                sync_path(entry.folder)
            return alone

    def reserve(self, entry: Entry, held: Space, needed: Space, wished: Space) -> Space:
        """Evict until `needed` fits in all, and grant up to `wished` if that evicts no more."""
        with self.scratch.locked():
            usages = self._usages(beside=entry)
            victims, most = eviction.choose_evictions(
                needed, self.free() + held, self._limit_bytes, usages, self.scratch.reserved_bytes()
            )
            for key in victims:
                is_kept = (self.scratch.kept / key).exists()
                self.scratch.discard(
                    (self.scratch.kept if is_kept else self.scratch.datasets) / key
                )
            spare = most - needed
            granted = Space(
                min(wished.bytes, needed.bytes + spare.bytes * _GRANTED_FRACTION),
                min(wished.inodes, needed.inodes + spare.inodes * _GRANTED_FRACTION),
            )
            entry.update(reserved_bytes=granted.bytes, reserved_inodes=granted.inodes)
        self.scratch.empty_trash()
        return granted

    def others_in_the_way(self, entry: Entry, held: Space, needed: Space) -> list[EntryUsage]:
        """Return the entries that other runs use, if there would be room once they had ended."""
        with self.scratch.locked():
            usages = self._usages(beside=entry)
            stay = self._leased | {each.key for each in self.entries() if self.is_pinned(each)}
        others = [usage for usage in usages if usage.in_use and usage.key not in stay]
        ended = [dataclasses.replace(u, in_use=False, promised=NOTHING) for u in others]
        try:
            later = [*ended, *(usage for usage in usages if usage not in others)]
            eviction.choose_evictions(needed, self.free() + held, self._limit_bytes, later)
        except NoSpace:
            return []
        return others

    def spare(self) -> Space:
        """Return the room that there is with nothing evicted."""
        with self.scratch.locked(), contextlib.suppress(NoSpace):
            usages = [dataclasses.replace(usage, in_use=True) for usage in self._usages()]
            free, for_saves = self.free(), self.scratch.reserved_bytes()
            return eviction.choose_evictions(NOTHING, free, self._limit_bytes, usages, for_saves)[1]
        return NOTHING

    def available_bytes(self, of_disk: float = 1.0) -> float:
        """Return the most that a new entry could take, with all that is idle evicted.

        It takes only that fraction of what the disk has, and all that is left under the limit.
        """
        with self.scratch.locked():
            usages = self._usages()
        idle = sum(u.taken.bytes for u in usages if not u.in_use)
        held = sum(u.taken.bytes for u in usages if u.in_use)
        promised = sum(u.promised.bytes for u in usages)
        on_disk = (self.free().bytes - self.scratch.reserved_bytes() + idle - promised) * of_disk
        return min(on_disk, self._limit_bytes - held - promised)

    def free(self) -> Space:
        usage = os.statvfs(self.scratch.root)
        margin_bytes = min(_MARGIN_BYTES, usage.f_blocks * usage.f_frsize // 100)
        inodes = usage.f_favail - _MARGIN_INODES if usage.f_files else math.inf
        return Space(usage.f_bavail * usage.f_frsize - margin_bytes, inodes)

    def evict(self, wanted: Callable[[Entry], bool]) -> list[CacheEntry]:
        """Remove the idle entries that are `wanted`, and describe them."""
        with self.scratch.locked():
            victims = [e for e in self.entries() if not e.in_use and wanted(e)]
            described = [entry.describe() for entry in victims]
            for entry in victims:
                self.scratch.discard(entry.folder)
        self.scratch.empty_trash()
        return described

    def evict_kept(self, wanted: Callable[[CacheEntry], bool]) -> list[CacheEntry]:
        """Remove the idle kept folders that are empty or `wanted`, and describe the latter."""
        with self.scratch.locked():
            idle = [each for each in kept_folders(self.scratch) if not each.in_use]
            victims = [each for each in idle if not each.disk_bytes or wanted(each)]
            for each in victims:
                self.scratch.discard(self.scratch.kept / each.key)
        self.scratch.empty_trash()
        return [each for each in victims if each.disk_bytes]

    def evict_while(self, is_short: Callable[[], bool]) -> Iterator[CacheEntry]:
        """Evict idle entries one by one, least recently used first, for as long as it takes."""
        with self.scratch.locked():
            idle = [usage for usage in self._usages() if not usage.in_use] if is_short() else []
        for usage in sorted(idle, key=lambda usage: usage.last_used):
            if is_short():
                yield from self._evict_keys([usage.key])

    def _evict_keys(self, keys: list[str]) -> list[CacheEntry]:
        return self.evict(lambda e: e.key in keys) + self.evict_kept(lambda e: e.key in keys)

    def held_bytes(self) -> int:
        """Return the space of the entries that cannot be evicted."""
        return int(sum(usage.taken.bytes for usage in self._usages() if usage.in_use))

    def trim(self) -> list[CacheEntry]:
        """Evict the least recently used entries until the cache is within its limit."""
        with self.scratch.locked():
            keys = eviction.over_limit(self._limit_bytes, self._usages())
        return self._evict_keys(keys)

    def evict_superseded(self) -> list[CacheEntry]:
        """Evict each version that a newer one has replaced, unless an unfinished job needs it."""
        newest: dict[str, float] = {}
        for entry in self.entries():
            if entry.published:
                listed_at = entry.facts().listed_at
                newest[entry.source_id] = max(newest.get(entry.source_id, 0), listed_at)
        return self.evict(
            lambda e: e.facts().listed_at < newest.get(e.source_id, 0) and not e.is_kept_for_a_job
        )
