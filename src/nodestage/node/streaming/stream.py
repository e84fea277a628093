"""One streamed dataset on one node: it carries out the schedule, for ranks and for peers."""

from __future__ import annotations

import collections
import contextlib
import stat
import threading
import time
from collections.abc import Generator, Iterable
from typing import Protocol

from nodestage.errors import NodestageError, SourceChanged, Stopped, explain
from nodestage.node.cache.entry import Entry
from nodestage.node.cache.eviction import Space
from nodestage.node.cache.ledger import Part, Range
from nodestage.node.context import Context
from nodestage.node.net.rpc import FileSpan, WithBody
from nodestage.node.streaming.fetcher import Fetcher, Route
from nodestage.node.streaming.files import FileTable
from nodestage.node.streaming.layout import StreamLayout
from nodestage.node.streaming.schedule import Reader, Schedule
from nodestage.node.streaming.view import View
from nodestage.node.transfer.manifest import UnitKind
from nodestage.node.transfer.origin import OriginReader
from nodestage.node.transfer.part_server import PartServer
from nodestage.node.transfer.part_tracker import PartTracker
from nodestage.node.transfer.tree import TreeWriter
from nodestage.protocol.peers import PeerRefusal
from nodestage.protocol.streaming import Fetching, GetRanges, Hold, RangesHead
from nodestage.stores import FileInfo
from nodestage.system.parallel import in_background

_LEAST_PAUSE_S, _LONGEST_PAUSE_S = 0.005, 0.25
# So many seconds of the link's recent rate may be under way. With more, files would share the link
# and all come late. A node whose ranks wait has the most, and so wins the link from the others.
_WAITING_S, _AHEAD_S, _BACKGROUND_S = 1.0, 0.5, 0.2
_LEAST_COMING_BYTES = 256 << 10


class Filling(Protocol):
    """An entry that is being filled."""

    tree: TreeWriter
    tracker: PartTracker

    def check_file(self, file: FileInfo) -> None: ...

    def publish(self) -> None: ...


