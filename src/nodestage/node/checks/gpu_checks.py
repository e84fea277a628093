"""The checks of a node's GPUs, and of the torch and DALI that are to run on them."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.node.checks import builds, compatibility
from nodestage.node.context import Context
from nodestage.node.ranks import numa
from nodestage.protocol.checks import Check
from nodestage.protocol.job import Device
from nodestage.protocol.mailbox import HOST_GPUS_FILE
from nodestage.protocol.timing import Timing
from nodestage.system.gpus import Driver, ask_driver, kernel_release
from nodestage.system.parallel import answer_of

# With one of these in `train.env`, the ranks may get another driver or GPU than the agent sees.
_CHANGING_CUDA = ("LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_CUDA_FOLDERS = Path("/usr/local")


def driver_of_node(timing: Timing) -> Driver:
    return answer_of("the GPU driver", timing.gpu_driver_s, ask_driver)


def check_gpus(context: Context) -> Driver:
    """Return what NVIDIA's driver says. Raises if the node's ranks need more GPUs."""
    driver, ranks = driver_of_node(context.job.timing), context.node.ranks
    if (gpus := len(driver.gpus)) >= ranks:
        return driver
    if (torch := builds.find_torch(_python_path(context), False)) and torch.rocm:
        return driver
    listing = context.mailbox / HOST_GPUS_FILE
    outside = len(re.findall(r"(?m)^GPU \d", listing.read_text())) if listing.exists() else 0
    if outside and not gpus:
        raise NodestageError(
            f"{outside} GPU(s) are visible outside the container, and none in it: "
            f"{driver.error or 'CUDA counts none'}. Check that "
            "Apptainer's --nv finds the driver's libraries, that a pyxis image sets "
            "NVIDIA_VISIBLE_DEVICES, and that the image does not empty CUDA_VISIBLE_DEVICES."
        )
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "unset")
    facts = [driver.error, f"CUDA_VISIBLE_DEVICES={chosen}"]
    raise NodestageError(
        f"its {ranks} rank(s) need one GPU each, and {gpus} are visible "
        f"({'; '.join(filter(None, facts))}). "
        "Check the driver, lower the ranks in `cluster.nodes`, or set `train.device: cpu`."
    )


def describe_gpus(context: Context) -> str:
    driver = check_gpus(context)
    kinds = Counter(filter(None, map(compatibility.describe_gpu, driver.gpus)))
    found = [f"{len(driver.gpus)} visible" if driver.gpus else "ROCm's are not counted"]
    found += [kind if len(kinds) == 1 else f"{n} of {kind}" for kind, n in kinds.items()]
    found += [f"driver {driver.release}"] if driver.release else []
    found += [f"CUDA {compatibility.dotted(driver.cuda)}"] if driver.cuda else []
    if bound := numa.cpus_of_ranks(context):
        sets = " and ".join(map(numa.format_cpus, dict.fromkeys(bound)))
        return f"{', '.join(found)}; ranks are bound to CPUs {sets}"
    return ", ".join(found)


def check_builds(context: Context) -> Iterator[Check]:
    """Judge torch and DALI. Only a misfit that the ranks are certain to meet is a failure."""
    training, python_path = context.training, _python_path(context)
    is_trainer = training.program.requirements is not None  # a script may do without either
    driver = _driver_for_ranks(context)
    torch = builds.find_torch(python_path, bool(driver.gpus)) if driver else None
    found = []
    if driver and torch:
        check = compatibility.judge_torch(torch, driver, platform.machine(), sys.executable)
        found.append((check, not torch.cuda))
    if is_trainer and (dali := builds.find_dali(python_path)):
        check = compatibility.judge_dali(dali, driver, sys.executable)
        found.append((check, not compatibility.judge_dali(dali, None, sys.executable).ok))
    env = context.secrets.train_env
    knows_driver = driver and driver.cuda and not env.keys() & _CHANGING_CUDA
    for check, on_any_driver in found:
        if check.ok or (is_trainer and (on_any_driver or knows_driver)):
            yield check
        else:
            yield Check.caution(check.check, check.detail)


def _driver_for_ranks(context: Context) -> Driver | None:
    """Return what is known of the ranks' driver and GPUs, or None if they run on CPUs."""
    if context.training.device is Device.CUDA:
        with contextlib.suppress(NodestageError):  # the check of the GPUs says so
            driver = driver_of_node(context.job.timing)
            return replace(driver, gpus=driver.gpus[: context.node.ranks])
        return Driver()
    if context.training.stages_apart and not context.training.hide_gpus:
        # Only the kernel's driver shows here. An image's compatibility libraries make up for it.
        has_compat = any(_CUDA_FOLDERS.glob("cuda*/compat"))
        return Driver(release="" if has_compat else kernel_release())
    return None


def _python_path(context: Context) -> str:
    return context.secrets.train_env.get("PYTHONPATH", "")
