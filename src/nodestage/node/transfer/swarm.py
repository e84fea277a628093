"""One node's part in staging together: taking parts from its upstreams, and giving up on bad ones.

Nothing coordinates it. Each unit has a node that answers for it. A node that gives up on that one
turns to the next, and in the end to itself, so the worst that peers can cost is time.
"""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections.abc import Callable

from nodestage.errors import Stopped
from nodestage.node.net import rpc
from nodestage.node.transfer.manifest import Manifest
from nodestage.node.transfer.meter import Meter
from nodestage.node.transfer.part_tracker import PartTracker
from nodestage.node.transfer.receive import BadPeer, ExpectedPart, receive
from nodestage.node.transfer.roles import Roles, upstreams
from nodestage.node.transfer.tree import TreeWriter
from nodestage.protocol.codec import Json

_UNREACHABLE_S = 5.0
_STALLED_S = 20.0
_PREPARING_S = 900.0  # checking what an earlier try left shows no progress
# With nothing coming in for this long, a node watches those that answer for what it lacks.
_STARVED_S = 2.0
# Small parts travel together, since a request costs as much as some hundred kilobytes do.
_BATCH_BYTES, _BATCH_PARTS = 2 << 20, 32


class Swarm:
    def __init__(
        self,
        node: int,
        names: list[str],
        roles: Roles,
        out: set[int],
        dial: Callable[[int], rpc.Client],
        request: Json,
        meter: Meter,
    ) -> None:
        """`request` names the dataset and its version to peers."""
        self.failures: list[BaseException] = []  # this node's own, such as a full disk
        self._node = node
        self._names = names
        self._roles = roles
        self._upstreams = upstreams(node, roles.count)
        self._out = out - {node}
        self._dial = dial
        self._request = request
        self._meter = meter
        self._threads: dict[int, threading.Thread] = {}
        self._clients: list[rpc.Client] = []
        self._added_at = 0.0
        self._planned_for: int | None = None
        self._leaving = threading.Event()

    def join(self, board: PartTracker, tree: TreeWriter, manifest: Manifest, basename: str) -> None:
        self._board, self._tree, self._manifest, self._basename = board, tree, manifest, basename
        for peer in self._upstreams:
            self._follow(peer, always=True)

    def units_to_read(self) -> list[int]:
        """Those that fall to this node, whenever that may have changed."""
        starved = self._board.idle_s > _STARVED_S
        if self._planned_for == len(self._out) and not starved:
            return []
        out = self._out.copy()
        self._planned_for = len(out)
        sources = {unit: self._roles.source_of(unit, out) for unit in self._board.unclaimed()}
        unwatched = list(set(sources.values()) - {self._node} - self._threads.keys())
        if starved and unwatched and time.monotonic() - self._added_at > _STARVED_S / 2:
            # One at a time, or a slow source would have every node polling every reader.
            self._added_at = time.monotonic()
            self._follow(random.choice(unwatched), always=False)
        return [unit for unit, source in sources.items() if source == self._node]

    def leave(self, wait: bool) -> None:
        """With `wait`, nothing more is written once it returns."""
        self._leaving.set()
        for client in self._clients:
            client.interrupt()
        while wait and self._board.idle_s == 0:
            time.sleep(0.005)

    def _follow(self, peer: int, always: bool) -> None:
        if peer not in self._threads and peer not in self._out:
            thread = threading.Thread(target=self._guard, args=(peer, always), daemon=True)
            self._threads[peer] = thread
            thread.start()

    def _guard(self, peer: int, always: bool) -> None:
        try:
            with contextlib.closing(self._dial(peer)) as client:
                self._clients.append(client)
                self._pull(peer, client, always)
        except (BadPeer, ValueError, KeyError, TypeError) as error:
            if not self._leaving.is_set():
                self._meter.warn(f"going on without {self._names[peer]} as a peer: {error}")
                self._out.add(peer)
        except Stopped:
            pass
        except Exception as error:
            self.failures.append(error)

    def _pull(self, peer: int, client: rpc.Client, always: bool) -> None:
        """Without `always`, parts are taken only while the upstreams bring none."""
        plain: list[int] = []
        packed: set[str] = set()
        known, sign = 0, None
        was_preparing = False
        heard_at = moved_at = time.monotonic()
        while not self._leaving.is_set():
            news = client.exchange({**self._request, "ask": "news", "known": known, "wait": always})
            now = time.monotonic()
            if not news or "ids" not in news:
                if news and "refusal" in news:
                    raise BadPeer(news["refusal"])
                if now - heard_at > _UNREACHABLE_S:
                    raise BadPeer("it cannot be reached")
                self._leaving.wait(0.2)
                continue
            heard_at, known = now, known + len(news["ids"])
            if sign != (sign := (news["pulse"], known)):
                moved_at = now
            fresh = [int(id_) for id_ in news["ids"] if "@" not in id_]
            plain += random.sample(fresh, len(fresh))  # so that peers soon have different parts
            packed.update(id_ for id_ in news["ids"] if "@" in id_)
            patience_s = _PREPARING_S if news["preparing"] or was_preparing else _STALLED_S
            moved_at = now if was_preparing and not news["preparing"] else moved_at
            was_preparing = news["preparing"]
            eager = always or self._board.idle_s > 2 * _STARVED_S
            took = self._take(client, plain, packed) if eager else 0
            over = news["complete"] or now - moved_at > patience_s
            if eager and not took and over and self._awaits(peer):
                raise BadPeer("it has stopped sending")
            if took < 2:
                self._leaving.wait(now + self._pause_s(always or bool(took)) - time.monotonic())
            heard_at = time.monotonic()

    def _pause_s(self, taking: bool) -> float:
        """Lets a trickle of parts add up. The more nodes it follows, the less it asks each."""
        if taking:
            return min(0.02 * len(self._upstreams) ** 2, 1.0)
        return max(1.0, (len(self._threads) - len(self._upstreams)) / 2)

    def _awaits(self, peer: int) -> bool:
        out = self._out.copy()
        return self._board.idle_s > 2 * _STARVED_S and any(
            self._roles.source_of(unit, out) == peer for unit in self._board.unclaimed()
        )

    def _take(self, client: rpc.Client, plain: list[int], packed: set[str]) -> int:
        """Fetch all that is on offer and wanted. Returns how many requests that took."""
        board, requests, busy = self._board, 0, []
        while plain:
            batch: dict[int, ExpectedPart] = {}
            size_bytes = 0
            while plain and size_bytes < _BATCH_BYTES and len(batch) < _BATCH_PARTS:
                if board.claim(unit := plain.pop(), str(unit)):
                    batch[unit] = self._wanted(unit, str(unit))
                    size_bytes += batch[unit].unit.size_bytes
                elif unit in board.missing:
                    busy.append(unit)  # whoever has it may yet fail
            if batch:
                self._fetch(client, batch)
                requests += 1
        plain += busy
        for unit, id_ in board.waiting_archives():
            while id_ in packed and board.claim(unit, id_):
                self._fetch(client, {unit: self._wanted(unit, id_)})
                requests, id_ = requests + 1, board.next_id(unit)
        return requests

    def _wanted(self, unit: int, id_: str) -> ExpectedPart:
        return ExpectedPart(id_, self._manifest.unit(unit), self._board.kept.get(unit))

    def _fetch(self, client: rpc.Client, claimed: dict[int, ExpectedPart]) -> None:
        try:
            if self._leaving.is_set():
                raise Stopped("Stopped on request.")
            batch, tree = list(claimed.values()), self._tree
            for part in receive(client, self._request, batch, tree, self._basename, self._count):
                self._board.record(part)
        finally:
            for unit in claimed:
                self._board.let_go(unit)

    def _count(self, size_bytes: int) -> None:
        self._meter.add("peer", size_bytes)
