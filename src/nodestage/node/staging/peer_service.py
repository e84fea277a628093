"""One dataset's exchanges with the other nodes: what this node asks, and what it answers."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Generator
from typing import TypeVar

from nodestage.errors import NodestageError, Stopped
from nodestage.node.cache.cache import Lease
from nodestage.node.cache.entry import Entry
from nodestage.node.context import Context
from nodestage.node.net.rpc import WithBody
from nodestage.node.staging.head_start import HeadStart
from nodestage.node.staging.lister import Lister
from nodestage.node.staging.selection import Selection
from nodestage.node.staging.slow_calls import SlowCalls, ask_until_done
from nodestage.node.transfer.manifest import DAMAGED, Manifest
from nodestage.node.transfer.meter import Meter
from nodestage.node.transfer.part_server import PartServer
from nodestage.node.transfer.relay import Relay
from nodestage.protocol.peers import (
    ChunkHead,
    GetChunk,
    GetHoldings,
    GetManifest,
    GetOffer,
    GetParts,
    GetPlan,
    HasAnyCopy,
    Holdings,
    ManifestHead,
    NotYet,
    PartOffer,
    PeerError,
    PeerRefusal,
    Sample,
    StagingPlan,
    StagingRequest,
)
from nodestage.protocol.requests import Request
from nodestage.stores import FileInfo, Source, Store
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_parallel

T = TypeVar("T")

_STREAM_DISK_FRACTION = 0.8  # the rest is for checkpoints


class PeerService:
    def __init__(
        self,
        context: Context,
        name: str,
        source: Source,
        source_id: str,
        lister: Lister,
        meter: Meter,
    ) -> None:
        self.relay: Relay | None = None
        self._context = context
        self._timing = context.job.timing
        self._name = name
        self._source = source
        self._source_id = source_id
        self._lister = lister
        self._meter = meter
        self._planning = SlowCalls[StagingPlan](self._timing)
        self._counting = SlowCalls[Holdings](self._timing)
        self._round = 0  # rises when the source changes under a listing
        self._listed_at: float | None = None
        self._server: PartServer | None = None
        self._server_made = threading.Event()  # set for a moment only
        self._offered: Lease | None = None  # the copy that the plan was told of
        self._earlier_share: Entry | None = None  # the newest for this index and these ranks
        self._refusal: PeerRefusal | None = None
        self._preparing = False

    @contextlib.contextmanager
    def preparing(self) -> Generator[None]:
        """Tell peers to wait for this node meanwhile, though its work shows no progress."""
        self._preparing, self._refusal = True, None
        try:
            yield
        finally:
            self._preparing = False

    def open(self, entry: Entry) -> None:
        """Serve this entry's parts, in place of any other's."""
        if not self._server or self._server.entry.key != entry.key:
            self._server = PartServer(entry)
            self._server_made.set()
            self._server_made.clear()
        if self._offered and not self.has_counted(entry):
            self._offered.lock.close()

    def close(self, why: str) -> None:
        """Stop serving, and tell whoever asks why."""
        self._refusal, self._server, self.relay = PeerRefusal(why), None, None
        self.end_head_start()
        if self._offered:
            self._offered.lock.close()
            self._offered = None

    def has_counted(self, entry: Entry) -> bool:
        """Whether the entry's files have just been counted, and found complete."""
        return self._offered is not None and self._offered.entry.key == entry.key

    # Asking

    def get_plan(self, outdated: float | None) -> StagingPlan:
        """Get the plan from the first node, or else make one alone. See `GetPlan`."""
        context = self._context
        if context.network.peers:
            if plan := self._ask(0, GetPlan(self._name, outdated), Deadline()):
                return plan
            self._meter.warn(f"{context.job.nodes[0].name} cannot be reached; staging alone")
        self._offer_head_start([context.index])
        return self._lister.make_plan([context.index], self._ask_holdings, self._fetch_manifest)

    def _offer_head_start(self, nodes: list[int]) -> None:
        """Let the next listing begin to read, where every file will be wanted on this node."""

        def has_any_copy(node: int) -> bool:
            request = HasAnyCopy(self._name)
            if node == context.index:
                return context.network.ask_self(request)
            with contextlib.closing(context.network.dial(node)) as client:
                return client.ask(request) is not False

        context, dataset = self._context, self._context.dataset(self._name)
        self.end_head_start()
        wants_all_now = not (dataset.partition or dataset.stream)
        if context.index == 0 and isinstance(self._source, Store) and wants_all_now:
            self._lister.head_start = HeadStart(
                context,
                self._source,
                Selection(dataset, self._source.basename),
                self._meter,
                is_cold=lambda: not any(in_parallel(has_any_copy, nodes, 64)),
            )

    def end_head_start(self) -> None:
        head_start, self._lister.head_start = self._lister.head_start, None
        if head_start:
            head_start.close()

    def _ask_holdings(self, node: int, version: str, sample: Sample | None) -> Holdings | None:
        """Ask a node what it has. One whose mount hangs while it counts its files is left out."""
        request = GetHoldings(self._name, version, sample)
        return self._ask(node, request, Deadline(self._timing.stuck_s))

    def _ask(
        self, node: int, request: Request[T | NotYet | PeerError], deadline: Deadline
    ) -> T | None:
        """Ask any node. This one is asked directly, and has as long as it takes."""
        context, timing = self._context, self._timing
        if node == context.index:
            return ask_until_done(
                lambda: context.network.ask_self(request), Deadline(), timing, context.stop
            )
        with contextlib.closing(context.network.dial(node)) as client:
            return ask_until_done(lambda: client.ask(request), deadline, timing, context.stop)

    def get_manifest(self, plan: StagingPlan) -> Manifest:
        """Get the whole manifest. It may be large, so it is handed down a binary tree of nodes."""
        index, version = self._context.index, plan.fingerprint
        parent, parent_deadline = (index - 1) // 2, Deadline(self._timing.quick_call_s)
        for _ in Deadline().polls(longest_pause_s=0.05, stop=self._context.stop):
            if version in self._lister.manifests or not index or not self._context.network.peers:
                break
            giver = 0 if parent_deadline.expired or parent in plan.absent else parent
            if found := self._fetch_manifest(giver, version):
                self._lister.manifests = {version: found}
            if found or giver == 0:
                break
        else:
            raise Stopped("Stopped on request.")
        if version not in self._lister.manifests and not self._lister.remake(version):
            raise self._source.changed("")
        return self._lister.manifests[version]

    def _fetch_manifest(self, node: int, version: str) -> Manifest | None:
        with contextlib.closing(self._context.network.dial(node)) as client:
            if head := client.ask(GetManifest(self._name, version)):
                chunks, folder = client.body(head.size_bytes), self._context.cache.scratch.root
                with contextlib.suppress(ConnectionError, *DAMAGED):
                    if (found := Manifest.from_chunks(chunks, folder)).crc32 == head.crc32:
                        return found
        return None

    # Answering

    def answer(self, request: StagingRequest) -> object:
        match request:
            case GetPlan():
                if request.outdated is not None and request.outdated == self._listed_at:
                    self._round, self._listed_at = self._round + 1, None
                return self._planning.answer(self._round, self._plan_for_all)
            case GetHoldings(fingerprint=version, sample=sample):
                return self._counting.answer(version, lambda: self._holdings(version, sample))
            case HasAnyCopy():
                return any(e.source_id == self._source_id for e in self._context.cache.entries())
            case GetManifest():
                return self._send_manifest(request.fingerprint)
            case GetOffer():
                return self._refusal or self._offer(request)
            case GetParts():
                server = self._server
                serves = server and server.entry.key == request.key
                return server.parts(request.wanted) if server and serves else None
            case GetChunk():
                return self._refusal or self._send_chunk(request)

    def _plan_for_all(self) -> StagingPlan:
        def ask(node: int, version: str, sample: Sample | None) -> Holdings | None:
            try:
                return self._ask_holdings(node, version, sample)
            except Stopped:
                raise
            except NodestageError:
                return None  # its own step will say what is wrong with it

        nodes = list(range(len(self._context.job.nodes)))
        self._offer_head_start(nodes)
        plan = self._lister.make_plan(nodes, ask, self._fetch_manifest)
        self._listed_at = plan.listed_at
        return plan

    def _send_manifest(self, version: str) -> WithBody[ManifestHead] | None:
        manifest, server = self._lister.manifests.get(version), self._server
        for entry in (server and server.entry, self._earlier_share):
            if not manifest and entry and entry.fingerprint == version:
                manifest = Manifest.stored_at(entry.manifest)
        if not manifest:
            return None
        return WithBody(
            ManifestHead(manifest.size_bytes, manifest.crc32), manifest.chunks(), is_control=True
        )

    def _offer(self, request: GetOffer) -> PartOffer:
        server, wait_s = self._server, self._timing.long_poll_s
        if server and server.entry.key == request.key:
            ids, complete = server.parts_after(request.known, wait_s if request.wait else 0)
        else:
            self._server_made.wait(wait_s / 10 if server else wait_s)
            ids, complete = [], False
        on_another_dataset = bool(self._context.staging) and self._name not in self._context.staging
        preparing = self._preparing or on_another_dataset
        return PartOffer(ids, complete, self._meter.progress_marker, preparing)

    def _send_chunk(self, request: GetChunk) -> WithBody[ChunkHead] | NotYet | PeerRefusal:
        if (relay := self.relay) and relay.fingerprint == request.fingerprint:
            return relay.answer(request)
        time.sleep(0.05)  # or the asker would spin
        return NotYet()

    def _holdings(self, version: str, sample: Sample | None) -> Holdings:
        """Say what this node has. A copy that it offers is leased, to stay until peers have it."""
        cache, dataset = self._context.cache, self._context.dataset(self._name)
        has_version, share = False, None
        if newest := cache.lease_newest(self._source_id, version):
            facts = newest.entry.facts()
            share = facts.share
            if has_version := dataset.is_trusted or newest.entry.count_files() == (
                facts.files,
                facts.bytes,
            ):
                self._offered = newest
                self.open(newest.entry)
            else:
                newest.lock.close()
        copies = [e for e in cache.entries() if e.source_id == self._source_id and e.published]
        earlier = self._earlier_share = max(
            filter(self._is_own_share, copies), key=lambda e: e.last_used, default=None
        )
        return Holdings(
            has_version=has_version,
            share=share,
            has_any_version=bool(copies),
            earlier_share=earlier.fingerprint if earlier else None,
            sees_source=sample is None or self._sees(sample),
            available_bytes=self._room_for_stream() if dataset.stream else cache.available_bytes(),
        )

    def _room_for_stream(self) -> float:
        """Return what is left for streams once the datasets before it are staged."""
        context = self._context
        turn = Deadline(self._timing.stuck_s / 2)
        turn.wait_for(lambda: self._name in context.staging, stop=context.stop)
        return context.cache.available_bytes(_STREAM_DISK_FRACTION)

    def _is_own_share(self, entry: Entry) -> bool:
        """Whether the entry is a share for this node's index, among nodes with these ranks."""
        share, ranks = entry.facts().share, [node.ranks for node in self._context.job.nodes]
        return share is not None and (share.ranks, share.index) == (ranks, self._context.index)

    def _sees(self, sample: Sample) -> bool:
        """Whether this node can read the file. A path may be another folder, or none, here."""
        try:
            b"".join(self._source.store_for(sample.details).read(FileInfo(*sample.file), 0, 1))
        except NodestageError:
            return False
        return True
