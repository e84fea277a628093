"""The job's datasets on this node, each with its stager."""

from __future__ import annotations

import contextlib
import threading
from typing import get_args

from nodestage.errors import NodestageError
from nodestage.node.context import Context
from nodestage.node.staging.stager import Stager
from nodestage.protocol.peers import StagingRequest
from nodestage.protocol.replies import StagedDataset


class Datasets:
    def __init__(self, context: Context) -> None:
        self.staged: dict[str, StagedDataset] = {}
        self._context = context
        self._stagers: dict[str, Stager] = {}
        self._making_stager = threading.Lock()
        for kind in get_args(StagingRequest):
            context.network.serve(
                kind, lambda asked: self.stager(asked.dataset).peers.answer(asked)
            )

    def stager(self, name: str) -> Stager:
        with self._making_stager:
            if name not in self._stagers:
                self._stagers[name] = Stager(self._context, name)
            return self._stagers[name]

    def name_of(self, source_id: str) -> str | None:
        names = self._context.job.datasets
        return next((name for name in names if self.stager(name).source_id == source_id), None)

    def stage(self, dataset: str, cached_only: bool) -> StagedDataset | None:
        self._context.refuse_if_stopping()
        self._context.cache.scratch.remove_dead_runs()
        self._context.staging = dataset
        try:
            staged = self.stager(dataset).stage(cached_only)
        finally:
            self._context.staging = None
        if staged:
            self.staged[dataset] = staged
        return staged

    def release(self, *, drop: bool) -> None:
        """Give up the leases. With `drop`, also evict the datasets that are not to be kept."""
        for name, stager in self._stagers.items():
            with contextlib.suppress(NodestageError):
                stager.release(drop=drop and not self._context.job.datasets[name].keep)
