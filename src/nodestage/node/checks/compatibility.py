"""Whether a torch and a DALI can run on a node's driver and GPUs, and what to install if not.

It does no IO. Whatever is unknown counts as fitting.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

from nodestage.node.checks.builds import DaliBuild, TorchBuild, numbers_of
from nodestage.protocol.checks import Check
from nodestage.system.gpus import Driver, Gpu, Version

# The release that nodestage is tested with, and the GPUs of its builds by processor and CUDA.
TORCH, TORCHVISION = "2.14.1", "0.29.1"
TORCH_BUILDS: dict[str, dict[Version, set[int]]] = {
    "x86_64": {(13, 0): {75, 80, 86, 90, 100, 120}, (12, 6): {50, 60, 70, 75, 80, 86, 90}},
    "aarch64": {(13, 0): {80, 90, 100, 110, 120}, (12, 6): {80, 90}},
}
LEAST_DALI = (1, 50)
_LEAST_WORKING_DALI = (1, 43)  # before it, a pipeline has no `exec_dynamic`
# A program runs on any driver for its major version of CUDA, or for a later one.
_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}


def judge_torch(torch: TorchBuild, driver: Driver, machine: str, python: str) -> Check:
    """Judge it for a job on GPUs. `driver` has only the GPUs that the ranks will use."""
    name = f"torch {torch.version}"
    if torch.rocm:
        return Check("torch", True, f"{name}, for ROCm {torch.rocm}; its GPUs are not checked")
    remedy = _torch_to_install(driver, machine, python)
    if not torch.cuda:
        problem = f"{name} is built without CUDA, so it cannot use a GPU"
        return Check.refusal("torch", f"{problem}. Set `train.device: cpu` to do without. {remedy}")
    kernels = torch.architectures
    lacking = [gpu for gpu in driver.gpus if kernels and not _has_kernels(kernels, gpu)]
    problems = [_driver_too_old(name, torch.cuda, driver)]
    if unfit := [gpu for gpu in lacking if not _can_compile(kernels, gpu)]:
        only = ", ".join(kernels)
        problems.append(f"{name} has no kernels for {describe_gpu(unfit[0])}, only for {only}")
    if any(problems):
        return Check.refusal("torch", ". ".join(filter(None, [*problems, remedy])))
    if lacking:
        return Check.caution(
            "torch",
            f"{name} has no kernels for {describe_gpu(lacking[0])}, so the driver must compile "
            f"them at the start, which is slow and may fail. {remedy}",
        )
    return Check("torch", True, f"{name}, for CUDA {dotted(torch.cuda)}")


def judge_dali(dali: DaliBuild, driver: Driver | None, python: str) -> Check:
    """Judge it for the built-in trainer. `driver` is None for a job on CPUs."""
    name, version = f"DALI {dali.version}", numbers_of(dali.version)
    supported = (driver and _major_supported(driver)) or 13
    wanted = f"nvidia-dali-cuda{max(min((dali.cuda or (12,))[0], supported), 12)}0"
    install = f"{shlex.quote(python)} -m pip install '{wanted}>={dotted(LEAST_DALI)}'"
    if dali.cuda and not wanted.endswith(own := f"cuda{dali.cuda[0]}0"):
        install = f"{shlex.quote(python)} -m pip uninstall nvidia-dali-{own} && {install}"
    remedy = f"Use an image with a DALI that fits, or install one: {install}"
    if driver and dali.cuda and (problem := _driver_too_old(name, dali.cuda, driver)):
        return Check.refusal("dali", f"{problem}. {remedy}")
    if version and version < LEAST_DALI:
        problem = f"{name} is older than the {dotted(LEAST_DALI)} that the built-in trainer needs"
        verdict = Check.refusal if version < _LEAST_WORKING_DALI else Check.caution
        return verdict("dali", f"{problem}. {remedy}")
    return Check("dali", True, name)


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def describe_gpu(gpu: Gpu) -> str:
    if not gpu.capability:
        return gpu.name
    return f"{gpu.name} (compute capability {dotted(divmod(gpu.capability, 10))})".lstrip()


def _major_supported(driver: Driver) -> int | None:
    """The newest major version of CUDA that runs. The library knows better than the kernel."""
    if driver.cuda:
        return driver.cuda[0]
    if release := numbers_of(driver.release):
        return max((m for m, least in _LEAST_DRIVER.items() if release[0] >= least), default=10)
    return None


def _driver_too_old(name: str, cuda: Version, driver: Driver) -> str | None:
    supported, least = _major_supported(driver), _LEAST_DRIVER.get(cuda[0])
    if not supported or supported >= cuda[0] or not (driver.cuda or least):
        return None
    needs = f"NVIDIA driver {least} or later" if least else "a newer driver"
    has = " ".join(filter(None, ["this node's driver", driver.release]))
    return (
        f"{name} is built for CUDA {dotted(cuda)}, which needs {needs}, and {has} supports only "
        f"CUDA {dotted(driver.cuda or (supported,))}"
    )


def _parsed(architectures: Iterable[str], kind: str) -> list[tuple[int, str]]:
    found = (re.fullmatch(rf"{kind}_(\d+)([a-z]?)", each) for each in architectures)
    return [(int(each[1]), each[2]) for each in found if each]


def _runs_on(code: int, capability: int) -> bool:
    """Machine code runs within its major version, from its minor on. 10.1 was renamed 11.0."""
    same_major = code // 10 == capability // 10
    return (same_major and code <= capability) or {code, capability} == {101, 110}


def _has_kernels(architectures: list[str], gpu: Gpu) -> bool:
    return not gpu.capability or any(
        code == gpu.capability if suffix == "a" else _runs_on(code, gpu.capability)
        for code, suffix in _parsed(architectures, "sm")
    )


def _can_compile(architectures: list[str], gpu: Gpu) -> bool:
    """Whether there is PTX, which the driver compiles for any later GPU."""
    return any(code <= (gpu.capability or 0) for code, _ in _parsed(architectures, "compute"))


def _torch_to_install(driver: Driver, machine: str, python: str) -> str:
    capabilities = [gpu.capability for gpu in driver.gpus if gpu.capability]
    builds = [
        cuda
        for cuda, codes in TORCH_BUILDS.get(machine, {}).items()
        if all(any(_runs_on(code, each) for code in codes) for each in capabilities)
    ]
    if not builds:
        return f"No build of torch {TORCH} is for these GPUs. Use an image that is made for them."
    supported = _major_supported(driver)
    if not (fitting := [cuda for cuda in builds if not supported or cuda[0] <= supported]):
        return (
            f"Have the driver upgraded to {_LEAST_DRIVER[min(builds)[0]]} or later, put NVIDIA's "
            "cuda-compat libraries on LD_LIBRARY_PATH, or use an older torch that fits."
        )
    tag = "cu{}{}".format(*max(fitting))
    return (
        f"Install the build that fits: uv pip install --python {shlex.quote(python)} "
        f"--torch-backend {tag} torch=={TORCH}+{tag} torchvision=={TORCHVISION}+{tag}"
    )
