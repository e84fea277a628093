"""The lab that `slurm/` and `ssh/` share. `kubernetes/` has fixtures of its own."""

import pytest

from support.lab import LabProject, leaving_nothing, setting
from support.slurm_lab import SlurmLab


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    return SlurmLab(tmp_path_factory.mktemp("lab"))


@pytest.fixture
def job(cluster, lab, tmp_path, state, s3, web):
    """Each module has a fixture `cluster`, with the keys for its kind."""
    usual = {"nodes": "n1:2,n2:1,n3:1", "scratch": "/mnt/nvme", "ssh_options": lab.ssh_options}
    yield from leaving_nothing(lab, LabProject(tmp_path, state, s3, web, {**usual, **cluster}))


@pytest.fixture(scope="session")
def container(lab):
    """The keys for an Apptainer image that has the host's programs, and a mark of its own."""
    image = lab.shared / "an image"
    for folder in ("etc", "usr", "tmp", "var/tmp", "proc", "sys", "dev", ".singularity.d/env"):
        (image / folder).mkdir(parents=True, exist_ok=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        if not (image / name).is_symlink():
            (image / name).symlink_to(f"usr/{name}")
    (image / "etc/passwd").touch()
    (image / "etc/group").touch()
    (image / "in-container").touch()
    tools = setting("LAB_TOOLS")
    shown = str(setting("LAB_SHOW")).split(":")
    return {
        "image": "/mnt/shared/an image",
        "mounts": ["/usr", "/etc/alternatives", "/etc/ld.so.cache", f"{tools}/stock", *shown],
        "setup": f"export PATH=$PATH:{tools}/apptainer/bin",
    }
