"""One node's part in staging together: taking parts from its upstreams, and giving up on bad ones.

Once the first node has made the plan, no node directs the others. Each unit has a node that is
responsible for it. A node that gives up on that one turns to the next, and in the end to itself,
so the worst that peers can cost is time.
"""

from __future__ import annotations

import contextlib
import math
import random
import threading
from collections.abc import Generator

from nodestage.errors import Stopped
from nodestage.node.context import Context
from nodestage.node.net import rpc
from nodestage.node.transfer.manifest import Manifest
from nodestage.node.transfer.meter import Meter
from nodestage.node.transfer.part_tracker import PartTracker
from nodestage.node.transfer.receive import BadPeer, ExpectedPart, Receiver
from nodestage.node.transfer.roles import Roles, upstreams
from nodestage.node.transfer.tree import TreeWriter
from nodestage.protocol.peers import GetOffer, GetParts, PartId, PartOffer, PeerRefusal
from nodestage.system.cgroups import usable_cpus
from nodestage.system.deadline import Deadline, Interval
from nodestage.system.parallel import in_parallel

# Small parts travel together, since a request costs as much as some hundred kilobytes do.
_BATCH_BYTES, _BATCH_PARTS = 2 << 20, 32
_MOST_STREAMS = 16  # to all upstreams together. One carries what one core can checksum and write.
_BYTES_WORTH_STREAMS = 8 << 20


