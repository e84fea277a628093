"""What the bench step can do. All its files are in the run's folder, and go with the run."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.node.bench import disk, spans
from nodestage.node.bench.feed import EmulatedFeed
from nodestage.node.bench.lockstep import Tally, run_steps
from nodestage.node.context import Context
from nodestage.node.staging.selection import Selection
from nodestage.protocol.codec import Json
from nodestage.stores import Store, open_store
from nodestage.stores.base import retrying
from nodestage.stores.local import LocalStore
from nodestage.system.cgroups import usable_cpus
from nodestage.system.files import remove_tree, sync_filesystem, sync_path
from nodestage.system.parallel import in_parallel
from nodestage.system.units import format_size

_DEFAULT_BYTES = 4 << 30
_WRITERS = 4


class Actions:
    def __init__(self, context: Context, cached: Callable[[str], Json | None]) -> None:
        """`cached` leases a dataset's copy in the cache, if there is one."""
        self._context = context
        self._cached = cached
        self._tally = Tally(0)
        context.network.services["bench"] = lambda request: self._tally.answer(request)

    @functools.cached_property
    def _folder(self) -> Path:
        return self._context.run_folder() / "bench"

    def _start_afresh(self) -> None:
        remove_tree(self._folder)
        self._folder.mkdir()

    def _room_for(self, size_bytes: int | None, flag: str) -> int:
        """Nothing is evicted for a benchmark. Nodes that share a machine share its free space."""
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

    def write_files(self, name: str, file_bytes: int, size_bytes: int | None) -> Json:
        self._start_afresh()
        self._tally = Tally(len(self._context.job.nodes))
        count = max(self._room_for(size_bytes, "--size") // file_bytes, 1)
        self._room_for(count * file_bytes, "--size")
        paths = [self._folder / f"{name}-{number}" for number in range(count)]
        in_parallel(lambda p: disk.write_noise(p, file_bytes, self._context.stop), paths, _WRITERS)
        sync_filesystem(self._folder)
        for path in paths:
            disk.forget(path)
        return {}

    def emulate(
        self, name: str, threads: int, direct: bool, batch_bytes: int, step_s: float, seconds: float
    ) -> Json:
        context = self._context
        files = sorted(self._folder.glob(f"{name}-*"))
        with contextlib.ExitStack() as stack:
            ask: Callable[[Json], Json | None] = self._tally.answer
            if context.index:
                ask = stack.enter_context(contextlib.closing(context.network.dial(0))).exchange

            def meet(ready: int, need: int) -> Json:
                own = {"node": context.index, "ready": ready, "need": need, "seconds": seconds}
                if (answer := ask({"service": "bench", **own})) is None:
                    lead = context.job.nodes[0].name
                    raise NodestageError(f"{lead} stopped answering. Check that it is up.")
                return answer

            before, cpu_s, began = disk.bytes_from_disk(), time.process_time(), time.monotonic()
            with EmulatedFeed(files, context.node.ranks, threads, batch_bytes, direct) as feed:
                found = run_steps(feed, meet, step_s, context.stop)
        after, read_bytes = disk.bytes_from_disk(), sum(feed.read_bytes)
        from_disk = None if before is None or after is None else (after - before) / read_bytes
        return {
            **found,
            "cpu_use": (time.process_time() - cpu_s) / (time.monotonic() - began) / usable_cpus(),
            "data_bytes": len(files) * files[0].stat().st_size,
            "memory_bytes": disk.memory_bytes(),
            "from_memory": None if from_disk is None else max(1 - from_disk, 0),
        }

    def _source(self, dataset: str) -> Store:
        return open_store(self._context.secrets.sources[dataset])

    def sample(self, dataset: str) -> list[list[spans.Span]]:
        """For each node, what to read. They read the same only if there is too little."""
        store, job = self._source(dataset), self._context.job
        selection = Selection(job.datasets[dataset], store.basename, [], 0)
        files = (
            file
            for file in retrying(store.scan, self._context.stop).files
            if selection.unpacks(file.path) or selection.keeps(file.path, file.size or 0)
        )
        count = len(job.nodes)
        chosen = spans.sample(files, store.ranges, spans.MOST_SPANS * count)
        return [chosen[index::count] or chosen for index in range(count)]

    def read_source(
        self, dataset: str, share: list[spans.Span], threads: int, seconds: float, size: int | None
    ) -> Json:
        """Within the job's `origin` limits. What is read is kept, unless the cache has a copy."""
        self._start_afresh()
        job, store = self._context.job, self._source(dataset)
        read = spans.TimedRead(store, seconds, self._context.stop)
        read.most_bytes = self._room_for(size, "--size")
        read.bytes_per_s = job.origin_bytes_per_s and job.origin_bytes_per_s / len(job.nodes)
        read.copy_to = None if self._cached(dataset) else self._folder
        readers = 1 if store.readers == 1 else threads * self._context.node.ranks
        if job.origin_requests:
            readers = min(readers, max(job.origin_requests // len(job.nodes), 1))
        found = read.run(share, readers)
        sync_filesystem(self._folder)
        return found

    def read_staged(self, dataset: str, threads: int, seconds: float) -> Json:
        copy = None if any(self._folder.iterdir()) else self._cached(dataset)
        store = LocalStore(copy["path"] if copy else str(self._folder))
        chosen = spans.sample(store.scan().files, True, spans.MOST_SPANS)
        read = spans.TimedRead(store, seconds, self._context.stop)
        return {**read.run(chosen, threads * self._context.node.ranks), "cached": bool(copy)}

    def write_checkpoint(self, rank_bytes: int) -> Json:
        self._start_afresh()
        self._room_for(rank_bytes * self._context.node.ranks, "--checkpoint-size")

        def write(path: Path) -> int:
            disk.write_noise(path, rank_bytes, self._context.stop)
            sync_path(path)
            return rank_bytes

        found = self._for_each_rank(write)
        for path in self._folder.iterdir():
            disk.forget(path)
        return found

    def read_checkpoint(self, direct: bool) -> Json:
        def read(path: Path) -> int:
            with disk.new_buffer() as buffer:
                return sum(disk.read_chunks(path, buffer, direct))

        return self._for_each_rank(read)

    def _for_each_rank(self, work: Callable[[Path], int]) -> Json:
        paths = [self._folder / f"rank-{rank}" for rank in range(self._context.node.ranks)]
        began = time.monotonic()
        size_bytes = sum(in_parallel(work, paths))
        return {"bytes": size_bytes, "files": len(paths), "seconds": time.monotonic() - began}
