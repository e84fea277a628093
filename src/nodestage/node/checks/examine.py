"""The checks behind `nodestage doctor`, of which the quick ones also open every run.

A check that fails stops no other.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import resource
import sys
from collections.abc import Callable
from pathlib import Path

from nodestage.errors import NodestageError, TransientError, explain
from nodestage.node.checks.probe import check_gpus, check_programs, probe_disk
from nodestage.node.context import Context
from nodestage.node.staging.joined import open_dataset
from nodestage.node.staging.selection import Selection
from nodestage.output.folder import Output
from nodestage.protocol.checks import Check
from nodestage.protocol.job import Training
from nodestage.protocol.steps import FindMarker, RemoveMarker, WriteMarker
from nodestage.stores.base import Search
from nodestage.stores.retries import retrying
from nodestage.system.cgroups import usable_cpus
from nodestage.system.parallel import in_parallel, within
from nodestage.system.units import format_size

_LEAST_SHM_BYTES = 256 << 20
_LEAST_OPEN_FILES = 1024
_PACKAGES = ("torch", "torchvision", "nvidia-dali-cuda120", "nvidia-dali-cuda130", "mpi4py")

Checks = dict[str, Callable[[], str]]  # by name; each returns what it found, or raises


def quick_checks(context: Context) -> list[Check]:
    """Make the checks for training that the probe, the network test and staging leave out."""
    checks: Checks = {"open files": _open_files, "shared memory": _shared_memory}
    return _run(context, checks | {"output": lambda: _output(context)})


def examine(context: Context) -> list[Check]:
    """Make every check that needs no other node."""
    training = context.job.training
    checks: Checks = {"python": lambda: _python(training), "scratch": lambda: _scratch(context)}
    if training and training.device == "cuda":
        checks["gpus"] = lambda: _gpus(context)
    sizes: dict[str, float] = {}
    for name in context.secrets.sources:
        checks[f"dataset {name}"] = functools.partial(_source, context, name, sizes)
    findings = _run(context, checks)
    if sizes and context.touched_scratch:
        findings += _run(context, {"room": lambda: _space(context, sizes)})
    return findings + (
        quick_checks(context) if training else _run(context, {"open files": _open_files})
    )


def _run(context: Context, checks: Checks) -> list[Check]:
    def run(name: str) -> Check:
        try:
            return Check(name, True, scrub(checks[name]()))
        except Exception as caught:
            error = explain(caught, "the check failed")
            return Check(name, False, scrub(str(error)), may_pass=isinstance(error, TransientError))

    scrub = context.journal.scrubber.text
    return in_parallel(run, checks)


def _python(training: Training | None) -> str:
    if training:
        check_programs(training)
    found = [f"{sys.executable} is {platform.python_version()}, with {usable_cpus()} CPU(s)"]
    for package in _PACKAGES if training else ():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return "; ".join(found)


def _gpus(context: Context) -> str:
    return f"{check_gpus(context.node, context.mailbox, context.job.timing)} visible{_driver()}"


def _driver() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"\b\d{3}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text()):
            return f", driver {found[0]}"
    return ""


def _scratch(context: Context) -> str:
    disk = probe_disk(context.job, context.node)
    _ = context.cache  # can it be written and locked?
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
    cached = sum(entry.facts().disk_bytes for entry in context.cache.entries())
    usable = probe_disk(context.job, context.node).free_bytes + cached
    usable = min(usable, context.job.cache_limit_bytes or usable)
    figures = f"the data needs at least {format_size(sum(sizes.values()))} of {format_size(usable)}"
    # Shares are capped by each node's space, so one node cannot tell that they will not fit.
    whole = (size for name, size in sizes.items() if not context.job.datasets[name].partition)
    if sum(whole) > usable:
        raise NodestageError(
            f"{figures}. Free some space, raise `cluster.cache_limit`, or share the data out with "
            "`placement: partition`."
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
