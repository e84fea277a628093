"""Asking the driver how busy and how full this node's GPUs are."""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess

from nodestage.protocol.curves import GpuUse

_QUERY = "--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total"


def gpu_use(ranks: int, limit_s: float) -> GpuUse | None:
    """Look at the GPUs that so many ranks use. Return None if the driver does not say."""
    try:
        command = ["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"]
        said = subprocess.run(command, capture_output=True, text=True, timeout=limit_s).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    return parse_gpu_use(said, os.environ.get("CUDA_VISIBLE_DEVICES"), ranks)


def parse_gpu_use(said: str, visible: str | None, ranks: int) -> GpuUse | None:
    rows = [row for line in said.splitlines() if len(row := line.split(", ")) == 5]
    if visible is not None:
        rows = [
            row
            for name in visible.split(",")
            for row in rows
            if name == row[0] or (name.startswith("GPU-") and row[1].startswith(name))
        ]
    busy, full = [], []
    for _, _, utilisation, used, total in rows[:ranks]:
        with contextlib.suppress(ValueError):  # `[N/A]`
            busy.append(float(utilisation) / 100)
        with contextlib.suppress(ValueError, ZeroDivisionError):
            full.append(float(used) / float(total))
    if not (busy or full):
        return None
    return GpuUse(statistics.fmean(busy) if busy else None, max(full, default=None))
