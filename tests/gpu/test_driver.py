"""What the checks read from a real driver, beside what torch and nvidia-smi say."""

import platform
import subprocess
import sys

import pytest

from nodestage.node.checks.builds import find_torch, numbers_of
from nodestage.node.checks.compatibility import judge_torch
from nodestage.system.gpus import ask_driver, visible_gpus

pytestmark = pytest.mark.skipif(not visible_gpus(), reason="needs an NVIDIA GPU")


def test_the_gpus_are_those_that_torch_sees_in_the_same_order():
    import torch

    gpus = ask_driver().gpus
    assert len(gpus) == torch.cuda.device_count()
    for number, gpu in enumerate(gpus):
        seen = torch.cuda.get_device_properties(number)
        assert (gpu.name, gpu.capability) == (seen.name, 10 * seen.major + seen.minor)
        if hasattr(seen, "pci_bus_id"):  # older releases lack it
            place = f"{seen.pci_domain_id:04x}:{seen.pci_bus_id:02x}:{seen.pci_device_id:02x}.0"
            assert gpu.pci == place


def test_the_driver_is_the_one_that_nvidia_smi_names():
    driver = ask_driver()
    print(driver)
    query = ["nvidia-smi", "--query-gpu=driver_version,pci.bus_id", "--format=csv,noheader"]
    said = subprocess.check_output(query, text=True).lower()
    assert driver.release in ("", said.partition(",")[0])  # a sandbox may hide /proc/driver
    assert driver.cuda >= (11, 0) and all(gpu.pci and gpu.pci in said for gpu in driver.gpus)


def test_a_torch_that_runs_a_kernel_is_judged_to_fit():
    import torch

    assert torch.ones(3, device="cuda").sum().item() == 3
    build = find_torch("", with_architectures=True)
    assert build.cuda == numbers_of(torch.version.cuda)
    assert build.architectures == torch.cuda.get_arch_list()
    check = judge_torch(build, ask_driver(), platform.machine(), sys.executable)
    assert check.ok, check
