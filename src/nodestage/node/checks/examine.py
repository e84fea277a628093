"""The checks behind `nodestage doctor`, of which the quick ones also open every run.

A check that fails stops no other.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import platform
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from nodestage.errors import NodestageError, TransientError, explain
from nodestage.node.checks import fabric
from nodestage.node.checks.gpu_checks import check_builds, describe_gpus
from nodestage.node.checks.probe import check_programs, probe_disk
from nodestage.node.checks.resources import CpuFacts, judge_cpus, scratch_in_memory
from nodestage.node.context import Context
from nodestage.node.ranks import nccl
from nodestage.node.staging.joined import open_dataset
from nodestage.node.staging.selection import Selection
from nodestage.output.folder import Output
from nodestage.protocol.checks import Check, ScratchDisk
from nodestage.protocol.job import Training
from nodestage.protocol.steps import FindMarker, RemoveMarker, WriteMarker
from nodestage.stores.base import Search
from nodestage.stores.retries import retrying
from nodestage.system.cgroups import cpu_quota, memory_bytes
from nodestage.system.parallel import in_parallel, within
from nodestage.system.rdma import find_rdma, lockable_bytes
from nodestage.system.units import format_size

_LEAST_SHM_BYTES = 256 << 20
_LEAST_OPEN_FILES = 1024
_PACKAGES = ("torch", "torchvision", "nvidia-dali-cuda120", "nvidia-dali-cuda130", "mpi4py")

# By name. Each returns what it found or its own verdicts, or raises.
Checks = dict[str, Callable[[], str | Iterable[Check]]]


def quick_checks(context: Context, disk: ScratchDisk) -> list[Check]:
    """Make the checks that the probe, the network test and staging leave out."""
    in_memory = scratch_in_memory(disk, context.job.allow_filesystems, memory_bytes())
    return [*filter(None, [in_memory]), *(_for_ranks(context) if context.job.training else [])]


def examine(context: Context) -> list[Check]:
    """Make every check that needs no other node."""
    training = context.job.training
    checks: Checks = {"python": lambda: _python(training), "scratch": lambda: _scratch(context)}
    if training and training.device == "cuda":
        checks["gpus"] = lambda: describe_gpus(context)
    sizes: dict[str, float] = {}
    for name in context.secrets.sources:
        checks[f"dataset {name}"] = functools.partial(_source, context, name, sizes)
    findings = _run(context, checks)
    if sizes and context.touched_scratch:
        findings += _run(context, {"room": lambda: _space(context, sizes)})
    return findings + (
        _for_ranks(context) if training else _run(context, {"open files": _open_files})
    )


def _for_ranks(context: Context) -> list[Check]:
    training, limit_s = context.training, context.job.timing.gpu_driver_s
    checks: Checks = {
        "packages": lambda: within(limit_s, lambda: [*check_builds(context)], "Python's folder")
    }
    if not training.stages_apart:
        checks["cpus"] = lambda: [_cpus(context)]
    uses_nccl = training.device == "cuda" and not fabric.wants_tcp(context.secrets.train_env)
    if len(context.job.nodes) > 1 and (uses_nccl or training.launcher == "mpi"):
        checks["rdma"] = lambda: _rdma(context, uses_nccl)
    checks |= {"open files": _open_files, "shared memory": _shared_memory}
    return _run(context, checks | {"output": lambda: _output(context)})


def _run(context: Context, checks: Checks) -> list[Check]:
    def run(name: str) -> list[Check]:
        try:
            found = checks[name]()
            return [Check(name, True, found)] if isinstance(found, str) else list(found)
        except Exception as caught:
            error = explain(caught, "the check failed")
            return [Check(name, False, str(error), may_pass=isinstance(error, TransientError))]

    scrub = context.journal.scrubber.text
    return [replace(c, detail=scrub(c.detail)) for each in in_parallel(run, checks) for c in each]


def _python(training: Training | None) -> str:
    if training:
        check_programs(training)
    found = [f"{sys.executable} is {platform.python_version()}"]
    for package in _PACKAGES if training else ():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return "; ".join(found)


def _cpus(context: Context) -> Check:
    granted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    facts = CpuFacts(
        bound_to=len(os.sched_getaffinity(0)),
        quota=cpu_quota(),
        asked_per_rank=context.training.cpus_per_rank,
        granted=int(granted) if granted.isdecimal() else None,
    )
    return judge_cpus(facts, context.node.machine_ranks, context.training.device == "cuda")


def _rdma(context: Context, uses_nccl: bool) -> Iterator[Check]:
    env = {**os.environ, **context.secrets.train_env}
    rdma = find_rdma(env.get("LD_LIBRARY_PATH", ""))
    if uses_nccl:
        yield fabric.judge_rdma(rdma, nccl.settings(env))
    yield fabric.judge_memlock(lockable_bytes(), rdma)


def _scratch(context: Context) -> str | list[Check]:
    disk = probe_disk(context.job, context.node)
    _ = context.cache  # can it be written and locked?
    if in_memory := scratch_in_memory(disk, context.job.allow_filesystems, memory_bytes()):
        return [in_memory]
    kind = f"{disk.filesystem}, {'NVMe' if disk.nvme else 'not NVMe'}"
    return f"{disk.scratch} on {disk.device} ({kind}), {format_size(disk.free_bytes)} free"


def _open_files() -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < _LEAST_OPEN_FILES:
        raise NodestageError(
            f"only {limit} files may be open, too few for loaders. Raise that with `ulimit -n`."
        )
    return f"up to {limit}"


def _shared_memory() -> str:
    usage = os.statvfs("/dev/shm")
    free_bytes = usage.f_bavail * usage.f_frsize
    if free_bytes < _LEAST_SHM_BYTES:
        raise NodestageError(
            f"/dev/shm has {format_size(free_bytes)} free, too little for NCCL and data loaders. "
            "Enlarge it (`cluster.shm_per_rank` on Kubernetes, `--shm-size` for Docker)."
        )
    return f"{format_size(free_bytes)} free"


def _source(context: Context, name: str, sizes: dict[str, float]) -> str:
    """List and read a source, and note in `sizes` the least that this node will hold of it."""
    dataset, source = context.job.datasets[name], open_dataset(context, name)
    limit_s, selection = context.job.timing.doctor_listing_s, Selection(dataset, source.basename)
    search = Search(selection.wants)
    listing = within(limit_s, lambda: retrying(lambda: source.scan(search)), source.url)
    files, store = listing.files, source.store_for(listing.details)
    files.keep(selection.wants)
    if not files:
        raise NodestageError(selection.why_empty(source.url))
    largest = max(files, key=lambda file: file.size or 0)
    if largest.size != 0:
        within(limit_s, lambda: retrying(lambda: b"".join(store.read(largest, 0, 1))), store.url)
    total = sum(file.size or 0 for file in files)
    if not (selection.narrows and selection.unpacks(largest.path)):
        share = context.node.ranks / sum(node.ranks for node in context.job.nodes)
        sizes[name] = total * share if dataset.partition else total
    return f"{len(files):,} file(s), {format_size(total)}; readable"


def _space(context: Context, sizes: dict[str, float]) -> str:
    """Check that the data fits. Cached bytes count as free: they are this data, or evictable."""
    datasets = context.job.datasets
    sizes = {name: size for name, size in sizes.items() if not datasets[name].stream}
    cached = sum(entry.facts().disk_bytes for entry in context.cache.entries())
    usable = probe_disk(context.job, context.node).free_bytes + cached
    usable = min(usable, context.job.cache_limit_bytes or usable)
    figures = f"the data needs at least {format_size(sum(sizes.values()))} of {format_size(usable)}"
    # Shares are capped by each node's space, so one node cannot tell that they will not fit.
    whole = (size for name, size in sizes.items() if not datasets[name].partition)
    if sum(whole) > usable:
        raise NodestageError(
            f"{figures}. Free some space, raise `cluster.cache_limit`, share the data out with "
            "`placement: partition`, or use `placement: stream`."
        )
    return figures


def _output(context: Context) -> str:
    assert context.secrets.output
    output, name = Output(context.secrets.output), f".{context.run}"
    output.ask(lambda: (output.store.put(name, b"a test of writing"), output.store.remove(name)))
    return "writable"


def use_marker(
    context: Context, output: Output, step: WriteMarker | FindMarker | RemoveMarker
) -> bool | None:
    """Write, look for or remove the file that shows whether the nodes share one `output`."""
    name = f".{context.run.rpartition('-')[0]}"  # the same on all nodes
    match step:
        case WriteMarker():
            output.ask(lambda: output.store.put(name, b"-"))
        case FindMarker():
            return name in output.names("")
        case RemoveMarker():
            output.ask(lambda: output.store.remove(name))
    return None
