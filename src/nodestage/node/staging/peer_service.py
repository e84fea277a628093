"""One dataset's dealings with the other nodes: what this node asks, and what it answers."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Generator

from nodestage.errors import NodestageError, Stopped
from nodestage.node.cache.cache import Lease
from nodestage.node.cache.entry import Entry
from nodestage.node.context import Context
from nodestage.node.net import rpc
from nodestage.node.staging.lister import Lister
from nodestage.node.staging.plan import Slow, StagingPlan, ask_peer, outcome
from nodestage.node.transfer.manifest import DAMAGED, Manifest
from nodestage.node.transfer.meter import Meter
from nodestage.node.transfer.part_server import PartServer
from nodestage.node.transfer.relay import Relay
from nodestage.protocol.codec import Json
from nodestage.stores import FileInfo, Store

_PARENT_WAIT_S = 10.0
_HOLDINGS_S = 300.0  # to count a cached copy's files; a node whose mount hangs is then left out


class PeerService:
    def __init__(
        self,
        context: Context,
        name: str,
        store: Store,
        source_id: str,
        lister: Lister,
        meter: Meter,
    ) -> None:
        self.relay: tuple[str, Relay] | None = None  # and the version that it passes on
        self._context = context
        self._request = {"service": "staging", "dataset": name}
        self._store = store
        self._source_id = source_id
        self._lister = lister
        self._meter = meter
        self._slow = Slow()
        self._round = 0  # rises when the source changes under a listing
        self._listed_at: float | None = None
        self._shelf: PartServer | None = None
        self._opened = threading.Event()  # set for a moment, when a shelf is put up
        self._promised: Lease | None = None
        self._same_seat: Entry | None = None  # its newest share from this place in this layout
        self._refusal: str | None = None
        self._preparing = False

    @contextlib.contextmanager
    def preparing(self) -> Generator[None]:
        """Work that shows no progress, and that peers should wait for all the same."""
        self._preparing, self._refusal = True, None
        try:
            yield
        finally:
            self._preparing = False

    def open(self, entry: Entry) -> None:
        if not self._shelf or self._shelf.entry.key != entry.key:
            self._shelf = PartServer(entry)
            self._opened.set()
            self._opened.clear()
        if self._promised and not self.vouches_for(entry):
            self._promised.lock.close()

    def close(self, why: str) -> None:
        self._refusal, self._shelf, self.relay = why, None, None
        if self._promised:
            self._promised.lock.close()
            self._promised = None

    def vouches_for(self, entry: Entry) -> bool:
        """Whether its files have just been counted."""
        return self._promised is not None and self._promised.entry.key == entry.key

    def agree(self, outdated: float | None) -> StagingPlan:
        """From the first node, or else alone. `outdated` names a listing that will not do."""
        context, question = self._context, {"ask": "terms", "outdated": outdated}
        found = self._ask(0, question) if context.network.peers else None
        if found is None:
            if context.network.peers:
                self._meter.warn(f"{context.job.nodes[0].name} cannot be reached; staging alone")
            found = self._lister.settle([context.index], self._ask, self._fetch_manifest)
        return StagingPlan(**found)

    def _ask(self, node: int, question: Json) -> Json | None:
        context = self._context
        limit_s = _HOLDINGS_S if question["ask"] == "holdings" else math.inf
        if node == context.index:
            return outcome(lambda: self.answer(question), context.stop, math.inf)
        return ask_peer(context.network.dial(node), self._request | question, context.stop, limit_s)

    def manifest(self, terms: StagingPlan) -> Manifest:
        """Handed down a binary tree of the nodes, since it may be large."""
        index, version = self._context.index, terms.fingerprint
        began = time.monotonic()
        parent = (index - 1) // 2
        while version not in self._lister.manifests and index and self._context.network.peers:
            patient = time.monotonic() - began < _PARENT_WAIT_S and parent not in terms.out
            if found := self._fetch_manifest(parent if patient else 0, version):
                self._lister.manifests = {version: found}
            elif not (patient and parent):
                break
            elif self._context.stop.wait(0.05):
                raise Stopped("Stopped on request.")
        if version not in self._lister.manifests and not self._lister.remake(version):
            raise self._store.changed("")
        return self._lister.manifests[version]

    def _fetch_manifest(self, node: int, version: str) -> Manifest | None:
        with contextlib.closing(self._context.network.dial(node)) as client:
            answer = client.exchange({**self._request, "ask": "manifest", "fingerprint": version})
            if not answer or "size" not in answer:
                return None
            chunks, folder = client.body(answer["size"]), self._context.cache.scratch.root
            with contextlib.suppress(ConnectionError, *DAMAGED):
                if (found := Manifest.from_chunks(chunks, folder)).crc32 == answer["crc32"]:
                    return found
        return None

    def answer(self, request: Json) -> Json:
        ask = request["ask"]
        if ask == "terms":
            if request["outdated"] is not None and request["outdated"] == self._listed_at:
                self._round, self._listed_at = self._round + 1, None
            return self._slow.answer(self._round, self._settle)
        if ask == "holdings":
            version = request["fingerprint"]
            return self._slow.answer(version, lambda: self._holdings(version, request["sample"]))
        if ask == "manifest":
            return self._manifest_answer(request["fingerprint"])
        shelf = self._shelf
        if self._refusal:
            return {"refusal": self._refusal}
        if ask == "block":
            if (relay := self.relay) and relay[0] == request["key"]:
                return relay[1].answer(request)
            time.sleep(0.05)
            return {"pending": True}
        if shelf and shelf.entry.key == request["key"]:
            if ask == "parts":
                return shelf.parts(request["wanted"])
            news = shelf.news(request["known"], request["wait"])
        else:
            self._opened.wait(0.2 if shelf else 2)
            news = {"ids": [], "complete": False}
        elsewhere = self._context.staging not in (None, self._request["dataset"])
        return {**news, "pulse": self._meter.pulse, "preparing": self._preparing or elsewhere}

    def _settle(self) -> Json:
        def ask(node: int, question: Json) -> Json | None:
            try:
                return self._ask(node, question)
            except Stopped:
                raise
            except NodestageError:
                return None  # its own step will say what is wrong with it

        nodes = list(range(len(self._context.job.nodes)))
        terms = self._lister.settle(nodes, ask, self._fetch_manifest)
        self._listed_at = terms["listed_at"]
        return terms

    def _manifest_answer(self, version: str) -> Json:
        manifest, shelf = self._lister.manifests.get(version), self._shelf
        for entry in (shelf and shelf.entry, self._same_seat):
            if not manifest and entry and entry.fingerprint == version:
                manifest = Manifest.stored_at(entry.manifest)
        if not manifest:
            return {"none": True}
        return {"size": manifest.size_bytes, "crc32": manifest.crc32, rpc.BODY: manifest.chunks()}

    def _holdings(self, version: str, sample: list[object] | None) -> Json:
        """A copy that is offered is leased, so that it stays until the peers have it."""
        cache, immutable = (
            self._context.cache,
            self._context.job.datasets[self._request["dataset"]].immutable,
        )
        has, share = False, None
        if newest := cache.lease_newest(self._source_id, version):
            facts = newest.entry.facts()
            share = facts.share
            if has := immutable or newest.entry.census() == (facts.files, facts.bytes):
                self._promised = newest
                self.open(newest.entry)
            else:
                newest.lock.close()
        copies = [e for e in cache.entries() if e.source_id == self._source_id and e.published]
        self._same_seat = max(
            filter(self._is_from_this_seat, copies), key=lambda e: e.last_used, default=None
        )
        return {
            "has": has,
            "share": share,
            "has_older": bool(copies),
            "same_seat": self._same_seat and self._same_seat.fingerprint,
            "sees_source": sample is None or self._sees(FileInfo(*sample)),  # type: ignore[arg-type]
            "room_bytes": cache.room_bytes(),
        }

    def _is_from_this_seat(self, entry: Entry) -> bool:
        share, ranks = entry.facts().share or {}, [node.ranks for node in self._context.job.nodes]
        return (share.get("ranks"), share.get("index")) == (ranks, self._context.index)

    def _sees(self, file: FileInfo) -> bool:
        """A path may be another folder, or none, on another node."""
        try:
            b"".join(self._store.read(file, 0, 1))
        except NodestageError:
            return False
        return True
