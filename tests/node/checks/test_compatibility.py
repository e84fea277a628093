"""Whether torch and DALI fit a driver and its GPUs, on the builds that are installed."""

import ast
import ctypes
import importlib.metadata
import importlib.util
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace as Fake

import pytest

from nodestage.control.plan import plan_training
from nodestage.errors import NodestageError
from nodestage.node.checks import compatibility, gpu_checks
from nodestage.node.checks.builds import DaliBuild, TorchBuild, find_dali, find_torch, numbers_of
from nodestage.spec import load_job
from nodestage.system import gpus
from nodestage.system.gpus import Driver, Gpu
from support import ROOT, write_tree
from support.gpu_node import write_driver, write_torch

V100, L40S, H100, B200 = (Gpu("GPU", capability) for capability in (70, 89, 90, 100))
OLD_WHEEL = TorchBuild("2.4.0+cu121", (12, 1), "", ["sm_50", "sm_70", "sm_80", "sm_90"])
NGC = TorchBuild("2.5.0a0+e000cf0ad9.nv24.10", (12, 6), "", ["sm_80", "sm_90", "compute_90"])


def verdict(check):
    return "fails" if check.fatal else "warns" if check.warning else "passes"


@pytest.fixture(scope="module")
def installed():
    return find_torch("", with_architectures=True)


def test_the_installed_builds_are_read_as_they_describe_themselves(installed):
    import torch

    assert (installed.version, installed.rocm) == (torch.__version__, "")
    assert installed.cuda == numbers_of(torch.version.cuda)
    assert installed.architectures == torch._C._cuda_getArchFlags().split()
    assert find_dali("") == DaliBuild(importlib.metadata.version("nvidia-dali-cuda120"), (12,))


def test_what_is_advised_is_what_the_project_pins_and_what_torch_says_it_publishes():
    pins = (ROOT / "constraints.txt").read_text().split()
    assert {f"torch=={compatibility.TORCH}", f"torchvision=={compatibility.TORCHVISION}"} < {*pins}
    least = compatibility.dotted(compatibility.LEAST_DALI)
    assert f'"nvidia-dali-cuda120>={least}"' in (ROOT / "pyproject.toml").read_text()
    source = Path(importlib.util.find_spec("torch").origin).with_name("cuda") / "__init__.py"
    table = re.search(r"(?ms)^PYTORCH_RELEASES_CODE_CC.*?= (.*?^\})", source.read_text())
    published = ast.literal_eval(table[1])
    for machine, builds in compatibility.TORCH_BUILDS.items():
        assert builds == {cuda: published[compatibility.dotted(cuda)][machine] for cuda in builds}


@pytest.mark.parametrize(
    ("build", "driver", "expected", "said"),
    [
        (None, Driver([H100, L40S], (13, 0), "580.65.06"), "passes", "for CUDA 13.0"),
        (None, Driver([H100], (12, 2), "535.104.05"), "fails", r"580 .* 535\.104.* cu126 "),
        (None, Driver([H100], (13, 0), "535.104.05"), "passes", ""),  # with cuda-compat
        (None, Driver([H100, V100], (13, 0)), "fails", r"capability 7\.0.* cu126 "),
        (None, Driver([B200], (12, 8), "570.86"), "fails", "upgraded to 580"),
        (None, Driver([V100], (11, 4), "470.82"), "fails", "upgraded to 525"),
        (None, Driver([V100, B200], (13, 0)), "fails", "No build"),
        (None, Driver(release="550.54.15"), "fails", r"only CUDA 12\. .* cu126 "),
        (None, Driver([Gpu()]), "passes", ""),
        (OLD_WHEEL, Driver([B200], (13, 0)), "fails", "only for sm_50.* cu130 "),
        (NGC, Driver([L40S], (12, 2)), "passes", ""),  # a later minor version runs
        (NGC, Driver([B200], (13, 0)), "warns", "must compile"),
        (NGC, Driver([B200, V100], (13, 0)), "fails", r"capability 7\.0"),
        (replace(NGC, architectures=["sm_100a"]), Driver([Gpu("", 103)], (13, 0)), "fails", ""),
        (replace(NGC, architectures=[]), Driver([V100], (13, 0)), "passes", ""),
        (TorchBuild("2.14.1+cpu"), Driver([H100], (13, 0)), "fails", "without CUDA.* cu130 "),
        (TorchBuild("2.14.1+rocm7.2", rocm="7.2"), Driver(), "passes", "ROCm"),
    ],
)
def test_torch_is_judged_with_the_install_that_fits(installed, build, driver, expected, said):
    check = compatibility.judge_torch(build or installed, driver, "x86_64", "python")
    assert verdict(check) == expected and re.search(said, check.detail), check


