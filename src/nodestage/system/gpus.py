"""Counting the GPUs that CUDA would show a process, without importing torch."""

from __future__ import annotations

import ctypes


def visible_gpus() -> int:
    """Count the GPUs that this process may use.

    It asks the driver, so CUDA_VISIBLE_DEVICES, cgroups and MIG all apply. It opens no context.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return 0
    return count.value
