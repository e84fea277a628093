"""Taking all nodes through each measurement together, and summing up what they found."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

from nodestage.control.allocation import Allocation
from nodestage.control.bench.results import (
    NOTE,
    BenchNode,
    BenchResult,
    CheckpointResult,
    DatasetResult,
    StagedCopy,
    Throughput,
    WorkloadResult,
)
from nodestage.control.bench.workloads import WORKLOADS, Settings
from nodestage.control.network import connect_nodes
from nodestage.control.plan import Plan, plan_upkeep
from nodestage.errors import NodestageError, Stopped
from nodestage.protocol import steps
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.bench import Emulation
from nodestage.spec import Job
from nodestage.system.parallel import in_parallel
from nodestage.system.units import format_size

R = TypeVar("R")

# MLPerf Storage asks for this many times a node's memory in data, to defeat the page cache.
_TIMES_MEMORY = 5
_DATASET_THREADS = 4
_CPU_BOUND = 0.8


def plan_bench(job: Job) -> Plan:
    """Plan an allocation with the ranks' CPUs and memory, and no GPU."""
    plan = plan_upkeep(job, "bench")
    return dataclasses.replace(plan, request=dataclasses.replace(plan.request, runs_ranks=True))


class Bench:
    def __init__(
        self, allocation: Allocation, settings: Settings, say: Callable[[str], None]
    ) -> None:
        self._allocation = allocation
        self._settings = settings
        self._say = say
        self._job = allocation.plan.request.job.placed_on(allocation.nodes)
        self._ranks = sum(node.ranks for node in self._job.nodes)
        self._warnings: list[str] = []

    def measure(self) -> BenchResult:
        try:
            probes = self._on_all(steps.Probe())
            if len(probes) > 1:
                connect_nodes(self._allocation)
            # The datasets come first, so that a mistyped source is found before a long wait.
            datasets = [self._dataset(name) for name in self._job.datasets]
            workloads = [self._workload(name) for name in self._settings.workloads]
            checkpoint = self._checkpoint() if self._settings.checkpoint_bytes else None
        finally:
            self._clean()
        nodes = [
            BenchNode(node.name, node.ranks, probe.device, probe.filesystem, probe.nvme)
            for node, probe in zip(self._job.nodes, probes, strict=True)
        ]
        return BenchResult(NOTE, nodes, workloads, datasets, checkpoint, self._warnings)

    def _on_all(self, step: steps.Step[R]) -> list[R]:
        return self._on_each([step] * len(self._allocation.nodes))

    def _on_each(self, each: Sequence[steps.Step[R]]) -> list[R]:
        """Have each node do its step. A failure stops the other nodes, which would wait for it."""
        allocation, causes = self._allocation, list[NodestageError]()

        def ask(index: int) -> R:
            try:
                return allocation.ask(allocation.nodes[index], each[index])
            except NodestageError as error:
                causes.append(error)
                allocation.stop(StopKind.ABORT)
                raise

        try:
            return in_parallel(ask, range(len(each)))
        except NodestageError:
            raise min(causes, key=lambda error: isinstance(error, Stopped)) from None

    def _clean(self) -> None:
        allocation = self._allocation
        allocation.stop(StopKind.ABORT)
        with contextlib.suppress(NodestageError):  # a lost node's files go with the next sweep
            in_parallel(lambda n: allocation.ask(n, steps.Clean(drop=False)), allocation.reachable)

    def _workload(self, name: str) -> WorkloadResult:
        settings, shape = self._settings, WORKLOADS[name]
        step_s = settings.step_s or shape.step_s[settings.accelerator]
        threads = settings.read_threads or shape.read_threads
        batch_bytes = shape.batch * shape.sample_bytes
        self._say(f"{name}: writing its files")
        file_bytes = shape.sample_bytes * shape.samples_per_file
        self._on_all(steps.WriteBenchFiles(name, file_bytes, settings.size_bytes))
        self._say(f"{name}: feeding {self._ranks} emulated accelerator(s)")
        nodes = self._on_all(
            steps.Emulate(name, threads, settings.direct, batch_bytes, step_s, settings.seconds)
        )
        utilisation = min(node.utilisation for node in nodes)
        cached = [node for node in nodes if node.data_bytes < _TIMES_MEMORY * node.memory_bytes]
        if cached and not settings.direct:
            self._warnings.append(_cache_warning(name, cached[0]))
        slowest = max(nodes, key=lambda node: node.disk_wait)
        if utilisation < shape.threshold and slowest.cpu_use > _CPU_BOUND:
            self._warnings.append(
                f"{name}: reading took {slowest.cpu_use:.0%} of {slowest.name}'s CPUs, so "
                "they may be the limit and not its disk. Ask for more CPUs, or add --direct."
            )
        return WorkloadResult(
            name=name,
            accelerator=None if settings.step_s else settings.accelerator,
            step_s=step_s,
            read_threads=threads,
            direct=settings.direct,
            utilisation=utilisation,
            threshold=shape.threshold,
            meets=utilisation >= shape.threshold,
            page_cache_can_hold=bool(cached) and not settings.direct,
            samples_per_s=utilisation * self._ranks * shape.batch / step_s,
            bytes_per_s=utilisation * self._ranks * batch_bytes / step_s,
            needed_bytes_per_s=shape.threshold * self._ranks * batch_bytes / step_s,
            slowest=slowest.name if slowest.disk_wait > 0.01 else None,
            nodes=nodes,
        )

    def _dataset(self, name: str) -> DatasetResult:
        """Time reads from the source, of other spans on each node, and then from the disks."""
        self._say(f"{name}: reading the source, then the nodes' disks")
        seconds, size_bytes = self._settings.seconds, self._settings.size_bytes
        threads = self._settings.read_threads or _DATASET_THREADS
        sample = self._allocation.ask(self._allocation.nodes[0], steps.SampleSource(name))
        source = self._on_each(
            [
                steps.ReadSource(name, spans, sample.details, threads, seconds, size_bytes)
                for spans in sample.spans
            ]
        )
        staged = self._on_all(steps.ReadStaged(name, threads, seconds))
        copy = StagedCopy.CACHE if all(node.cached for node in staged) else StagedCopy.SAMPLE
        return DatasetResult(name, Throughput.of(source), Throughput.of(staged), copy)

    def _checkpoint(self) -> CheckpointResult:
        size_bytes = self._settings.checkpoint_bytes
        self._say(f"checkpoint: writing and reading {format_size(size_bytes)}")
        written = self._on_all(steps.WriteBenchCheckpoint(-(-size_bytes // self._ranks)))
        read = self._on_all(steps.ReadBenchCheckpoint(self._settings.direct))
        return CheckpointResult(Throughput.of(written), Throughput.of(read))


def _cache_warning(workload: str, node: Emulation) -> str:
    fraction = node.from_memory
    answered = "" if fraction is None else f", and memory answered {fraction:.0%} of the reads"
    return (
        f"{workload}: the page cache can hold much or all of the data. {node.name} has "
        f"{format_size(node.memory_bytes)} of memory for {format_size(node.data_bytes)} of "
        f"files{answered}. To measure the disks, add --direct, or --size "
        f"{-(-_TIMES_MEMORY * node.memory_bytes >> 30)}GiB."
    )
