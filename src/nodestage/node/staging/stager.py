"""The stage step: a leased, published copy of one dataset, read from the source only if need be."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable

from nodestage.errors import NodestageError, NotTheData, SourceChanged, Stopped, TransientError
from nodestage.node.cache.cache import Lease
from nodestage.node.cache.entry import Entry
from nodestage.node.cache.eviction import NoSpace
from nodestage.node.cache.ledger import RangeCheck, is_intact, is_long_enough
from nodestage.node.context import Context
from nodestage.node.staging.fill import Filler
from nodestage.node.staging.job_version import JobVersion
from nodestage.node.staging.joined import open_dataset
from nodestage.node.staging.lister import Lister
from nodestage.node.staging.peer_service import PeerService
from nodestage.node.staging.repartition import own_files
from nodestage.node.staging.selection import Selection
from nodestage.node.staging.streamed import StreamedDataset
from nodestage.node.streaming.files import why_not_streamed
from nodestage.node.transfer.manifest import Manifest, cut_units
from nodestage.node.transfer.meter import Meter
from nodestage.node.transfer.origin import OriginReader
from nodestage.node.transfer.relay import Relay
from nodestage.node.transfer.roles import Roles
from nodestage.node.transfer.swarm import Swarm
from nodestage.output.folder import Output
from nodestage.protocol.codec import digest
from nodestage.protocol.packages import is_packages
from nodestage.protocol.peers import Share, StagingPlan
from nodestage.protocol.replies import HubCopy, StagedDataset
from nodestage.protocol.streaming import Placement
from nodestage.stores import FileInfo
from nodestage.stores.hub_names import HubName
from nodestage.system.deadline import Deadline
from nodestage.system.files import Lock


class Stager:
    """One dataset on one node. Its byte counts and its clock run on across retries."""

    def __init__(self, context: Context, name: str) -> None:
        self._context = context
        self._name = name
        self._dataset = dataset = context.dataset(name)
        self._source = open_dataset(context, name)
        self._cache = context.cache
        self._meter = Meter(name, context.journal)
        self._since_start: Deadline | None = None
        self.streamed: StreamedDataset | None = None
        self._lease: Lease | None = None
        self._outdated: float | None = None  # when the listing was made that the source has left
        chosen = [dataset.include, dataset.exclude, dataset.partition and dataset.everywhere]
        chosen += [[dataset.checksum]] if dataset.checksum else []
        # Packages are named for their contents, so jobs share them whatever their `output`.
        identity = name if is_packages(name) else self._source.identity
        self.source_id = digest([identity, dataset.unpack, chosen])
        self._lister = Lister(context, dataset, self._source, self.source_id)
        self.peers = PeerService(
            context, name, self._source, self.source_id, self._lister, self._meter
        )

    def stage(
        self, cached_only: bool = False, stop_if_asked: Callable[[], None] | None = None
    ) -> StagedDataset | None:
        """Get and lease a copy. With `cached_only`, copy nothing: return None if there is none."""
        self._since_start = self._since_start or Deadline()
        self._release_lease(drop=False)
        # A stream's peers may need this node's copy, so it takes part in their plan.
        trusted = self._dataset.is_trusted and not self._dataset.stream
        if cached_only or (trusted and not self._may_need_an_older_copy()):
            self._lease = self._cache.lease_newest(self.source_id)
        if self._lease is None and not cached_only:
            try:
                self._stage_current(stop_if_asked or self._context.refuse_if_stopping)
            except NoSpace as error:
                self._abandon()
                if error.may_pass:
                    raise TransientError(f"dataset {self._name} {error}") from error
                alone = " With more nodes," * (len(self._context.job.nodes) == 1)
                hint = f"{alone} `placement: partition` would give each node only a share."
                hint += " With `placement: stream` it need not fit."
                hint *= not (self._dataset.partition or self._dataset.stream)
                raise NodestageError(f"dataset {self._name} {error}{hint}") from error
            except (Stopped, TransientError):
                raise
            except NodestageError as error:
                has_parts = bool(self._lease and any(self._lease.entry.ledger.lines()))
                self._abandon(keep=has_parts and not isinstance(error, NotTheData))
                raise
            finally:
                self.peers.end_head_start()
        return self._describe(self._lease.entry) if self._lease else None

    def finish_stream(self) -> StagedDataset:
        assert self.streamed and self._lease
        self.streamed.finish()
        self._cache.evict_superseded()
        return self._describe(self._lease.entry)

    def _may_need_an_older_copy(self) -> bool:
        """Whether another job has staged a version beside the one that this job began on."""
        copies = [entry for entry in self._cache.entries() if entry.source_id == self.source_id]
        return len(copies) > 1 and any(entry.kept_for(self._job_key).exists() for entry in copies)

    def evict_if_purged(self) -> None:
        """Evict an idle copy that has lost files. Staging would trust it, if it is immutable."""
        ours = [e for e in self._cache.entries() if e.source_id == self.source_id and e.published]
        with contextlib.suppress(FileNotFoundError):  # another run has just done so
            purged = {e.key for e in ours if e.count_files()[0] < e.facts().files}
            self._cache.evict(lambda entry: entry.key in purged)

    def still_is(self, known_fingerprint: str) -> bool:
        """Whether the source has not changed since it had that fingerprint."""
        return self._dataset.immutable or self._lister.fingerprint() == known_fingerprint

    def stay_with(self, output: Output, content_digest: str) -> None:
        """Have the nodes stage the version with this digest, whatever the source now holds."""
        self._lister.job_version = JobVersion(output, self.source_id, content_digest)

    def record_version(self, output: Output, staged: StagedDataset) -> None:
        """Store in `output` what it takes to stage this version again."""
        version = JobVersion(output, self.source_id, staged.digest)
        known = version.record()
        if self._lease and not (known and known.fingerprint == staged.fingerprint):
            entry = self._lease.entry
            manifest = (
                self._lister.manifests.get(staged.fingerprint)
                if self._dataset.partition
                else Manifest.stored_at(entry.manifest)
            )
            if manifest:
                version.save(staged.fingerprint, entry.facts().listed_at, manifest)

    def keep_copy(self, keep: bool) -> None:
        """Say whether the job will want this copy again, even after the source has changed."""
        entry = self._lease.entry if keep and self._lease else None
        self._cache.keep_for_job(self._job_key, self.source_id, entry)

    @property
    def _job_key(self) -> str:
        return digest(self._context.job.output)

    def release(self, *, drop: bool) -> None:
        self.peers.close("it has left")
        self._release_lease(drop)

    def _release_lease(self, drop: bool) -> None:
        streamed, self.streamed = self.streamed, None
        if streamed:
            streamed.close()
        if self._lease:
            key = self._lease.entry.key
            self._lease.release()
            self._lease = None
            if drop:
                self._cache.evict(lambda e: e.key == key and not self._cache.is_pinned(e))

    def _abandon(self, keep: bool = False) -> None:
        """Give back the space of a copy that cannot be finished."""
        self.peers.close("its own staging has failed")
        self._release_lease(drop=not keep and not (self._lease and self._lease.entry.published))

    def _stage_current(self, stop_if_asked: Callable[[], None]) -> None:
        with self.peers.preparing():
            plan = self.peers.get_plan(self._outdated)
            share = plan.share([n.ranks for n in self._context.job.nodes], self._context.index)
            lease = self._lease = self._lease_for(plan, share)
            self.peers.open(entry := lease.entry)
        with contextlib.ExitStack() as held:
            filling = held.enter_context(Lock(entry.filling))
            self._wait_for(filling, entry)
            if entry.published and not self.peers.has_counted(entry):
                self._withdraw_if_tampered(lease)
            if not entry.published:
                entry.update(
                    source=self._source.url,
                    listed_at=plan.last_seen_at or plan.listed_at,
                    listing=plan.fingerprint,
                    share=share,
                )
                try:
                    if plan.streams:
                        self._stream(entry, plan, held, stop_if_asked)
                    else:
                        self._fill(entry, plan, stop_if_asked)
                except SourceChanged:
                    self._outdated = plan.listed_at
                    self.peers.close("the source has changed")
                    raise
            elif (
                not plan.last_seen_at
                and sum(e.source_id == entry.source_id for e in self._cache.entries()) > 1
            ):
                entry.update(listed_at=plan.listed_at)
        if plan.streams and not self.streamed:  # for its peers, and so that all ranks act alike
            self._stream(entry, plan, contextlib.ExitStack(), stop_if_asked)
        if self._context.job.training:
            self.keep_copy(entry.kept_for(self._job_key).exists())  # and no other version
        self._cache.evict_superseded()

    def _lease_for(self, plan: StagingPlan, share: Share | None) -> Lease:
        """Lease the entry. A stream's window is one run's alone, and a later run takes it over."""
        if share:
            return self._cache.lease(self.source_id, digest([plan.fingerprint, share.to_stored()]))
        if not plan.rooms or self._context.index in plan.seeds:
            return self._cache.lease(self.source_id, plan.fingerprint)
        windows = (digest([plan.fingerprint, "window", n]) for n in itertools.count())
        return self._cache.lease_unused(self.source_id, windows)

    def _stream(
        self,
        entry: Entry,
        plan: StagingPlan,
        filling: contextlib.ExitStack,
        stop_if_asked: Callable[[], None],
    ) -> None:
        """Begin the stream. It takes over `filling`, which holds the entry's lock."""
        context, filler = self._context, None
        manifest = Manifest.stored_at(entry.manifest) or self.peers.get_manifest(plan)
        store = self._source.store_for(manifest.details)
        origin = OriginReader(store, self._meter, context.job, len(plan.readers) or 1)
        if not entry.published:
            selection = Selection(self._dataset, self._source.basename)
            filler = Filler(context, entry, manifest, origin, selection)
            # Its files are read through when they are first wanted, so that no rank waits for all.
            self._prepare(filler, is_long_enough, from_older=not plan.rooms)
        self.streamed = StreamedDataset(
            context, self._name, plan, entry, manifest, origin, filler, filling
        )
        self.streamed.get_ready(stop_if_asked, for_ranks=bool(context.job.training))

    def _prepare(self, filler: Filler, check: RangeCheck, from_older: bool) -> None:
        older = self._cache.lease_newest(self.source_id) if from_older else None
        try:
            filler.prepare(older.entry if older else None, self._lister.head_start, check)
        finally:
            self.peers.end_head_start()
            if older:
                older.lock.close()

    def _fill(self, entry: Entry, plan: StagingPlan, stop_if_asked: Callable[[], None]) -> None:
        context, node = self._context, self._context.index
        count = len(context.job.nodes)
        selection = Selection(self._dataset, self._source.basename, plan.weights, node)
        roles = Roles(
            count, [seed for seed in plan.seeds if seed != node], plan.readers, plan.read_early
        )
        excluded = set(plan.absent)
        if plan.weights:  # shares have nothing in common, so each is read by its own node
            roles, excluded = Roles(count, [], [node]), set(range(count))
        with self.peers.preparing():
            manifest = Manifest.stored_at(entry.manifest) or self._own_manifest(plan, selection)
            readers = len(plan.readers) or 1
            if plan.weights:  # one archive has one reader, at the top of the relay
                readers = 1 if manifest.count == len(manifest.archives) else count
            store = self._source.store_for(manifest.details)
            origin = OriginReader(store, self._meter, context.job, readers)
            if plan.weights and manifest.archives and store.ranges:
                self._relay(origin, manifest, plan)
            filler = Filler(context, entry, manifest, origin, selection)
            self._prepare(filler, is_intact, from_older=True)
        swarm = Swarm(context, self._name, entry.key, roles, excluded, self._meter)
        filler.fill(swarm, stop_if_asked, context.job.timing.stall_s)

    def _relay(self, origin: OriginReader, manifest: Manifest, plan: StagingPlan) -> None:
        """Have the archives come down the relay, if other nodes need them too."""
        context = self._context
        nodes = [n for n in range(len(plan.weights)) if n == context.index or n not in plan.seeds]
        archives = [FileInfo(*manifest.unit(number).files[0]) for number in manifest.archives]
        if len(nodes) > 1 and all(file.size for file in archives):
            relay = Relay(context, self._name, plan.fingerprint, origin, archives, nodes)
            origin.relayed, self.peers.relay = relay.stream, relay

    def _own_manifest(self, plan: StagingPlan, selection: Selection) -> Manifest:
        whole = self.peers.get_manifest(plan)
        if not plan.weights:
            return whole
        files = own_files(whole.listed(), plan.owners, selection, self._context.index)
        count = round(whole.files * plan.weights[self._context.index])
        units = cut_units(files, count, not whole.details.lacks_ranges, selection.unpacks)
        return Manifest.build(units, [], whole.details, self._cache.scratch.root)

    def _wait_for(self, filling: Lock, entry: Entry) -> None:
        """Take the lock. Another run that has it is waited for, as long as it makes progress."""
        standstill = Deadline(self._context.job.timing.stall_s)
        for look, _ in enumerate(standstill.polls(0.1, self._context.stop)):
            if filling.acquire():
                return
            if look == 0 and not entry.published:
                self._context.journal.notice(
                    f"waiting for another run that is staging {self._name}"
                )
            standstill.restart_on_progress(entry.facts())
        self._context.refuse_if_stopping()
        raise NodestageError(
            f"another run is staging {self._source.url} and has written nothing for "
            f"{standstill.limit_s:.0f} s. End that run, and try again."
        )

    def _withdraw_if_tampered(self, lease: Lease) -> None:
        """Unpublish a copy whose files or bytes differ from its record, to have it repaired.

        Sites purge old files from scratch disks, and root writes through read-only modes.
        """
        entry = lease.entry
        facts, (files, size_bytes) = entry.facts(), entry.count_files()
        if (files, size_bytes) == (facts.files, facts.bytes):
            return
        if self._cache.unpublish(entry, lease.lock):
            self._context.journal.notice(f"the cached copy of {self._name} was altered; mending it")
        elif files < facts.files or size_bytes < facts.bytes:
            raise NodestageError(
                f"files are missing from {entry.data}, which another run is using. "
                "End that run, and try again: the copy is then mended."
            )

    def _describe(self, entry: Entry) -> StagedDataset:
        assert self._since_start is not None
        facts, seconds = entry.facts(), round(self._since_start.elapsed_s, 3)
        if self.streamed:
            return self.streamed.describe(seconds, facts.listing)
        placement, is_known_by_listing = None, bool(facts.share)
        if self._dataset.stream:
            manifest = Manifest.stored_at(entry.manifest)
            if is_known_by_listing := bool(manifest and not why_not_streamed(manifest)):
                placement = Placement()
        elif facts.share:
            placement = Placement(everywhere=self._dataset.everywhere)
        return StagedDataset(
            path=str(entry.data),
            files=facts.files,
            bytes=facts.bytes,
            origin_bytes=self._meter.origin_bytes,
            peer_bytes=self._meter.peer_bytes,
            seconds=seconds,
            fingerprint=facts.listing,
            # Shares differ, and a stream has to be known before it has been read.
            digest=facts.listing if is_known_by_listing else facts.digest,
            share=facts.share.weight if facts.share else None,
            hub=self._hub_copy(entry),
            placement=placement,
        )

    def _hub_copy(self, entry: Entry) -> HubCopy | None:
        """Say which folder of which commit the copy is, if it is from the Hub and not unpacked."""
        is_from_hub = HubName.of(self._context.source(self._name).url)
        manifest = Manifest.stored_at(entry.manifest) if is_from_hub else None
        if not manifest or not manifest.details.commit or manifest.archives:
            return None
        url = self._source.store_for(manifest.details).url
        is_one_file = not next(manifest.listed()).path
        return HubCopy(url.rpartition("/")[0] if is_one_file else url, manifest.details.commit)
