"""Listing a source on behalf of all nodes, and settling the terms on which they stage it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from nodestage.errors import NodestageError
from nodestage.node.cache.cache import Cache
from nodestage.node.context import Context
from nodestage.node.staging.plan import StagingPlan
from nodestage.node.staging.repartition import repartition
from nodestage.node.staging.selection import Selection, weigh
from nodestage.node.transfer.manifest import Manifest, cut_units, fingerprint
from nodestage.node.transfer.roles import choose_readers
from nodestage.protocol.codec import Json, digest
from nodestage.protocol.job import ResolvedDataset
from nodestage.stores import Listing, Store
from nodestage.stores.base import retrying
from nodestage.system.parallel import in_parallel
from nodestage.system.units import format_size

_ASKED_AT_ONCE = 64
# Shares come out a little uneven, and a disk needs room for checkpoints too.
_USABLE_SHARE = 0.95
_MOST_REDEALT = 10_000_000  # files, whose owners must fit in one message

Ask = Callable[[int, Json], Json | None]
Fetch = Callable[[int, str], Manifest | None]


class Lister:
    def __init__(
        self, context: Context, dataset: ResolvedDataset, store: Store, source_id: str
    ) -> None:
        self.manifests: dict[str, Manifest] = {}  # by fingerprint; the newest only
        self._context = context
        self._dataset = dataset
        self._store = store
        self._source_id = source_id
        self._selection = Selection(dataset, store.basename)

    @property
    def _cache(self) -> Cache:
        return self._context.cache

    def listing(self) -> Listing:
        listing, selection = retrying(self._store.scan, self._context.stop), self._selection
        if selection.narrows:
            listing.files.keep(
                lambda path: not path or selection.allows(path, selection.unpacks(path))
            )
            listing.empty_folders.clear()
        if not listing.files:
            raise NodestageError(selection.why_empty(self._store.url))
        listing.files.sort()
        return listing

    def fingerprint(self) -> str:
        listing = self.listing()
        return fingerprint(listing, self._store.ranges)

    def settle(self, nodes: list[int], ask: Ask, fetch: Fetch) -> Json:
        """The terms for these nodes, as JSON. `fetch` gets the manifest of a node's own copy."""
        listed_at, version, make_manifest, sample = self._version()
        question = {"ask": "holdings", "fingerprint": version, "sample": sample}
        answers = in_parallel(lambda node: ask(node, question), nodes, _ASKED_AT_ONCE)
        heard = {node: answer for node, answer in zip(nodes, answers, strict=True) if answer}
        out = [node for node in range(len(self._context.job.nodes)) if node not in heard]
        seeds = [node for node, answer in heard.items() if answer["has"]]
        if len(seeds) == len(nodes) and not self._dataset.partition:
            return asdict(StagingPlan(version, listed_at, seeds, [], out))
        manifest = make_manifest()
        self.manifests = {version: manifest}
        able = [node for node, answer in heard.items() if answer["sees_source"]]
        # One that holds an older version reads only what has changed.
        able = [node for node in able if heard[node]["has_older"]] or able
        readers = choose_readers(able, manifest.count, self._context.job.origin_requests)
        weights = self._weights(manifest, heard) if self._dataset.partition else []
        terms = StagingPlan(version, listed_at, seeds, readers, out, weights)
        return asdict(self._dealt(terms, manifest, heard, fetch) if weights else terms)

    def _dealt(
        self, terms: StagingPlan, manifest: Manifest, heard: dict[int, Json], fetch: Fetch
    ) -> StagingPlan:
        ranks = [node.ranks for node in self._context.job.nodes]

        def done(terms: StagingPlan) -> list[int]:
            return [
                node for node in terms.seeds if heard[node]["share"] == terms.share(ranks, node)
            ]

        as_before = replace(terms, deal=(heard[0]["share"] or {}).get("deal", ""))
        if len(done(as_before)) == len(ranks):
            return as_before
        if len(ranks) > 1 and manifest.files <= _MOST_REDEALT:
            copies = {node: each["same_seat"] for node, each in heard.items() if each["same_seat"]}
            found = in_parallel(lambda node: fetch(node, copies[node]), copies, _ASKED_AT_ONCE)
            held = {node: its.listed() for node, its in zip(copies, found, strict=True) if its}
            if held and (
                owners := repartition(manifest.listed(), held, self._selection, terms.weights)
            ):
                terms = replace(terms, owners=owners, deal=digest(owners))
        return replace(terms, seeds=done(terms))

    def remake(self, version: str) -> bool:
        """List again for a manifest that no peer can give. False if the source has moved on."""
        _, found, make_manifest, _ = self._version()
        self.manifests = {found: make_manifest()}
        return found == version

    def _version(self) -> tuple[float, str, Callable[[], Manifest], list[Any] | None]:
        trusted = self._dataset.immutable and not self._dataset.partition
        if lease := self._cache.lease_newest(self._source_id) if trusted else None:
            entry, facts = lease.entry, lease.entry.facts()
            stored = Manifest.stored_at(entry.manifest)
            lease.release()
            if stored:
                return facts.listed_at, entry.fingerprint, lambda: stored, None
        listed_at, listing, ranges = time.time(), self.listing(), self._store.ranges
        if not trusted and not listing.files.versioned:
            self._context.journal.notice(
                f"{self._store.url} gives no version or date, so it is copied anew every time. "
                "If it never changes, set `immutable: true`, which needs `placement: replicate`.",
                warning=True,
            )

        def make_manifest() -> Manifest:
            units = cut_units(listing.files, len(listing.files), ranges, self._selection.unpacks)
            return Manifest.build(units, listing.empty_folders, self._cache.scratch.root)

        sample = list(next(iter(listing.files))) if self._store.is_local else None
        return listed_at, fingerprint(listing, ranges), make_manifest, sample

    def _weights(self, manifest: Manifest, heard: dict[int, Json]) -> list[float]:
        nodes = self._context.job.nodes
        if absent := [node.name for index, node in enumerate(nodes) if index not in heard]:
            raise NodestageError(
                f"The data cannot be shared out, because {', '.join(absent)} cannot be reached "
                "from this node. `nodestage doctor` tests the network."
            )
        if blind := [
            nodes[index].name for index, answer in heard.items() if not answer["sees_source"]
        ]:
            raise NodestageError(
                f"Each node reads its own share, and {', '.join(blind)} does not see "
                f"{self._store.url} as the first node does. Use a shared path, or a URL."
            )
        ranks, answers = [node.ranks for node in nodes], list(heard.values())
        # Free space drifts, and new shares would mean copying again.
        before = answers[0]["share"]
        alike = before and all(a["share"] == {**before, "index": i} for i, a in enumerate(answers))
        if alike and before["ranks"] == ranks:
            return list(before["weights"])
        rooms = [answer["room_bytes"] * _USABLE_SHARE for answer in answers]
        size_bytes = 1 if manifest.archives and self._selection.narrows else manifest.space.bytes
        if weights := weigh(ranks, rooms, size_bytes):
            return weights
        free = ", ".join(
            f"{n.name} {format_size(max(r, 0))}" for n, r in zip(nodes, rooms, strict=True)
        )
        raise NodestageError(
            f"{self._store.url} needs at least {format_size(size_bytes)}, and the nodes have room "
            f"for less ({free}). Add nodes, or narrow it with `include` or `exclude`."
        )
