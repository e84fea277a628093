"""Binding each rank to the CPUs that are near its GPU."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from nodestage.node.context import Context
from nodestage.protocol.job import Device, Launcher
from nodestage.system.cgroups import usable_cpus
from nodestage.system.gpus import ask_driver

Cpus = frozenset[int]

_LEAST_SHARE = 7 / 8  # of the CPUs that a rank has unbound; a site may keep a core or two
_CHOOSING_GPUS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def cpus_of_ranks(context: Context) -> list[Cpus] | None:
    """Return the CPUs for each of this node's ranks, or None if they are to stay unbound."""
    training, node = context.training, context.node
    if (
        training.unbound
        or training.device is not Device.CUDA
        or training.launcher is not Launcher.TORCHRUN  # others choose their ranks' GPUs themselves
        or node.machine_ranks != node.ranks  # other nodes' ranks may need the same CPUs
        or context.secrets.train_env.keys() & _CHOOSING_GPUS
    ):
        return None
    gpus = ask_driver().gpus[: node.ranks]
    if len(gpus) < node.ranks:
        return None
    near = [cpus_near(gpu.pci) for gpu in gpus]
    return choose_cpus(near, os.sched_getaffinity(0), usable_cpus())


def choose_cpus(
    near: Sequence[Sequence[Cpus]], allowed: Collection[int], usable: int
) -> list[Cpus] | None:
    """Bind each rank as near as leaves every rank its share of the `usable` CPUs.

    `near` has what `cpus_near` gives for each rank's GPU. A loader that is short of CPUs loses
    more than near memory gains, so one GPU on a machine with two sockets is not bound.
    """
    least = _LEAST_SHARE * usable / len(near)
    for level in zip(*near, strict=False):  # there is none if one GPU's place is unknown
        chosen = [cpus.intersection(allowed) for cpus in level]
        if all(len(cpus) / chosen.count(cpus) >= least for cpus in chosen):
            return chosen if any(len(cpus) < len(allowed) for cpus in chosen) else None
    return None


def cpus_near(pci: str, sys_root: Path = Path("/sys")) -> list[Cpus]:
    """Return the CPUs of a device's NUMA node, and then those of its socket, as far as known."""
    system, found = sys_root / "devices/system", []
    try:
        node = int((sys_root / "bus/pci/devices" / pci / "numa_node").read_text())  # -1 if unknown
        found.append(_read_cpus(system / f"node/node{node}/cpulist"))
        found.append(_read_cpus(system / f"cpu/cpu{min(found[0])}/topology/core_siblings_list"))
    except (OSError, ValueError):
        pass
    return found


def _read_cpus(file: Path) -> Cpus:
    spans = (span.partition("-") for span in file.read_text().strip().split(","))
    return frozenset(n for low, _, high in spans for n in range(int(low), int(high or low) + 1))


def format_cpus(cpus: Cpus) -> str:
    """Write them as the kernel does: 0-15,32-47."""
    firsts = sorted(n for n in cpus if n - 1 not in cpus)
    lasts = sorted(n for n in cpus if n + 1 not in cpus)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
