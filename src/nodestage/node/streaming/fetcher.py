"""Getting a stream's files: from the peers that should have them, or else from the source."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

from nodestage.errors import SourceChanged, Stopped, TransientError
from nodestage.node.cache.ledger import is_intact
from nodestage.node.context import Context
from nodestage.node.net import rpc
from nodestage.node.streaming.files import FileTable
from nodestage.node.transfer.manifest import UnitKind
from nodestage.node.transfer.origin import OriginReader
from nodestage.node.transfer.part_tracker import LACKING
from nodestage.node.transfer.receive import BadPeer, Receiver
from nodestage.node.transfer.spans import SpanCopier
from nodestage.node.transfer.tree import TreeWriter
from nodestage.protocol.peers import NotYet, PeerRefusal
from nodestage.protocol.streaming import Fetching, GetRanges, RangesHead
from nodestage.stores.workers import Gathering, Job, Workers
from nodestage.system.deadline import Deadline

_PEER_REQUESTS = 128  # most of them wait while the peer reads the source
_IDLE_CONNECTIONS = 64
_BATCH_BYTES, _BATCH_FILES = 1 << 20, 64
_RETRY_PAUSE_S = 2.0
_AVOIDED_S = 60.0


class Route(NamedTuple):
    file: int
    peers: tuple[int, ...]  # to try in turn, before the source


class Fetcher:
    def __init__(
        self,
        context: Context,
        asking: GetRanges,
        table: FileTable,
        origin: OriginReader,
        tree: TreeWriter,
        check: Callable[[int], None],
        arrived: Callable[[int], None],
    ) -> None:
        """`asking` names the dataset to peers. `check` raises if the source gave a wrong file."""
        self.outage: str | None = None  # the source's last error, until it answers again
        self._context = context
        self._timing = context.job.timing
        self._asking = asking
        self._table = table
        self._origin = origin
        self._tree = tree
        self._check, self._arrived = check, arrived
        self._spans = SpanCopier(origin, tree, "", max(table.sizes))
        self._receiver = Receiver(tree, "", origin.meter, self._timing)
        self._reading = Workers(origin.store.concurrency, origin.requests)
        self._receiving = Workers.fixed(_PEER_REQUESTS)
        self._idle = dict[rpc.Client, int]()  # with their peers; the longest unused is the first
        self._pooling = threading.Lock()
        self._in_use: set[rpc.Client] = set()
        self._avoided: dict[int, Deadline] = {}

    @property
    def failure(self) -> BaseException | None:
        """What no other try would mend."""
        return next(iter((*self._reading.failures, *self._receiving.failures)), None)

    def fetch(self, routes: Iterable[Route]) -> None:
        """Begin to get these files. Call it often, even with none."""
        new, begun = list[Route](), list[Route]()
        for route in routes:
            (begun if self._table.is_begun(route.file) else new).append(route)
        self._receiving.add([functools.partial(self._verify, batch) for batch in self._cut(begun)])
        self._send_on(new)

    def _verify(self, routes: list[Route]) -> None:
        """Keep what is sound of files that an earlier run has left, and get the rest."""
        table = self._table
        for file, _ in routes:
            for number in set(range(table.range_count(file))).difference(table.lacking(file)):
                if not is_intact(self._tree.root, table.range_at(file, number)):
                    table.note(file, number, LACKING)
                self._origin.meter.note_progress()
        self._send_on(routes)

    def _send_on(self, routes: list[Route]) -> None:
        by_peer = collections.defaultdict[int, list[Route]](list)
        for file, peers in routes:
            peers = tuple(itertools.dropwhile(self._is_avoided, peers))
            if peers and self._table.lacking(file):
                by_peer[peers[0]].append(Route(file, peers[1:]))
            else:
                self._reading.add(functools.partial(self._insist, j) for j in self._jobs(file))
        for peer, its in by_peer.items():
            self._receiving.add([functools.partial(self._receive, peer, b) for b in self._cut(its)])
        self._reading.grow()

    def close(self) -> None:
        """Stop. A read that is stuck in a dead mount is not waited for long."""
        self._origin.halt.set()
        pools = self._reading, self._receiving
        for workers in pools:
            workers.close(wait=False)
        for client in self._in_use.copy():
            client.interrupt()
        Deadline(self._timing.term_s).wait_for(lambda: not any(each.busy for each in pools))
        for client in self._idle.copy():
            client.close()

    # From the source

    def _jobs(self, file: int) -> Iterator[Job]:
        table = self._table
        info, lacking = table.info(file), table.lacking(file)

        def done(numbers: Iterable[int], checksums: Iterable[int]) -> None:
            for number, checksum in zip(numbers, checksums, strict=True):
                table.note(file, number, checksum)
            self._check(file)
            self._arrived(file)

        def copy_whole() -> None:
            ranges = self._spans.copy_whole(info)
            done(range(len(ranges)), [checksum for *_, checksum in ranges])

        if not lacking:
            yield lambda: done([], [])
        elif table.kind(file) is UnitKind.WHOLE:
            yield copy_whole
        else:
            found = Gathering([0] * len(lacking), len(lacking), functools.partial(done, lacking))
            for index, number in enumerate(lacking):
                _, start, length, _ = table.range_at(file, number)
                yield from self._spans.jobs(info, start, start + length, found.setter(index))

    def _insist(self, job: Job) -> None:
        """Try for as long as the failure may pass. A rank that waits has a limit of its own."""
        while True:
            try:
                job()
                self.outage = None
                return
            except SourceChanged:
                raise
            except TransientError as error:
                self.outage = str(error)
            if self._origin.halt.wait(_RETRY_PAUSE_S):
                raise Stopped("Stopped on request.")

    # From a peer

    def _is_avoided(self, peer: int) -> bool:
        return peer in self._avoided and not self._avoided[peer].expired

    def _cut(self, routes: list[Route]) -> Iterator[list[Route]]:
        batch: list[Route] = []
        size_bytes = 0
        for route in routes:
            batch.append(route)
            size_bytes += self._table.sizes[route.file]
            if size_bytes >= _BATCH_BYTES or len(batch) == _BATCH_FILES:
                yield batch
                batch, size_bytes = [], 0
        if batch:
            yield batch

    @contextlib.contextmanager
    def _client(self, peer: int) -> Generator[rpc.Client]:
        with self._pooling:
            idle = (client for client, its in reversed(self._idle.items()) if its == peer)
            self._idle.pop(client := next(idle, None) or self._context.network.dial(peer), None)
        self._in_use.add(client)
        try:
            yield client
        except BaseException:
            client.close()  # it may be in the middle of a body
            raise
        finally:
            self._in_use.discard(client)
        with self._pooling:
            self._idle[client] = peer
            if len(self._idle) > _IDLE_CONNECTIONS:
                del self._idle[oldest := next(iter(self._idle))]
                oldest.close()

    def _receive(self, peer: int, routes: list[Route]) -> None:
        """Take the files from the peer, or else send them on along their routes."""
        files = [route.file for route in routes]
        try:
            with self._client(peer) as client:
                has_come = not self._is_avoided(peer) and self._take(client, files)
        except (BadPeer, ValueError, KeyError, TypeError) as error:
            has_come = False
            self._avoid(peer, error)
        if not has_come:
            self._send_on(routes)
        for file in files if has_come else ():
            self._arrived(file)

    def _avoid(self, peer: int, why: Exception) -> None:
        """Leave the peer alone for a while, and for twice as long each time."""
        if not self._is_avoided(peer) and not self._origin.halt.is_set():
            before = self._avoided.get(peer)
            self._avoided[peer] = Deadline(2 * before.limit_s if before else _AVOIDED_S)
            name = self._context.job.nodes[peer].name
            self._origin.meter.warn(f"going on without {name} as a peer for now: {why}")

    def _take(self, client: rpc.Client, files: list[int]) -> bool:
        table, asking = self._table, self._asking
        wanted = [(file, number) for file in files for number in table.lacking(file)]
        if not (head := self._ask(client, GetRanges(asking.dataset, asking.fingerprint, wanted))):
            return False
        pairs = list(zip(wanted, head.checksums, strict=True))
        for is_small, run in itertools.groupby(pairs, lambda p: table.range_count(p[0][0]) == 1):
            ranges = [(*table.range_at(*at)[:3], checksum) for at, checksum in run]
            self._receiver.receive_ranges(client, ranges, are_files=is_small)
        for file in set(head.executables).intersection(files):
            self._tree.make_executable(table.path(file))
        for at, checksum in pairs:
            table.note(*at, checksum)
        return True

    def _ask(self, client: rpc.Client, request: GetRanges) -> RangesHead | None:
        """Ask until the peer has the files. Returns None if it has no room for them."""
        out_of_reach = Deadline(self._timing.peer_retry_s)
        standstill = Deadline(self._timing.peer_stall_s)
        for _ in Deadline().polls(0.1, self._origin.halt):
            match reply := client.ask(request):
                case RangesHead():
                    return reply
                case PeerRefusal():
                    return None
                case Fetching(received_bytes=marker) if standstill.restart_on_progress(marker):
                    self._origin.meter.note_progress()
                case None if out_of_reach.expired:
                    raise BadPeer("it cannot be reached")
            if isinstance(reply, Fetching | NotYet):
                out_of_reach.restart()
            if standstill.expired:
                raise BadPeer("it has stopped sending")
        raise Stopped("Stopped on request.")