class Swarm:
    def __init__(
        self,
        context: Context,
        dataset: str,
        key: str,
        roles: Roles,
        excluded: set[int],
        meter: Meter,
    ) -> None:
        """`key` names the entry that is filled, and nothing is asked of the `excluded` nodes."""
        self.failures: list[BaseException] = []  # this node's own, such as a full disk
        self._context = context
        self._timing = context.job.timing
        self._node = context.index
        self._dataset = dataset
        self._key = key
        self._roles = roles
        self._upstreams = upstreams(self._node, roles.count)
        self._excluded = excluded - {self._node}
        self._meter = meter
        self._followed: set[int] = set()
        self._clients: set[rpc.Client] = set()
        self._streams = max(min(usable_cpus(), _MOST_STREAMS) // (len(self._upstreams) or 1), 1)
        # One more peer at a time, or a slow source would have every node polling every reader.
        self._follow_another = Interval(self._timing.starved_s / 2)
        self._planned_for: int | None = None  # the number of excluded nodes
        self._leaving = threading.Event()

    def join(
        self, tracker: PartTracker, tree: TreeWriter, manifest: Manifest, basename: str
    ) -> None:
        """Start taking parts from the upstreams."""
        self._tracker, self._manifest = tracker, manifest
        self._receiver = Receiver(tree, basename, self._meter, self._timing)
        for peer in self._upstreams:
            self._follow(peer, always=True)

    def units_to_read(self) -> list[int]:
        """Return the units that this node must read itself, whenever that may have changed.

        A node to which nothing is coming also starts to follow one that has a unit it lacks.
        """
        starved = self._tracker.idle_s > self._timing.starved_s
        if self._planned_for == len(self._excluded) and not starved:
            return []
        excluded = self._excluded.copy()
        self._planned_for = len(excluded)
        sources = {unit: self._roles.source_of(unit, excluded) for unit in self._tracker.untaken()}
        unfollowed = list(set(sources.values()) - {self._node} - self._followed)
        if starved and unfollowed and self._follow_another.due():
            self._follow(random.choice(unfollowed), always=False)
        return [unit for unit, source in sources.items() if source == self._node]

    def leave(self, wait: bool) -> None:
        """Stop taking parts. With `wait`, nothing more is written once it returns."""
        self._leaving.set()
        for client in self._clients.copy():
            client.interrupt()
        if wait:
            Deadline().wait_for(lambda: self._tracker.idle_s, longest_pause_s=0.005)

    def _follow(self, peer: int, always: bool) -> None:
        if peer not in self._followed and peer not in self._excluded:
            self._followed.add(peer)
            threading.Thread(target=self._pull_or_exclude, args=(peer, always), daemon=True).start()

    @contextlib.contextmanager
    def _dial(self, peer: int) -> Generator[rpc.Client]:
        self._clients.add(client := self._context.network.dial(peer))
        try:
            yield client
        finally:
            self._clients.discard(client)
            client.close()

    def _pull_or_exclude(self, peer: int, always: bool) -> None:
        try:
            with self._dial(peer) as client:
                self._pull(peer, client, always)
        except (BadPeer, ValueError, KeyError, TypeError) as error:
            if not self._leaving.is_set():
                name = self._context.job.nodes[peer].name
                self._meter.warn(f"going on without {name} as a peer: {error}")
                self._excluded.add(peer)
        except Stopped:
            pass
        except Exception as error:
            self.failures.append(error)

    def _pull(self, peer: int, client: rpc.Client, always: bool) -> None:
        """Take a peer's parts as it offers them; without `always`, only while no others come."""
        plain: list[int] = []  # the units on offer that are no archives
        packed: set[PartId] = set()
        known, timing, standstill = 0, self._timing, Deadline()
        while offer := self._next_offer(client, known, always):
            since_offer, known = Deadline(), known + len(offer.ids)
            fresh = [unit for unit, start in offer.ids if start is None]
            plain += random.sample(fresh, len(fresh))  # so that peers soon have different parts
            packed.update(id_ for id_ in offer.ids if id_[1] is not None)
            standstill.restart_on_progress((offer.progress_marker, known, offer.preparing))
            # Checking what an earlier try left shows no progress, and may take long.
            standstill.limit_s = timing.stall_s if offer.preparing else timing.peer_stall_s
            gives_no_more = offer.complete or standstill.expired
            eager = always or self._long_starved()
            requests = self._take(peer, client, plain, packed) if eager else 0
            if eager and not requests and gives_no_more and self._depends_on(peer):
                raise BadPeer("it has stopped sending")
            if requests < 2:
                self._leaving.wait(self._pause_s(always or bool(requests)) - since_offer.elapsed_s)

    def _next_offer(self, client: rpc.Client, known: int, wait: bool) -> PartOffer | None:
        """Ask until the peer answers. Returns None once this node is leaving."""
        out_of_reach = Deadline(self._timing.peer_retry_s)
        for _ in Deadline().polls(stop=self._leaving):
            if self._leaving.is_set():
                break
            reply = client.ask(GetOffer(self._dataset, self._key, known, wait))
            if isinstance(reply, PeerRefusal):
                raise BadPeer(reply.why)
            if reply:
                return reply
            if out_of_reach.expired:
                raise BadPeer("it cannot be reached")
        return None

    def _pause_s(self, taking: bool) -> float:
        """Return how long to let new parts add up. The more peers, the less each is asked."""
        if taking:
            return min(0.02 * len(self._upstreams) ** 2, 1.0)
        return max(1.0, (len(self._followed) - len(self._upstreams)) / 2)

    def _long_starved(self) -> bool:
        return self._tracker.idle_s > 2 * self._timing.starved_s

    def _depends_on(self, peer: int) -> bool:
        """Whether this node is idle for want of a unit that the peer is responsible for."""
        excluded = self._excluded.copy()
        return self._long_starved() and any(
            self._roles.source_of(unit, excluded) == peer for unit in self._tracker.untaken()
        )

    def _take(self, peer: int, client: rpc.Client, plain: list[int], packed: set[PartId]) -> int:
        """Fetch all that is on offer and wanted. Returns how many requests that took."""
        tracker, busy = self._tracker, list[int]()
        choosing = threading.Lock()

        def fetch_batches(client: rpc.Client, most_bytes: float = math.inf) -> int:
            requests = 0
            while most_bytes > 0:
                with choosing:
                    batch = self._next_batch(plain, busy)
                if not batch:
                    break
                try:
                    self._fetch(client, batch)
                except BaseException:
                    with choosing:
                        plain.clear()  # which stops the other streams
                    raise
                most_bytes -= sum(each.unit.size_bytes for each in batch)
                requests += 1
            return requests

        def stream(number: int) -> int:
            with self._dial(peer) if number else contextlib.nullcontext(client) as own:
                return fetch_batches(own)

        requests = fetch_batches(client, _BYTES_WORTH_STREAMS if self._streams > 1 else math.inf)
        if plain:
            requests += sum(in_parallel(stream, range(min(self._streams, len(plain)))))
        plain += busy
        for unit in tracker.waiting_archives():
            while (id_ := tracker.next_id(unit)) in packed and tracker.take(unit, id_):
                self._fetch(client, [self._expected(id_)])
                requests += 1
        return requests

    def _next_batch(self, plain: list[int], busy: list[int]) -> list[ExpectedPart]:
        batch: list[ExpectedPart] = []
        size_bytes = 0
        while plain and size_bytes < _BATCH_BYTES and len(batch) < _BATCH_PARTS:
            if self._tracker.take(unit := plain.pop(), (unit, None)):
                batch.append(self._expected((unit, None)))
                size_bytes += batch[-1].unit.size_bytes
            elif unit in self._tracker.missing:
                busy.append(unit)  # the thread that has it may yet fail
        return batch

    def _expected(self, id_: PartId) -> ExpectedPart:
        return ExpectedPart(id_, self._manifest.unit(id_[0]), self._tracker.kept.get(id_[0]))

    def _fetch(self, client: rpc.Client, batch: list[ExpectedPart]) -> None:
        """Fetch parts whose units this thread has taken, and release those."""
        try:
            if self._leaving.is_set():
                raise Stopped("Stopped on request.")
            request = GetParts(self._dataset, self._key, [(each.id, each.only) for each in batch])
            for part in self._receiver.receive(client, request, batch):
                self._tracker.record(part)
        finally:
            for each in batch:
                self._tracker.release(each.id[0])
