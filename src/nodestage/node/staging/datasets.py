"""The job's datasets on this node, each with its stager."""

from __future__ import annotations

import contextlib
import threading
from typing import get_args

from nodestage.errors import NodestageError, Stopped
from nodestage.node.context import Context
from nodestage.node.staging.stager import Stager
from nodestage.protocol.packages import is_packages
from nodestage.protocol.peers import NotYet, StagingRequest
from nodestage.protocol.replies import StagedDataset
from nodestage.protocol.streaming import GetRanges
from nodestage.system.parallel import in_parallel

_MOST_SIDE_BY_SIDE = 32


class Datasets:
    def __init__(self, context: Context) -> None:
        self.staged: dict[str, StagedDataset] = {}
        self.packages: str | None = None  # their folder, once they are staged
        self._context = context
        self._stagers: dict[str, Stager] = {}
        self._making_stager = threading.Lock()
        for kind in get_args(StagingRequest):
            context.network.serve(
                kind, lambda asked: self.stager(asked.dataset).peers.answer(asked)
            )
        context.network.serve(GetRanges, self._send_ranges)

    def _send_ranges(self, request: GetRanges) -> object:
        streamed = self.stager(request.dataset).streamed
        return streamed.stream.answer(request) if streamed else NotYet()

    @property
    def progress_marker(self) -> float:
        """A value that changes while ranks wait for a stream, which is then no hang of theirs."""
        streams = (stager.streamed for stager in list(self._stagers.values()))
        return sum(each.progress_marker for each in streams if each)

    def finish_streams(self) -> dict[str, StagedDataset]:
        stagers = {name: self.stager(name) for name in self.staged}
        return {name: each.finish_stream() for name, each in stagers.items() if each.streamed}

    def stager(self, name: str) -> Stager:
        with self._making_stager:
            if name not in self._stagers:
                self._stagers[name] = Stager(self._context, name)
            return self._stagers[name]

    def name_of(self, source_id: str) -> str | None:
        names = self._context.job.datasets
        return next((name for name in names if self.stager(name).source_id == source_id), None)

    def stage(self, dataset: str, cached_only: bool) -> StagedDataset | None:
        self._context.cache.scratch.remove_dead_runs()
        return self._stage(dataset, cached_only, threading.Event())

    def stage_all(self, cached_only: bool) -> dict[str, StagedDataset]:
        """Stage those that are not staged yet. The first failure stops the others."""
        job, failed = self._context.job, threading.Event()
        failures: list[Exception] = []

        def stage(name: str) -> None:
            try:
                self._stage(name, cached_only, failed)
            except Exception as error:
                failures.append(error)
                failed.set()

        # Each dataset would have all of the job's limits, and fit its shares to the same room.
        partitioned = any(dataset.partition for dataset in job.datasets.values())
        in_turn = partitioned or job.origin_requests or job.origin_bytes_per_s
        self._context.cache.scratch.remove_dead_runs()
        lacking = [name for name in job.datasets if name not in self.staged]
        streams = [name for name in lacking if job.datasets[name].stream]
        others = [name for name in lacking if name not in streams]
        in_parallel(stage, others, 1 if in_turn else _MOST_SIDE_BY_SIDE)
        for name in streams:  # they take the room that is left
            stage(name)
        for error in failures:
            raise error
        return {name: self.staged[name] for name in job.datasets if name in self.staged}

    def _stage(self, name: str, cached_only: bool, halt: threading.Event) -> StagedDataset | None:
        def stop_if_asked() -> None:
            self._context.refuse_if_stopping()
            if halt.is_set():
                raise Stopped("Stopped, as another dataset has failed.")

        stop_if_asked()
        self._context.staging.add(name)
        try:
            staged = self.stager(name).stage(cached_only, stop_if_asked)
        finally:
            self._context.staging.discard(name)
        if staged and is_packages(name):
            self.packages = staged.path
        elif staged:
            self.staged[name] = staged
        return staged

    def release(self, *, drop: bool) -> None:
        """Give up the leases. With `drop`, also evict the datasets that are not to be kept."""
        for name, stager in self._stagers.items():
            with contextlib.suppress(NodestageError):
                stager.release(drop=drop and not self._context.dataset(name).keep)
