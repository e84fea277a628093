"""The GPUs that CUDA would show a process, without importing torch.

It asks the driver's library, as the ranks will. So CUDA_VISIBLE_DEVICES, cgroups, MIG and a
forward-compatibility package all apply, and the GPUs come in CUDA's order, which nvidia-smi's
need not be. It opens no context.
"""

from __future__ import annotations

import contextlib
import ctypes
import re
from dataclasses import dataclass, field
from pathlib import Path

Version = tuple[int, ...]

_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


@dataclass(frozen=True)
class Gpu:
    name: str = ""
    capability: int | None = None  # 70 for 7.0
    pci: str = ""  # as sysfs names it


@dataclass(frozen=True)
class Driver:
    """What the driver says. Whatever it does not say is left empty."""

    gpus: list[Gpu] = field(default_factory=list)
    cuda: Version | None = None  # the newest that its library supports
    release: str = ""  # of the kernel's module, such as 580.95.05
    error: str = ""  # why CUDA does not start


def visible_gpus() -> int:
    """Count the GPUs that this process may use."""
    return len(ask_driver().gpus)


def ask_driver() -> Driver:
    release = kernel_release()
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Driver(release=release, error="there is no libcuda.so.1")

    def call(function: str, *arguments: object) -> bool:
        return hasattr(library, function) and getattr(library, function)(*arguments) == 0

    def number(function: str, *arguments: int) -> int | None:
        found = ctypes.c_int(0)
        return found.value if call(function, ctypes.byref(found), *arguments) else None

    def text(function: str, device: int) -> str:
        found = ctypes.create_string_buffer(256)
        call(function, found, len(found), device)
        return found.value.decode(errors="replace")

    def describe(device: int | None) -> Gpu:
        if device is None:
            return Gpu()
        major, minor = (number("cuDeviceGetAttribute", n, device) for n in _CAPABILITY_ATTRIBUTES)
        capability = 10 * major + minor if major and minor is not None else None
        pci = text("cuDeviceGetPCIBusId", device).lower()
        return Gpu(text("cuDeviceGetName", device), capability, pci)

    if code := library.cuInit(0):
        name = ctypes.c_char_p(b"error %d" % code)
        call("cuGetErrorName", code, ctypes.byref(name))
        return Driver(release=release, error=f"CUDA gives {(name.value or b'an error').decode()}")
    gpus = [describe(number("cuDeviceGet", n)) for n in range(number("cuDeviceGetCount") or 0)]
    version = number("cuDriverGetVersion")
    return Driver(gpus, (version // 1000, version % 1000 // 10) if version else None, release)


def kernel_release(file: Path = Path("/proc/driver/nvidia/version")) -> str:
    """The version of the kernel's driver. A container sees it even if it has no GPU."""
    with contextlib.suppress(OSError):
        if found := re.search(r"\b\d{3}\.[\d.]+", file.read_text(errors="replace")):
            return found[0]
    return ""
