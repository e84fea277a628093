"""The steps of `nodestage bench` on a node. Their files go with the run's folder."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.node.bench import disk, spans
from nodestage.node.bench.feed import EmulatedFeed
from nodestage.node.bench.lockstep import StepBarrier, run_steps
from nodestage.node.context import Context
from nodestage.node.staging.joined import open_dataset
from nodestage.node.staging.selection import Selection
from nodestage.protocol import steps
from nodestage.protocol.bench import (
    BatchesReady,
    Emulation,
    ReadyCount,
    SourceSample,
    StagedRead,
    Transfer,
)
from nodestage.protocol.replies import StagedDataset
from nodestage.stores.base import Search
from nodestage.stores.local import LocalStore
from nodestage.stores.retries import retrying
from nodestage.system.cgroups import memory_bytes, usable_cpus
from nodestage.system.deadline import Deadline
from nodestage.system.files import remove_tree, sync_filesystem, sync_path
from nodestage.system.parallel import in_parallel
from nodestage.system.units import format_size

_DEFAULT_BYTES = 4 << 30
_WRITERS = 4


class BenchActions:
    def __init__(self, context: Context, cached: Callable[[str], StagedDataset | None]) -> None:
        """`cached` leases a dataset's copy in the cache, if there is one."""
        self._context = context
        self._cached = cached
        self._barrier = StepBarrier(0)
        context.network.serve(BatchesReady, lambda request: self._barrier.answer(request))

    def perform(self, step: steps.BenchStep) -> object:
        match step:
            case steps.WriteBenchFiles():
                self._write_files(step)
            case steps.Emulate():
                return self._emulate(step)
            case steps.SampleSource():
                return self._sample(step.dataset)
            case steps.ReadSource():
                return self._read_source(step)
            case steps.ReadStaged():
                return self._read_staged(step)
            case steps.WriteBenchCheckpoint():
                return self._write_checkpoint(step.rank_bytes)
            case steps.ReadBenchCheckpoint():
                return self._read_checkpoint(step.direct)
        return None

    @functools.cached_property
    def _folder(self) -> Path:
        return self._context.run_folder() / "bench"

    def _empty_folder(self) -> None:
        remove_tree(self._folder)
        self._folder.mkdir()

    def _size_that_fits(self, size_bytes: int | None, flag: str) -> int:
        """Return the size to use, or raise if it is more than this node's part of the free space.

        Nothing is evicted for a benchmark.
        """
        node = self._context.node
        free_bytes = int(self._context.cache.free().bytes * node.ranks / node.machine_ranks)
        if size_bytes is None:
            return min(_DEFAULT_BYTES, free_bytes // 2)
        if size_bytes > free_bytes:
            raise NodestageError(
                f"the benchmark needs {format_size(size_bytes)} in {node.scratch}, and "
                f"{format_size(max(free_bytes, 0))} is free. Lower {flag}, or free some space."
            )
        return size_bytes

    def _write_files(self, step: steps.WriteBenchFiles) -> None:
        context, file_bytes = self._context, step.file_bytes
        self._empty_folder()
        self._barrier = StepBarrier(len(context.job.nodes))
        count = max(self._size_that_fits(step.size_bytes, "--size") // file_bytes, 1)
        self._size_that_fits(count * file_bytes, "--size")
        paths = [self._folder / f"{step.workload}-{number}" for number in range(count)]
        in_parallel(lambda path: disk.write_noise(path, file_bytes, context.stop), paths, _WRITERS)
        sync_filesystem(self._folder)
        for path in paths:
            disk.forget(path)

    def _emulate(self, step: steps.Emulate) -> Emulation:
        context, timing = self._context, self._context.job.timing
        files = sorted(self._folder.glob(f"{step.workload}-*"))
        with contextlib.ExitStack() as stack:
            ask: Callable[[BatchesReady], ReadyCount | None] = self._barrier.answer
            if context.index:
                ask = stack.enter_context(contextlib.closing(context.network.dial(0))).ask

            def meet(ready: int, need: int) -> ReadyCount:
                if (answer := ask(BatchesReady(context.index, ready, need, step.seconds))) is None:
                    first = context.job.nodes[0].name
                    raise NodestageError(f"{first} stopped answering. Check that it is up.")
                return answer

            before, cpu_s, began = disk.bytes_from_disk(), time.process_time(), time.monotonic()
            shape = context.node.ranks, step.threads, step.batch_bytes, step.direct
            with EmulatedFeed(files, *shape, close_s=timing.quick_call_s) as feed:
                first_batch = Deadline(timing.first_batch_s)
                times = run_steps(feed, meet, step.step_s, context.stop, first_batch)
        after, read_bytes = disk.bytes_from_disk(), sum(feed.read_bytes)
        from_disk = None if before is None or after is None else (after - before) / read_bytes
        return Emulation(
            **vars(times),
            name=context.node.name,
            cpu_use=(time.process_time() - cpu_s) / (time.monotonic() - began) / usable_cpus(),
            data_bytes=len(files) * files[0].stat().st_size,
            memory_bytes=memory_bytes(),
            from_memory=None if from_disk is None else max(1 - from_disk, 0),
        )

    def _sample(self, dataset: str) -> SourceSample:
        """Choose spans for each node. Nodes get the same ones only if there are too few."""
        source, job = open_dataset(self._context, dataset), self._context.job
        selection = Selection(job.datasets[dataset], source.basename)
        listing = retrying(lambda: source.scan(Search(selection.wants)), self._context.stop)
        files = (file for file in listing.files if selection.wants(file.path))
        count = len(job.nodes)
        chosen = spans.sample(files, not listing.details.lacks_ranges, spans.MOST_SPANS * count)
        return SourceSample([chosen[i::count] or chosen for i in range(count)], listing.details)

    def _read_source(self, step: steps.ReadSource) -> Transfer:
        """Read within the job's `origin` limits, and keep the bytes unless the cache has a copy."""
        self._empty_folder()
        job, node = self._context.job, self._context.node
        store = open_dataset(self._context, step.dataset).store_for(step.details)
        read = spans.TimedRead(store, step.seconds, self._context.stop)
        read.most_bytes = self._size_that_fits(step.size_bytes, "--size")
        read.bytes_per_s = job.origin_bytes_per_s and job.origin_bytes_per_s / len(job.nodes)
        read.copy_to = None if self._cached(step.dataset) else self._folder
        readers = 1 if store.concurrency.most == 1 else step.threads * node.ranks
        if job.origin_requests:
            readers = min(readers, max(job.origin_requests // len(job.nodes), 1))
        found = read.run(node.name, step.spans, readers)
        sync_filesystem(self._folder)
        return found

    def _read_staged(self, step: steps.ReadStaged) -> StagedRead:
        node = self._context.node
        copy = None if any(self._folder.iterdir()) else self._cached(step.dataset)
        store = LocalStore(copy.path if copy else str(self._folder))
        chosen = spans.sample(store.scan().files, True, spans.MOST_SPANS)
        read = spans.TimedRead(store, step.seconds, self._context.stop)
        found = read.run(node.name, chosen, step.threads * node.ranks)
        return StagedRead(**vars(found), cached=copy is not None)

    def _write_checkpoint(self, rank_bytes: int) -> Transfer:
        self._empty_folder()
        self._size_that_fits(rank_bytes * self._context.node.ranks, "--checkpoint-size")

        def write(path: Path) -> int:
            disk.write_noise(path, rank_bytes, self._context.stop)
            sync_path(path)
            return rank_bytes

        found = self._for_each_rank(write)
        for path in self._folder.iterdir():
            disk.forget(path)
        return found

    def _read_checkpoint(self, direct: bool) -> Transfer:
        def read(path: Path) -> int:
            with disk.new_buffer() as buffer:
                return sum(disk.read_chunks(path, buffer, direct))

        return self._for_each_rank(read)

    def _for_each_rank(self, work: Callable[[Path], int]) -> Transfer:
        paths = [self._folder / f"rank-{rank}" for rank in range(self._context.node.ranks)]
        began = time.monotonic()
        size_bytes = sum(in_parallel(work, paths))
        return Transfer(self._context.node.name, size_bytes, len(paths), time.monotonic() - began)