class Stream:
    def __init__(
        self,
        context: Context,
        asking: GetRanges,
        entry: Entry,
        table: FileTable,
        layout: StreamLayout,
        origin: OriginReader,
        filling: Filling | None,
        lock: contextlib.ExitStack,
    ) -> None:
        """`asking` names the dataset to peers. With no `filling`, the entry is published.

        The stream takes over the entry's `lock`, and holds it for as long as it writes.
        """
        self.table, self.layout, self.origin = table, layout, origin
        self.view = View(context, entry, table)
        self.published = str(entry.data) if filling is None else None
        self.failure: NodestageError | None = None
        self.waiting = 0  # the readers that wait for a file
        self.is_idle = False  # nothing is coming, and the background is done
        self._timing = context.job.timing
        self._fingerprint = asking.fingerprint
        self._entry = entry
        self._filling = filling
        self._schedule = Schedule(
            table.costs, layout.stays(), layout.room_bytes, layout.window_bytes, layout.background()
        )
        self._changed = threading.Condition()  # guards the schedule
        self._news = threading.Event()
        self._arrivals = collections.deque[int]()
        self._leaving = collections.deque[Reader]()
        self._by_all_nodes: set[int] = set()
        self._readings = collections.deque[tuple[float, int]]()  # of the meter, in the last second
        self._closed = False
        self._fetcher = filling and Fetcher(
            context,
            asking,
            table,
            origin,
            filling.tree,
            lambda file: filling.check_file(table.info(file)),
            self._note_arrival,
        )
        self._take_stock()
        self._lock = lock.pop_all()
        self._ended = in_background(self._run, "stream")

    def _take_stock(self) -> None:
        table, filling = self.table, self._filling
        table.note_earlier(self._entry.ledger.parts(), filling.tracker.kept if filling else {})
        for file in filter(table.is_begun, range(len(table))):
            self._schedule.found(file, whole=not filling)

    # For readers

    @property
    def outage(self) -> str | None:
        return self._fetcher.outage if self._fetcher else None

    def join(self) -> Reader:
        with self._changed:
            return self._schedule.join()

    def leave(self, reader: Reader) -> None:
        """Give up all that the reader holds. It takes no lock, so a finalizer may call it."""
        self._leaving.append(reader)
        self._news.set()

    def hold(self, reader: Reader, request: Hold, wait_s: float) -> bool:
        """Do as asked, and return whether all that was asked for is here, after at most so long."""
        with self._changed:
            self._schedule.release(reader, request.release)
            self._schedule.announce(reader, request.upcoming)
            self._by_all_nodes.update(request.files if request.by_all_nodes else ())
            self.waiting += 1  # which others see only while this thread does wait
            try:
                return self._hold(reader, request.files, request.whole, wait_s)
            finally:
                self.waiting -= 1

    def _hold(self, reader: Reader, files: list[int], whole: bool, wait_s: float) -> bool:
        def is_ready() -> bool:
            return bool(self.published) if whole else all(map(self._schedule.is_here, files))

        with self._changed:
            self._schedule.hold(reader, files)
            self._news.set()
            self._changed.wait_for(lambda: is_ready() or self.failure, wait_s)
            if not (ready := is_ready()) and self.failure:
                raise self.failure
            return ready

    def lacks_room_for(self, files: Iterable[int]) -> bool:
        with self._changed:
            return self._schedule.lacks_room_for(files)

    # For peers

    def answer(self, request: GetRanges) -> WithBody[RangesHead] | Fetching | PeerRefusal:
        if request.fingerprint != self._fingerprint or self._closed:
            return PeerRefusal("it has another version")
        files, reader = list(dict.fromkeys(file for file, _ in request.ranges)), self.join()
        with contextlib.ExitStack() as held:
            held.callback(self.leave, reader)
            try:
                is_ready = self._hold(reader, files, False, self._timing.long_poll_s)
            except NodestageError as error:
                return PeerRefusal(str(error))
            if not is_ready and self.lacks_room_for(files):
                return PeerRefusal("it has no room")
            if not is_ready:
                return Fetching(self.origin.meter.received_bytes)
            ranges = [self.table.range_at(*at) for at in request.ranges]
            try:
                executables = [f for f in files if self.view.mode_of(f) & stat.S_IXUSR]
            except FileNotFoundError:
                return PeerRefusal("its copy has lost files")
            body = self._content(ranges, held.pop_all())
        next(body)  # from here on, it lets go of the files however it ends
        return WithBody(RangesHead([checksum for *_, checksum in ranges], executables), body)

    def _content(
        self, ranges: list[Range], held: contextlib.ExitStack
    ) -> Generator[bytes | FileSpan]:
        with held:
            yield b""
            yield from PartServer(self._entry).content(ranges)

    # The work

    def close(self) -> None:
        self._closed = True
        self._news.set()
        self._ended.exception()
        self.view.close()

    def _note_arrival(self, file: int) -> None:
        self._arrivals.append(file)
        self._news.set()

    def _run(self) -> None:
        try:
            while not self._closed:
                self._news.clear()
                self._advance()
                time.sleep(_LEAST_PAUSE_S)  # so that files add up to batches
                self._news.wait(_LONGEST_PAUSE_S)
            raise Stopped("Stopped on request.")
        except Exception as error:
            with self._changed:
                self.failure = self._explain(error)
                self._changed.notify_all()
        finally:
            if self._fetcher:
                self._fetcher.close()
            self._lock.close()

    def _explain(self, error: Exception) -> NodestageError:
        if isinstance(error, SourceChanged):  # which is permanent here: the order rests on the list
            return NodestageError(
                f"{error.file} changed while the job was training on it. Go on with the source as "
                "it is now with --accept-changes, or start over with --fresh."
            )
        return explain(error, f"Cannot stream {self.origin.store.url}")

    def _advance(self) -> None:
        schedule, filling, fetcher = self._schedule, self._filling, self._fetcher
        arrived = [self._arrivals.popleft() for _ in range(len(self._arrivals))]
        for file in arrived:
            if filling and schedule.stays[file]:
                self._record(filling, file)
        rate = self._bytes_per_s()
        with self._changed:
            for file in arrived:
                schedule.arrived(file)
            while self._leaving:
                schedule.leave(self._leaving.popleft())
            if arrived:
                self._changed.notify_all()
            on_disk_bytes = schedule.used_bytes - schedule.coming_bytes
            ahead_s, background_s = (_WAITING_S,) * 2 if self.waiting else (_AHEAD_S, _BACKGROUND_S)
            moves = schedule.moves(
                max(rate * ahead_s, _LEAST_COMING_BYTES),
                max(rate * background_s, _LEAST_COMING_BYTES),
            )
            self.is_idle = not (schedule.coming_bytes or moves.fetch)
        if not (filling and fetcher):
            return
        for file in moves.evict:
            self.table.forget(file)
            self.view.evict(file)
        if not self.layout.keeps_all:
            filling.tree.reservation.report(Space(on_disk_bytes, schedule.count_here))
        filling.tree.large_writes.clear()
        peers_for = self.layout.peers_for
        fetcher.fetch([Route(f, peers_for(f, f in self._by_all_nodes)) for f in moves.fetch])
        if isinstance(fetcher.failure, Exception):
            raise fetcher.failure
        if self.layout.keeps_all and schedule.count_here == len(self.table):
            filling.publish()
            fetcher.close()
            self._lock.close()
            with self._changed:
                self._filling, self.published = None, str(self._entry.data)
                self._changed.notify_all()

    def _bytes_per_s(self) -> float:
        now, meter, readings = time.monotonic(), self.origin.meter, self._readings
        readings.append((now, meter.received_bytes))
        while now - readings[0][0] > 1:
            readings.popleft()
        return readings[-1][1] - readings[0][1]

    def _record(self, filling: Filling, file: int) -> None:
        """Write down what has come, so that the next run keeps it."""
        table, missing = self.table, filling.tracker.missing
        for part in (parts := list(table.parts_with(file))):
            if part.unit in missing:
                filling.tracker.record(part)
        if not parts and table.kind(file) is UnitKind.FILES and table.units[file] in missing:
            self._entry.loose.append(Part(table.units[file], [table.range_at(file, 0)]))
