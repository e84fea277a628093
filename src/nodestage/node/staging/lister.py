"""Listing a source on behalf of all nodes, and making the plan by which they stage it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nodestage.errors import NodestageError, NotFound
from nodestage.node.cache.cache import Cache
from nodestage.node.cache.entry import Entry
from nodestage.node.context import Context
from nodestage.node.staging.head_start import HeadStart
from nodestage.node.staging.job_version import JobVersion, VersionRecord, changed_files
from nodestage.node.staging.repartition import own_files, repartition
from nodestage.node.staging.selection import Selection, weigh
from nodestage.node.streaming.files import why_not_streamed
from nodestage.node.transfer.manifest import Manifest, cut_units, fingerprint
from nodestage.node.transfer.roles import choose_readers
from nodestage.protocol.codec import digest
from nodestage.protocol.job import ResolvedDataset
from nodestage.protocol.peers import Holdings, Sample, StagingPlan
from nodestage.stores import FileInfo, Listing, Source
from nodestage.stores.base import Files, Search
from nodestage.stores.retries import retrying
from nodestage.system.parallel import in_parallel
from nodestage.system.units import format_size

_ASKED_AT_ONCE = 64
# Shares come out a little uneven, and a disk needs space for checkpoints too.
_USABLE_FRACTION = 0.95
_MOST_REPARTITIONED = 10_000_000  # files, whose owners must fit in one message

AskHoldings = Callable[[int, str, Sample | None], Holdings | None]
FetchManifest = Callable[[int, str], Manifest | None]  # of a node's own copy


class _Version(NamedTuple):
    """What a source was found to hold."""

    fingerprint: str
    listed_at: float
    make_manifest: Callable[[], Manifest]
    sample: Sample | None


_LEFT_FOR_A_STREAM = 0.1  # of the room, for each later one, by a stream that is to be whole


class Lister:
    def __init__(
        self, context: Context, dataset: ResolvedDataset, source: Source, source_id: str
    ) -> None:
        self.manifests: dict[str, Manifest] = {}  # by fingerprint; the newest only
        self.job_version: JobVersion | None = None  # to stage, whatever the source now holds
        self.head_start: HeadStart | None = None  # for the next listing that a plan is made from
        self._context = context
        self._dataset = dataset
        self._source = source
        self._source_id = source_id
        self._selection = Selection(dataset, source.basename)

    @property
    def _cache(self) -> Cache:
        return self._context.cache

    def listing(self, head_start: HeadStart | None = None) -> Listing:
        selection = self._selection
        search = Search(selection.wants, head_start.add) if head_start else Search(selection.wants)
        listing = retrying(lambda: self._source.scan(search), self._context.stop)
        if selection.narrows:
            listing.files.keep(selection.wants)
            listing.empty_folders.clear()
        if not listing.files:
            raise NodestageError(selection.why_empty(self._source.url))
        checksum = self._dataset.checksum or listing.details.checksums.get("")
        if checksum and len(listing.files) == 1 and not listing.files.versioned:
            listing.files = Files(file._replace(version=checksum) for file in listing.files)
        listing.files.sort()
        return listing

    def fingerprint(self) -> str:
        return fingerprint(self.listing())

    def make_plan(self, nodes: list[int], ask: AskHoldings, fetch: FetchManifest) -> StagingPlan:
        """List the source, ask these nodes what they hold, and decide who reads what."""
        if not (record := self._kept_record()):
            return self._plan(self._version(self.head_start), nodes, ask, fetch)
        try:
            current = self._version()
        except NotFound:
            current = None
        if not current or current.fingerprint != record.fingerprint:
            sample = current.sample if current else None
            kept = _Version(
                record.fingerprint, time.time(), lambda: self._kept_manifest(record), sample
            )
            plan = self._plan(kept, nodes, ask, fetch)
            if self._can_be_had(plan, current):
                self._context.journal.notice(
                    f"{self._source.url} has moved on, or cannot show that it has not. The job "
                    "keeps the version that its checkpoints were made with. To take the new one, "
                    "run with --accept-changes or --fresh.",
                    warning=True,
                )
                return replace(plan, last_seen_at=record.listed_at)
        assert current
        return self._plan(current, nodes, ask, fetch)

    def _kept_record(self) -> VersionRecord | None:
        """Find the job's version in `output`. That of a 0.1 job is known only from its copy."""
        if not (wanted := self.job_version):
            return None
        copies = (
            e.facts()
            for e in self._cache.entries()
            if e.source_id == self._source_id and e.published
        )
        same = (VersionRecord(f.listing, f.listed_at) for f in copies if f.digest == wanted.digest)
        return wanted.record() or next(same, None)

    def _kept_manifest(self, record: VersionRecord) -> Manifest:
        assert self.job_version
        own = Entry(self._cache.scratch.datasets / f"{self._source_id}-{record.fingerprint}")
        found = Manifest.stored_at(own.manifest) or self.job_version.manifest(
            record, self._cache.scratch.root
        )
        if not found:
            raise self._cannot_be_had("its list of files in `output` is missing or damaged")
        return found

    def _can_be_had(self, plan: StagingPlan, current: _Version | None) -> bool:
        """Whether the source still has what the nodes lack of the job's version. If not, raise.

        False means that its files may only have been written anew, which a new copy's digest shows.
        """
        if plan.seeds and (not plan.weights or len(plan.seeds) == len(plan.weights)):
            return True
        if not current:
            raise self._cannot_be_had("the nodes lack it, and the source is gone")
        before, now = self.manifests[plan.fingerprint], current.make_manifest()
        may_be_the_same = not plan.weights and before.files == now.files
        unchanged = True
        for wanted in self._to_be_read(plan, before):
            for file, successor in changed_files(wanted, now.listed()):
                unchanged = False
                if not (
                    may_be_the_same
                    and successor
                    and (successor.size == file.size or before.archives)
                ):
                    url, what = (
                        self._source.url_of(file.path),
                        "has changed" if successor else "is gone",
                    )
                    raise self._cannot_be_had(f"the nodes lack it, and {url} {what}")
        return unchanged

    def _to_be_read(self, plan: StagingPlan, manifest: Manifest) -> Iterator[Iterator[FileInfo]]:
        if not plan.seeds:
            yield manifest.listed()
            return
        for node in set(range(len(plan.weights))) - set(plan.seeds):
            selection = Selection(self._dataset, self._source.basename, plan.weights, node)
            yield own_files(manifest.listed(), plan.owners, selection, node)

    def _cannot_be_had(self, why: str) -> NodestageError:
        return NodestageError(
            f"The job's checkpoints were made with an earlier version of {self._source.url}, which "
            f"cannot be had: {why}. Go on with the source as it is now with --accept-changes, or "
            "start over with --fresh, which keeps the checkpoints aside."
        )

    def _plan(
        self, found: _Version, nodes: list[int], ask: AskHoldings, fetch: FetchManifest
    ) -> StagingPlan:
        version, listed_at, make_manifest, sample = found
        answers = in_parallel(lambda node: ask(node, version, sample), nodes, _ASKED_AT_ONCE)
        holdings = {node: answer for node, answer in zip(nodes, answers, strict=True) if answer}
        absent = [node for node in range(len(self._context.job.nodes)) if node not in holdings]
        seeds = [node for node, held in holdings.items() if held.has_version]
        if len(seeds) == len(nodes) and not self._dataset.partition:
            return StagingPlan(version, listed_at, seeds, [], absent)
        manifest = make_manifest()
        self.manifests = {version: manifest}
        able = [node for node, held in holdings.items() if held.sees_source]
        # One that holds an older version reads only what has changed.
        able = [node for node in able if holdings[node].has_any_version] or able
        readers = choose_readers(able, manifest.count, self._context.job.origin_requests)
        weights = self._weights(manifest, holdings) if self._dataset.partition else []
        plan = StagingPlan(version, listed_at, seeds, readers, absent, weights)
        if self._dataset.stream:
            plan = self._for_stream(plan, manifest, holdings)
        if self.head_start and not seeds:
            plan = replace(plan, read_early=self.head_start.units_read(manifest))
        return self._with_owners(plan, manifest, holdings, fetch) if weights else plan

    def _for_stream(
        self, plan: StagingPlan, manifest: Manifest, holdings: dict[int, Holdings]
    ) -> StagingPlan:
        """Make it a stream's plan, unless the dataset is better staged first, or has to be."""
        job, url = self._context.job, self._source.url
        if why := why_not_streamed(manifest):
            self._context.journal.notice(f"{url} cannot be streamed, as {why}. It is staged first")
            return plan
        streams = [dataset for dataset in job.datasets.values() if dataset.stream]
        later = len(streams) - 1 - [each is self._dataset for each in streams].index(True)
        most = max(1 - _LEFT_FOR_A_STREAM * later, 1 / (later + 1))
        size_bytes, rooms, fits = manifest.space.bytes, [0] * len(job.nodes), True
        for node, held in holdings.items():
            rooms[node] = int(
                size_bytes if held.has_version else held.available_bytes / (later + 1)
            )
            fits &= held.has_version or size_bytes <= held.available_bytes * most
        if fits and not job.training:
            return plan
        able = [node for node, held in holdings.items() if held.sees_source or plan.seeds]
        readers = able[: job.origin_requests]
        return replace(plan, readers=readers, streams=True, rooms=[] if fits else rooms)

    def _with_owners(
        self,
        plan: StagingPlan,
        manifest: Manifest,
        holdings: dict[int, Holdings],
        fetch: FetchManifest,
    ) -> StagingPlan:
        """Complete a partitioned dataset's plan, so that samples stay on the nodes they are on."""
        ranks = [node.ranks for node in self._context.job.nodes]

        def seeds_of(plan: StagingPlan) -> list[int]:
            return [node for node in plan.seeds if holdings[node].share == plan.share(ranks, node)]

        first = holdings[0].share
        as_before = replace(plan, owners_digest=first.owners_digest if first else "")
        if len(seeds_of(as_before)) == len(ranks):
            return as_before
        if len(ranks) > 1 and manifest.files <= _MOST_REPARTITIONED:
            copies = {n: each.earlier_share for n, each in holdings.items() if each.earlier_share}
            found = in_parallel(lambda node: fetch(node, copies[node]), copies, _ASKED_AT_ONCE)
            held = {node: its.listed() for node, its in zip(copies, found, strict=True) if its}
            if held and (
                owners := repartition(manifest.listed(), held, self._selection, plan.weights)
            ):
                plan = replace(plan, owners=owners, owners_digest=digest(owners))
        return replace(plan, seeds=seeds_of(plan))

    def remake(self, version: str) -> bool:
        """List again for a manifest that no peer can give. False if the source has moved on."""
        found = self._version()
        self.manifests = {found.fingerprint: found.make_manifest()}
        return found.fingerprint == version

    def _version(self, head_start: HeadStart | None = None) -> _Version:
        """List the source, unless it is immutable and this node has a copy."""
        trusted = self._dataset.is_trusted
        if lease := self._cache.lease_newest(self._source_id) if trusted else None:
            entry, facts = lease.entry, lease.entry.facts()
            stored = Manifest.stored_at(entry.manifest)
            lease.release()
            if stored:
                return _Version(entry.fingerprint, facts.listed_at, lambda: stored, None)
        listed_at, listing = time.time(), self.listing(head_start)
        if not trusted and not listing.files.versioned:
            self._context.journal.notice(
                f"{self._source.url} gives no version or date, so it is copied anew every time. "
                "If it never changes, set `immutable: true`, which needs `placement: replicate`.",
                warning=True,
            )

        def make_manifest() -> Manifest:
            files, folder = listing.files, self._cache.scratch.root
            units = cut_units(
                files, len(files), not listing.details.lacks_ranges, self._selection.unpacks
            )
            return Manifest.build(units, listing.empty_folders, listing.details, folder)

        sample = (
            Sample(next(iter(listing.files)), listing.details) if self._source.is_local else None
        )
        return _Version(fingerprint(listing), listed_at, make_manifest, sample)

    def _weights(self, manifest: Manifest, holdings: dict[int, Holdings]) -> list[float]:
        """Return each node's fraction of a partitioned dataset."""
        nodes = self._context.job.nodes
        if absent := [node.name for index, node in enumerate(nodes) if index not in holdings]:
            raise NodestageError(
                f"The data cannot be shared out, because {', '.join(absent)} cannot be reached "
                "from this node. `nodestage doctor` tests the network."
            )
        if blind := [
            nodes[index].name for index, answer in holdings.items() if not answer.sees_source
        ]:
            raise NodestageError(
                f"Each node reads its own share, and {', '.join(blind)} does not see "
                f"{self._source.url} as the first node does. Use a shared path, or a URL."
            )
        ranks, answers = [node.ranks for node in nodes], list(holdings.values())
        # Free space drifts, and new shares would mean copying again.
        before = answers[0].share
        alike = before and all(a.share == replace(before, index=i) for i, a in enumerate(answers))
        if before and alike and before.ranks == ranks:
            return before.weights
        capacities = [answer.available_bytes * _USABLE_FRACTION for answer in answers]
        size_bytes = 1 if manifest.archives and self._selection.narrows else manifest.space.bytes
        if weights := weigh(ranks, capacities, size_bytes):
            return weights
        free = ", ".join(
            f"{n.name} {format_size(max(r, 0))}" for n, r in zip(nodes, capacities, strict=True)
        )
        raise NodestageError(
            f"{self._source.url} needs at least {format_size(size_bytes)}, and the nodes have room "
            f"for less ({free}). Add nodes, or narrow it with `include` or `exclude`."
        )