@pytest.mark.parametrize(
    ("version", "cuda", "driver", "expected", "said"),
    [
        ("2.4.0", (12,), Driver(cuda=(13, 0)), "passes", ""),
        ("stand-in", None, None, "passes", ""),
        ("1.47.0", (12,), None, "warns", "python -m pip install 'nvidia-dali-cuda120>=1.50'"),
        ("1.35.0", (11,), None, "fails", "uninstall nvidia-dali-cuda110 && "),
        ("2.4.0", (13,), Driver(cuda=(12, 4)), "fails", "install 'nvidia-dali-cuda120>=1.50'"),
    ],
)
def test_dali_is_judged_with_the_install_that_fits(version, cuda, driver, expected, said):
    check = compatibility.judge_dali(DaliBuild(version, cuda), driver, "python")
    assert verdict(check) == expected and said in check.detail, check


def context_of(project, env, **training):
    """As much of an agent's context as the checks of the GPUs read."""
    project.set(cluster={"gpus": True}, train={"env": env}, output="out").dataset("data")
    request = plan_training(load_job(str(project.file), training=True)).request
    job, secrets = request.job, request.secrets
    training = replace(job.training, **training)
    return Fake(
        job=job, secrets=secrets, training=training, node=job.nodes[0], mailbox=project.notes
    )


@pytest.mark.parametrize(
    ("is_script", "env", "training", "expected"),
    [
        (False, {}, {}, {"torch": "fails", "dali": "passes"}),
        (True, {}, {}, {"torch": "warns"}),
        (False, {"LD_LIBRARY_PATH": "/compat"}, {}, {"torch": "warns", "dali": "passes"}),
        (False, {}, {"device": "cpu", "stages_apart": True}, {"torch": "warns", "dali": "passes"}),
        (False, {}, {"device": "cpu"}, {"dali": "passes"}),
    ],
)
def test_only_a_misfit_that_the_ranks_must_meet_fails_a_run(
    project, monkeypatch, is_script, env, training, expected
):
    monkeypatch.setattr(gpu_checks, "ask_driver", lambda: Driver([H100], (12, 2), "535.1"))
    monkeypatch.setattr(gpu_checks, "kernel_release", lambda: "535.1")
    monkeypatch.setattr(gpu_checks, "_CUDA_FOLDERS", project.folder)
    context = context_of(project.script("") if is_script else project, env, **training)
    assert {c.check: verdict(c) for c in gpu_checks.check_builds(context)} == expected


def test_only_a_torch_for_rocm_does_without_nvidia_s_driver(project, monkeypatch):
    monkeypatch.setattr(gpu_checks, "ask_driver", lambda: Driver(error="there is none"))
    rocm = write_torch(project.folder / "site", "2.14.1+rocm7.2", cuda=None, hip="7.2.0")
    with pytest.raises(NodestageError, match=r"0 are visible \(there is none; "):
        gpu_checks.check_gpus(context_of(project, {}))
    context = context_of(project, {"PYTHONPATH": str(rocm)})
    assert gpu_checks.describe_gpus(context) == "ROCm's are not counted"


@pytest.mark.parametrize("error", [0, 802])
def test_the_driver_s_library_is_asked(tmp_path, monkeypatch, error):
    library = ctypes.CDLL(write_driver(tmp_path, "A10", 86, 12040, error) / "libcuda.so.1")
    monkeypatch.setattr(gpus.ctypes, "CDLL", lambda name: library)
    works = Driver([Gpu("A10", 86, "0000:3b:00.0"), Gpu("A10", 86, "0000:af:00.0")], (12, 4))
    broken = Driver(error="CUDA gives CUDA_ERROR_SYSTEM_NOT_READY")
    assert replace(gpus.ask_driver(), release="") == (broken if error else works)


@pytest.mark.parametrize("kind", ["x86_64 Kernel Module", "Open Kernel Module for x86_64"])
def test_the_kernel_s_driver_is_read(tmp_path, kind):
    text = f"NVRM version: NVIDIA UNIX {kind}  555.58.02  Tue Jun 25\nGCC version:  12.3.0\n"
    assert gpus.kernel_release(write_tree(tmp_path, {"v": text}) / "v") == "555.58.02"
