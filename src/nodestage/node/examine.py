"""The checks behind `nodestage doctor`. Unlike the probe, it goes on after a failure."""

from __future__ import annotations

import functools
import os
import platform
import resource
import sys
from collections.abc import Callable

from nodestage import wire
from nodestage.errors import NodestageError, explain
from nodestage.node.cgroups import usable_cpus
from nodestage.node.context import Context
from nodestage.node.probe import check_gpus, check_programs, probe_disk
from nodestage.node.training.output import Output
from nodestage.stores import open_store
from nodestage.stores.base import retrying
from nodestage.units import format_size

_LEAST_SHM_BYTES = 256 << 20
_LEAST_OPEN_FILES = 1024


def examine(context: Context) -> list[wire.Json]:
    checks: dict[str, Callable[[], str]] = {
        "python": lambda: _python(context.job.training),
        "scratch": lambda: _scratch(context),
        "open files": _open_files,
    }
    if training := context.job.training:
        checks |= {"shared memory": _shared_memory, "output": lambda: _output(context)}
        if training.device == "cuda":
            checks["gpus"] = lambda: f"{check_gpus(context.node, context.mailbox)} visible"
    for name, location in context.secrets.sources.items():
        checks[f"dataset {name}"] = functools.partial(_source, location)
    findings = []
    for name, check in checks.items():
        try:
            ok, detail = True, check()
        except Exception as error:
            ok, detail = False, str(explain(error, "the check failed"))
        findings.append({"check": name, "ok": ok, "detail": context.journal.scrubber.text(detail)})
    return findings


def _python(training: wire.Training | None) -> str:
    if training:
        check_programs(training)
    return f"{sys.executable} is {platform.python_version()}, with {usable_cpus()} CPU(s)"


def _scratch(context: Context) -> str:
    disk = probe_disk(context.job, context.node)
    _ = context.cache  # can it be written and locked?
    kind = f"{disk['filesystem']}, {'NVMe' if disk['nvme'] else 'not NVMe'}"
    return f"{disk['scratch']} on {disk['device']} ({kind}), {format_size(disk['free_bytes'])} free"


def _open_files() -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < _LEAST_OPEN_FILES:
        raise NodestageError(f"only {limit} may be open. Raise that with `ulimit -n`.")
    return f"up to {limit}"


def _shared_memory() -> str:
    usage = os.statvfs("/dev/shm")
    free_bytes = usage.f_bavail * usage.f_frsize
    if free_bytes < _LEAST_SHM_BYTES:
        raise NodestageError(
            f"/dev/shm has {format_size(free_bytes)} free, too little for NCCL and data loaders. "
            "Enlarge it (`cluster.shm_per_rank` on Kubernetes)."
        )
    return f"{format_size(free_bytes)} free"


def _source(location: wire.Location) -> str:
    store = open_store(location)
    files = retrying(store.scan).files
    if not files:
        raise NodestageError(f"{store.url} holds no files. Check the path and its mount.")
    largest = max(files, key=lambda file: file.size or 0)
    if largest.size != 0:
        retrying(lambda: b"".join(store.read(largest, 0, 1)))
    return f"{len(files):,} file(s), {format_size(sum(f.size or 0 for f in files))}; readable"


def _output(context: Context) -> str:
    assert context.secrets.output
    store, name = Output(context.secrets.output).store, f".{context.run}"
    retrying(lambda: store.put(name, b"a test of writing"))
    retrying(lambda: store.remove(name))
    return "writable"
