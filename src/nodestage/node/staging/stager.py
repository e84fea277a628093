"""The stage step: a leased, published copy of one dataset, read from the source only if need be."""

from __future__ import annotations

import time

from nodestage.errors import NodestageError, SourceChanged, Stopped, TransientError
from nodestage.node.cache.cache import Lease
from nodestage.node.cache.entry import Entry
from nodestage.node.cache.eviction import NoRoom
from nodestage.node.context import Context
from nodestage.node.staging.fill import Filler
from nodestage.node.staging.lister import Lister
from nodestage.node.staging.peer_service import PeerService
from nodestage.node.staging.plan import StagingPlan
from nodestage.node.staging.repartition import own_files
from nodestage.node.staging.selection import Selection
from nodestage.node.transfer.manifest import Manifest, cut_units
from nodestage.node.transfer.meter import Meter
from nodestage.node.transfer.origin import OriginReader
from nodestage.node.transfer.relay import Relay
from nodestage.node.transfer.roles import Roles
from nodestage.node.transfer.swarm import Swarm
from nodestage.protocol.codec import Json, digest
from nodestage.protocol.replies import StagedDataset
from nodestage.stores import FileInfo, open_store
from nodestage.system.files import Lock

_OTHER_FILLER_SILENT_S = 900
_MOST_REQUESTS = 256  # for all nodes together, unless the job says


