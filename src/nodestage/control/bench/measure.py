"""Taking all nodes through each measurement together, and summing up what they found."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

from nodestage.control.allocation import Allocation
from nodestage.control.bench.workloads import WORKLOADS, Settings
from nodestage.control.network import connect_nodes
from nodestage.control.plan import Plan, plan_upkeep
from nodestage.errors import NodestageError, Stopped
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.codec import Json
from nodestage.spec import Job
from nodestage.system.parallel import in_parallel
from nodestage.system.units import format_size

NOTE = "This emulates MLPerf Storage's workload shapes. It is not an MLPerf result."
# MLPerf Storage's rule for data that the page cache cannot answer for.
_TIMES_MEMORY = 5
_DATASET_THREADS = 4
_CPU_BOUND = 0.8


def plan_bench(job: Job) -> Plan:
    """The ranks' share of CPUs and memory, and no GPU."""
    plan = plan_upkeep(job, "bench")
    return dataclasses.replace(plan, request=dataclasses.replace(plan.request, runs_ranks=True))


class Bench:
    def __init__(self, agents: Allocation, settings: Settings, say: Callable[[str], None]) -> None:
        self._agents = agents
        self._settings = settings
        self._say = say
        self._job = agents.plan.request.job.placed_on(agents.nodes)
        self._ranks = sum(node.ranks for node in self._job.nodes)
        self._warnings: list[str] = []

    def measure(self) -> Json:
        try:
            probes = self._on_all("probe", lambda _: {})
            if len(probes) > 1:
                connect_nodes(self._agents)
            datasets = [self._dataset(name) for name in self._job.datasets]  # these may be mistyped
            workloads = [self._workload(name) for name in self._settings.workloads]
            checkpoint = self._checkpoint() if self._settings.checkpoint_bytes else None
        finally:
            self._clean()
        disks = [{key: probe[key] for key in ("device", "filesystem", "nvme")} for probe in probes]
        return {
            "status": "completed",
            "note": NOTE,
            "nodes": [
                {"name": node.name, "ranks": node.ranks, **disk}
                for node, disk in zip(self._job.nodes, disks, strict=True)
            ],
            "workloads": workloads,
            "datasets": datasets,
            "checkpoint": checkpoint,
            "warnings": self._warnings,
        }

    def _on_all(self, step: str, args: Callable[[int], Json]) -> list[Json]:
        """One node's failure stops the others, which would wait for it."""
        causes: list[NodestageError] = []

        def call(index: int) -> Json:
            node = self._agents.nodes[index]
            try:
                return {"name": node, **self._agents.call(node, step, **args(index))}
            except NodestageError as error:
                causes.append(error)
                self._agents.stop(StopKind.ABORT)
                return {}

        found = in_parallel(call, range(len(self._agents.nodes)))
        if causes:
            raise min(causes, key=lambda error: isinstance(error, Stopped))
        return found

    def _do(self, action: str, **args: object) -> list[Json]:
        return self._on_all("bench", lambda _: {"action": action, "args": args})

    def _clean(self) -> None:
        self._agents.stop(StopKind.ABORT)
        with contextlib.suppress(NodestageError):  # a lost node's files go with the next sweep
            in_parallel(lambda n: self._agents.call(n, "clean", drop=False), self._agents.reachable)

    def _workload(self, name: str) -> Json:
        settings, shape = self._settings, WORKLOADS[name]
        step_s = settings.step_s or shape.step_s[settings.accelerator]
        threads = settings.read_threads or shape.read_threads
        batch_bytes = shape.batch * shape.sample_bytes
        self._say(f"{name}: writing its files")
        file_bytes = shape.sample_bytes * shape.samples_per_file
        self._do("write_files", name=name, file_bytes=file_bytes, size_bytes=settings.size_bytes)
        self._say(f"{name}: feeding {self._ranks} emulated accelerator(s)")
        pace = {"batch_bytes": batch_bytes, "step_s": step_s, "seconds": settings.seconds}
        nodes = self._do("emulate", name=name, threads=threads, direct=settings.direct, **pace)
        utilisation = min(node["utilisation"] for node in nodes)
        cached = [n for n in nodes if n["data_bytes"] < _TIMES_MEMORY * n["memory_bytes"]]
        if cached and not settings.direct:
            self._warnings.append(_cache_warning(name, cached[0]))
        slowest = max(nodes, key=lambda node: node["disk_wait"])
        if utilisation < shape.threshold and slowest["cpu_use"] > _CPU_BOUND:
            self._warnings.append(
                f"{name}: reading took {slowest['cpu_use']:.0%} of {slowest['name']}'s CPUs, so "
                "they may be the limit and not its disk. Ask for more CPUs, or add --direct."
            )
        return {
            "name": name,
            "accelerator": None if settings.step_s else settings.accelerator,
            "step_s": step_s,
            "read_threads": threads,
            "direct": settings.direct,
            "utilisation": utilisation,
            "threshold": shape.threshold,
            "meets": utilisation >= shape.threshold,
            "page_cache_can_hold": bool(cached) and not settings.direct,
            "samples_per_s": utilisation * self._ranks * shape.batch / step_s,
            "bytes_per_s": utilisation * self._ranks * batch_bytes / step_s,
            "needed_bytes_per_s": shape.threshold * self._ranks * batch_bytes / step_s,
            "slowest": slowest["name"] if slowest["disk_wait"] > 0.01 else None,
            "nodes": nodes,
        }

    def _dataset(self, name: str) -> Json:
        """The source is listed once, and each node reads other parts of it."""
        self._say(f"{name}: reading the source, then the nodes' disks")
        settings = self._settings
        threads = settings.read_threads or _DATASET_THREADS
        limits = {"dataset": name, "seconds": settings.seconds, "threads": threads}
        shares = self._agents.call(
            self._agents.nodes[0], "bench", action="sample", args={"dataset": name}
        )
        args = {"size": settings.size_bytes, **limits}
        source = self._on_all(
            "bench", lambda i: {"action": "read_source", "args": {**args, "share": shares[i]}}
        )
        staged = self._do("read_staged", **limits)
        return {
            "name": name,
            "source": _together(source),
            "staged": _together(staged),
            "copy": "cache" if all(node["cached"] for node in staged) else "sample",
        }

    def _checkpoint(self) -> Json:
        size_bytes = self._settings.checkpoint_bytes
        self._say(f"checkpoint: writing and reading {format_size(size_bytes)}")
        written = self._do("write_checkpoint", rank_bytes=-(-size_bytes // self._ranks))
        read = self._do("read_checkpoint", direct=self._settings.direct)
        return {"write": _together(written), "read": _together(read)}


def _together(nodes: list[Json]) -> Json:
    """All nodes' work over the slowest one's time."""
    seconds = max(node["seconds"] for node in nodes)
    size_bytes, files = (sum(node[key] for node in nodes) for key in ("bytes", "files"))
    rates = {"bytes_per_s": size_bytes / seconds, "files_per_s": files / seconds}
    return {"bytes": size_bytes, "seconds": seconds, **rates, "nodes": nodes}


def _cache_warning(workload: str, node: Json) -> str:
    share = node["from_memory"]
    answered = "" if share is None else f", and memory answered {share:.0%} of the reads"
    return (
        f"{workload}: the page cache can hold much or all of the data. {node['name']} has "
        f"{format_size(node['memory_bytes'])} of memory for {format_size(node['data_bytes'])} of "
        f"files{answered}. To measure the disks, add --direct, or --size "
        f"{-(-_TIMES_MEMORY * node['memory_bytes'] >> 30)}GiB."
    )
