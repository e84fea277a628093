"""A dataset under `placement: stream`, from the stage step's return until the agent cleans up."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

from nodestage.errors import NodestageError
from nodestage.node.cache.entry import Entry
from nodestage.node.cache.eviction import Space
from nodestage.node.context import Context
from nodestage.node.staging.fill import Filler
from nodestage.node.streaming.files import FileTable
from nodestage.node.streaming.layout import StreamLayout
from nodestage.node.streaming.rank_server import RankServer
from nodestage.node.streaming.stream import Stream
from nodestage.node.transfer.manifest import Manifest
from nodestage.node.transfer.origin import OriginReader
from nodestage.protocol.peers import StagingPlan
from nodestage.protocol.replies import StagedDataset, StreamFigures
from nodestage.protocol.streaming import GetRanges, Hold, Placement
from nodestage.system.deadline import Deadline
from nodestage.system.patterns import matcher
from nodestage.system.units import format_seconds, format_size

_RECORD_BYTES = 256  # about what a file takes in the manifest and the ledger
_MOST_EVERYWHERE_FILES, _MOST_EVERYWHERE_BYTES = 256, 64 << 20
_MOST_EVERYWHERE_FRACTION = 0.125  # of the window


class StreamedDataset:
    def __init__(
        self,
        context: Context,
        name: str,
        plan: StagingPlan,
        entry: Entry,
        manifest: Manifest,
        origin: OriginReader,
        filler: Filler | None,
        filling: contextlib.ExitStack,
    ) -> None:
        """`filler` has prepared the entry, unless that is published. `filling` holds its lock."""
        self._context, self._name, self._manifest = context, name, manifest
        self._filler = filler
        table, ranks = FileTable(manifest), [node.ranks for node in context.job.nodes]
        # Folders are never evicted, and the ranks' view has them once more.
        fixed_bytes = 2 * (manifest.space.bytes - sum(table.costs)) + _RECORD_BYTES * len(table)
        rooms = [max(int(room - fixed_bytes), 0) for room in plan.rooms]
        layout = StreamLayout(table, dataclasses.replace(plan, rooms=rooms), ranks, context.index)
        if layout.room_bytes < (largest := max(table.costs)):
            raise NodestageError(
                f"dataset {name} has a file of {format_size(largest)}, and this node has room for "
                f"{format_size(layout.room_bytes)}. Raise `cluster.cache_limit`, point "
                "`cluster.scratch` at a larger disk, or wait for other runs that use the node."
            )
        if filler and layout.keeps_all:
            filler.begin(manifest.space)
        elif filler:
            part = min(1.25 * layout.room_bytes / manifest.space.bytes, 1)
            filler.begin(Space(layout.room_bytes + fixed_bytes, part * manifest.space.inodes))
        asking = GetRanges(name, plan.fingerprint, [])
        self.stream = Stream(context, asking, entry, table, layout, origin, filler, filling)
        self._ranks = RankServer(context, name, self.stream)

    @property
    def progress_marker(self) -> float:
        """It rises while ranks wait for the stream, as that wait has a limit of its own."""
        return self._ranks.waited_s

    def get_ready(self, stop_if_asked: Callable[[], None], for_ranks: bool) -> None:
        """Bring in what ranks need from the start, or with no ranks to come, all that stays."""
        stream = self.stream
        if for_ranks:
            self._ranks.wait_for(stream.join(), Hold(self._everywhere(), by_all_nodes=True))
            stream.origin.meter.reports_progress = False
            return
        standstill = Deadline(self._context.job.timing.stall_s)
        for _ in standstill.polls():
            stop_if_asked()
            if stream.failure:
                raise stream.failure
            if stream.is_idle:
                return
            standstill.restart_on_progress(stream.origin.meter.progress_marker)
        raise NodestageError(
            f"reading {stream.origin.store.url} has got nowhere for "
            f"{format_seconds(standstill.limit_s)}. {stream.outage or 'Check that it answers.'}"
        )

    def _everywhere(self) -> list[int]:
        table, matches = self.stream.table, matcher(self._context.dataset(self._name).everywhere)
        files = [file for file in range(len(table)) if matches.match(table.path(file))]
        size_bytes = sum(table.sizes[file] for file in files)
        window_bytes = self.stream.layout.least_window_bytes or float("inf")
        most_bytes = min(_MOST_EVERYWHERE_BYTES, _MOST_EVERYWHERE_FRACTION * window_bytes)
        if len(files) <= _MOST_EVERYWHERE_FILES and size_bytes <= most_bytes:
            return files
        if self._context.index == 0:
            self._context.journal.notice(
                f"`everywhere` matches {len(files):,} files of {self._name}, with "
                f"{format_size(size_bytes)}. That is too much to hold from the start, so they are "
                "streamed like the rest"
            )
        return []

    def finish(self) -> None:
        """Give a copy that is nearly whole the time to be published."""
        stream, context = self.stream, self._context
        if stream.layout.keeps_all:
            limit = Deadline(context.job.timing.finish_stream_s)
            limit.wait_for(lambda: stream.published or stream.failure, stop=context.stop)
        if stream.failure:
            context.journal.notice(f"{self._name} stays incomplete: {stream.failure}", warning=True)

    def describe(self, seconds: float, fingerprint: str) -> StagedDataset:
        stream, layout, meter = self.stream, self.stream.layout, self.stream.origin.meter
        return StagedDataset(
            path=stream.published or str(stream.view.files),
            files=self._manifest.files,
            bytes=self._manifest.source_bytes,
            origin_bytes=meter.origin_bytes,
            peer_bytes=meter.peer_bytes,
            seconds=seconds,
            fingerprint=fingerprint,
            digest=fingerprint,
            share=None,
            placement=Placement(str(stream.view.folder), layout.least_window_bytes),
            stream=StreamFigures(
                bool(stream.published), layout.kept_bytes, round(self._ranks.waited_s, 1)
            ),
        )

    def close(self) -> None:
        self._ranks.close()
        self.stream.close()
        if self._filler:
            with contextlib.suppress(OSError):
                self._filler.end()
