"""The stage step: a leased, published copy of one dataset, read from the source only if need be."""

from __future__ import annotations

import threading
import time

from nodestage import wire
from nodestage.errors import NodestageError, Stopped, TransientError
from nodestage.files import Lock
from nodestage.node.cache.cache import Cache, Lease
from nodestage.node.cache.entry import Entry
from nodestage.node.cache.room import NoRoom
from nodestage.node.journal import Journal
from nodestage.node.staging.fill import Filler
from nodestage.node.staging.manifest import fingerprint
from nodestage.node.staging.origin import Origin
from nodestage.node.staging.tree import census
from nodestage.stores import Listing, open_store
from nodestage.stores.base import retrying

_OTHER_FILLER_SILENT_S = 900


class Stager:
    """One dataset on one node. Its byte count and its clock run on across retries."""

    def __init__(
        self,
        name: str,
        dataset: wire.Dataset,
        location: wire.Location,
        cache: Cache,
        journal: Journal,
        stop: threading.Event,
    ) -> None:
        self._name = name
        self._dataset = dataset
        self._store = open_store(location)
        self._cache = cache
        self._journal = journal
        self._stop = stop
        self._origin_bytes = 0
        self._began: float | None = None
        self._lease: Lease | None = None
        self.source_id = wire.digest([self._store.identity, dataset.unpack])

    def stage(self, cached_only: bool = False) -> wire.Json | None:
        """With `cached_only`, copy nothing, and return None if there is no copy."""
        self._began = self._began or time.monotonic()
        self.release(drop=False)
        if cached_only or self._dataset.immutable:
            self._lease = self._cache.lease_newest(self.source_id)
        if self._lease is None and not cached_only:
            try:
                self._stage_current()
            except NoRoom as error:
                self._abandon()
                raise NodestageError(f"dataset {self._name} {error}") from error
            except (Stopped, TransientError):
                raise
            except NodestageError:
                if self._lease and not any(self._lease.entry.ledger.parts()):
                    self._abandon()
                raise
        return self._report(self._lease.entry) if self._lease else None

    def still_is(self, known_fingerprint: str) -> bool:
        """Whether the source has not changed since it had that fingerprint."""
        return self._dataset.immutable or fingerprint(self._list()) == known_fingerprint

    def release(self, *, drop: bool) -> None:
        if self._lease:
            key = self._lease.entry.key
            self._lease.release()
            self._lease = None
            if drop:
                self._cache.evict(lambda entry: entry.key == key)

    def _abandon(self) -> None:
        """Give back the room of a copy that cannot be finished."""
        self.release(drop=not (self._lease and self._lease.entry.published))

    def _list(self) -> Listing:
        listing = retrying(self._store.scan, self._stop)
        if not listing.files:
            raise NodestageError(f"{self._store.url} holds no files. Check the path and its mount.")
        return listing

    def _stage_current(self) -> None:
        listed_at = time.time()
        listing = self._list()
        if not self._dataset.immutable and not all(file.version for file in listing.files):
            self._journal.notice(
                f"{self._store.url} gives no version or date, so it is copied anew every time. "
                "If it never changes, set `immutable: true`.",
                warning=True,
            )
        lease = self._lease = self._cache.lease(self.source_id, fingerprint(listing))
        entry = lease.entry
        with Lock(entry.filling) as filling:
            self._wait_for(filling, entry)
            if entry.published:
                self._withdraw_if_tampered(lease)
            if not entry.published:
                entry.update(source=self._store.url, listed_at=listed_at)
                origin = Origin(self._store, self._progress, self._warn)
                try:
                    Filler(self._cache, entry, origin, self._dataset.unpack).fill(
                        listing, self._stop
                    )
                finally:
                    self._origin_bytes += origin.read_bytes
            elif self._has_other_versions(entry):
                entry.update(listed_at=listed_at)
        self._cache.evict_superseded()

    def _has_other_versions(self, entry: Entry) -> bool:
        return sum(e.source_id == entry.source_id for e in self._cache.entries()) > 1

    def _wait_for(self, filling: Lock, entry: Entry) -> None:
        """Another run may be filling the same entry. Wait for as long as it makes progress."""
        seen, seen_at = None, time.monotonic()
        while not filling.acquire():
            facts = entry.facts()
            if seen is None and not entry.published:
                self._journal.notice(f"waiting for another run that is staging {self._name}")
            if facts != seen:
                seen, seen_at = facts, time.monotonic()
            if time.monotonic() - seen_at > _OTHER_FILLER_SILENT_S:
                raise NodestageError(
                    f"another run is staging {self._store.url} and has written nothing for "
                    f"{_OTHER_FILLER_SILENT_S} s. End that run, and try again."
                )
            if self._stop.wait(0.1):
                raise Stopped("Stopped on request.")

    def _withdraw_if_tampered(self, lease: Lease) -> None:
        """Sites purge old files from scratch disks, and root writes through read-only modes."""
        entry = lease.entry
        facts = entry.facts()
        files, size_bytes = census(entry.data)
        if (files, size_bytes) == (facts.files, facts.bytes):
            return
        if self._cache.unpublish(entry, lease.lock):
            self._journal.notice(f"the cached copy of {self._name} was altered; mending it")
        elif files < facts.files or size_bytes < facts.bytes:
            raise NodestageError(
                f"files are missing from {entry.data}, which another run is using. "
                "End that run, and try again: the copy is then mended."
            )

    def _warn(self, text: str) -> None:
        self._journal.notice(text, warning=True)

    def _progress(self, done_bytes: int, total_bytes: int) -> None:
        self._journal.emit(
            "progress", phase="stage", dataset=self._name, done=done_bytes, total=total_bytes
        )

    def _report(self, entry: Entry) -> wire.Json:
        assert self._began is not None
        facts = entry.facts()
        return {
            "path": str(entry.data),
            "files": facts.files,
            "bytes": facts.bytes,
            "origin_bytes": self._origin_bytes,
            "peer_bytes": 0,
            "seconds": round(time.monotonic() - self._began, 3),
            "fingerprint": entry.fingerprint,
            "digest": facts.digest,
        }