class Stager:
    """One dataset on one node. Its byte counts and its clock run on across retries."""

    def __init__(self, context: Context, name: str) -> None:
        self._context = context
        self._name = name
        self._dataset = dataset = context.job.datasets[name]
        self._store = open_store(context.secrets.sources[name])
        self._cache = context.cache
        self._meter = Meter(name, context.journal)
        self._began: float | None = None
        self._lease: Lease | None = None
        self._outdated: float | None = None  # when the listing was made that the source has left
        chosen = [dataset.include, dataset.exclude, dataset.partition and dataset.everywhere]
        self.source_id = digest([self._store.identity, dataset.unpack, chosen])
        self._lister = Lister(context, dataset, self._store, self.source_id)
        self.desk = PeerService(
            context, name, self._store, self.source_id, self._lister, self._meter
        )

    def stage(self, cached_only: bool = False) -> StagedDataset | None:
        """With `cached_only`, copy nothing, and return None if there is no copy."""
        self._began = self._began or time.monotonic()
        self._let_go(drop=False)
        if cached_only or (self._dataset.immutable and not self._dataset.partition):
            self._lease = self._cache.lease_newest(self.source_id)
        if self._lease is None and not cached_only:
            try:
                self._stage_current()
            except NoRoom as error:
                self._abandon()
                alone = " With more nodes," * (len(self._context.job.nodes) == 1)
                hint = f"{alone} `placement: partition` would give each node only a share."
                hint *= not self._dataset.partition
                raise NodestageError(f"dataset {self._name} {error}{hint}") from error
            except (Stopped, TransientError):
                raise
            except NodestageError:
                self._abandon(keep=bool(self._lease and any(self._lease.entry.ledger.lines())))
                raise
        return self._report(self._lease.entry) if self._lease else None

    def still_is(self, known_fingerprint: str) -> bool:
        """Whether the source has not changed since it had that fingerprint."""
        return self._dataset.immutable or self._lister.fingerprint() == known_fingerprint

    def release(self, *, drop: bool) -> None:
        self.desk.close("it has left")
        self._let_go(drop)

    def _let_go(self, drop: bool) -> None:
        if self._lease:
            key = self._lease.entry.key
            self._lease.release()
            self._lease = None
            if drop:
                self._cache.evict(lambda e: e.key == key and not self._cache.is_pinned(e))

    def _abandon(self, keep: bool = False) -> None:
        """Give back the room of a copy that cannot be finished."""
        self.desk.close("its own staging has failed")
        self._let_go(drop=not keep and not (self._lease and self._lease.entry.published))

    def _stage_current(self) -> None:
        with self.desk.preparing():
            terms = self.desk.agree(self._outdated)
            share = terms.share([n.ranks for n in self._context.job.nodes], self._context.index)
            version = digest([terms.fingerprint, share]) if share else terms.fingerprint
            lease = self._lease = self._cache.lease(self.source_id, version)
            self.desk.open(entry := lease.entry)
        with Lock(entry.filling) as filling:
            self._wait_for(filling, entry)
            if entry.published and not self.desk.vouches_for(entry):
                self._withdraw_if_tampered(lease)
            if not entry.published:
                facts = {"source": self._store.url, "listing": terms.fingerprint, "share": share}
                entry.update(listed_at=terms.listed_at, **facts)
                try:
                    self._fill(entry, terms)
                except SourceChanged:
                    self._outdated = terms.listed_at
                    self.desk.close("the source has changed")
                    raise
            elif sum(e.source_id == entry.source_id for e in self._cache.entries()) > 1:
                entry.update(listed_at=terms.listed_at)
        self._cache.evict_superseded()

    def _fill(self, entry: Entry, terms: StagingPlan) -> None:
        context, node = self._context, self._context.index
        names = [each.name for each in context.job.nodes]
        selection = Selection(self._dataset, self._store.basename, terms.weights, node)
        roles, out = (
            Roles(len(names), [n for n in terms.seeds if n != node], terms.readers),
            terms.out,
        )
        if terms.weights:  # shares have nothing in common, so each is read by its own node
            roles, out = Roles(len(names), [], [node]), list(range(len(names)))
        request = {"service": "staging", "dataset": self._name, "key": entry.key}
        with self.desk.preparing():
            manifest = Manifest.stored_at(entry.manifest) or self._own_part(terms, selection)
            readers = len(terms.readers) or 1
            if terms.weights:  # one archive has one reader, at the top of the relay
                readers = 1 if manifest.count == len(manifest.archives) else len(names)
            origin = self._origin(readers)
            if terms.weights and manifest.archives and self._store.ranges:
                self._relay(origin, manifest, terms, request)
            filler = Filler(self._cache, entry, manifest, origin, selection)
            older = self._cache.lease_newest(self.source_id)
            try:
                filler.prepare(older.entry if older else None)
            finally:
                if older:
                    older.lock.close()
        swarm = Swarm(node, names, roles, set(out), context.network.dial, request, self._meter)
        filler.fill(swarm, context.stop)

    def _relay(
        self, origin: OriginReader, manifest: Manifest, terms: StagingPlan, request: Json
    ) -> None:
        node, network = self._context.index, self._context.network
        takers = [n for n in range(len(terms.weights)) if n == node or n not in terms.seeds]
        archives = [FileInfo(*manifest.unit(number).files[0]) for number in manifest.archives]
        if len(takers) > 1 and all(file.size for file in archives):
            request = {**request, "key": terms.fingerprint}
            relay = Relay(origin, archives, node, takers, network.dial, request)
            origin.relayed, self.desk.relay = relay.stream, (terms.fingerprint, relay)

    def _own_part(self, terms: StagingPlan, selection: Selection) -> Manifest:
        whole = self.desk.manifest(terms)
        if not terms.weights:
            return whole
        files = own_files(whole.listed(), terms.owners, selection, self._context.index)
        count = round(whole.files * terms.weights[self._context.index])
        units = cut_units(files, count, self._store.ranges, selection.unpacks)
        return Manifest.build(units, [], self._cache.scratch.root)

    def _origin(self, readers: int) -> OriginReader:
        job = self._context.job
        requests = max(1, (job.origin_requests or _MOST_REQUESTS) // readers)
        if not job.origin_requests or self._store.readers == 1:  # or the job may ask for more
            requests = min(requests, self._store.readers)
        bytes_per_s = job.origin_bytes_per_s and job.origin_bytes_per_s / readers
        return OriginReader(self._store, self._meter, requests, bytes_per_s)

    def _wait_for(self, filling: Lock, entry: Entry) -> None:
        """Another run may be filling the same entry. Wait for as long as it makes progress."""
        seen, seen_at = None, time.monotonic()
        while not filling.acquire():
            facts = entry.facts()
            if seen is None and not entry.published:
                self._context.journal.notice(
                    f"waiting for another run that is staging {self._name}"
                )
            if facts != seen:
                seen, seen_at = facts, time.monotonic()
            if time.monotonic() - seen_at > _OTHER_FILLER_SILENT_S:
                raise NodestageError(
                    f"another run is staging {self._store.url} and has written nothing for "
                    f"{_OTHER_FILLER_SILENT_S} s. End that run, and try again."
                )
            if self._context.stop.wait(0.1):
                raise Stopped("Stopped on request.")

    def _withdraw_if_tampered(self, lease: Lease) -> None:
        """Sites purge old files from scratch disks, and root writes through read-only modes."""
        entry = lease.entry
        facts, (files, size_bytes) = entry.facts(), entry.census()
        if (files, size_bytes) == (facts.files, facts.bytes):
            return
        if self._cache.unpublish(entry, lease.lock):
            self._context.journal.notice(f"the cached copy of {self._name} was altered; mending it")
        elif files < facts.files or size_bytes < facts.bytes:
            raise NodestageError(
                f"files are missing from {entry.data}, which another run is using. "
                "End that run, and try again: the copy is then mended."
            )

    def _report(self, entry: Entry) -> StagedDataset:
        assert self._began is not None
        facts = entry.facts()
        return StagedDataset(
            path=str(entry.data),
            files=facts.files,
            bytes=facts.bytes,
            origin_bytes=self._meter.bytes["origin"],
            peer_bytes=self._meter.bytes["peer"],
            seconds=round(time.monotonic() - self._began, 3),
            fingerprint=facts.listing,
            # Shares differ, so a partitioned dataset is known by its listing.
            digest=facts.listing if facts.share else facts.digest,
            share=facts.share["weights"][facts.share["index"]] if facts.share else None,
        )
