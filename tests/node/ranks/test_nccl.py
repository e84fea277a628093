"""NCCL's choice of an interface. The installed library makes that choice with no GPU."""

import importlib.metadata
import subprocess
import sys

import pytest

from nodestage.node.checks.fabric import warnings_in
from nodestage.node.ranks import nccl
from support import write_tree

BEGIN = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).ncclGetUniqueId(ctypes.c_buffer(128))"


def log_of_nccl(env, *before):
    (library,) = (f for f in importlib.metadata.files("nvidia-nccl-cu13") if ".so" in f.name)
    command = [*before, sys.executable, "-S", "-c", BEGIN, library.locate()]
    return subprocess.check_output(command, env=env | {"NCCL_DEBUG": "INFO"}, text=True)


@pytest.mark.parametrize(
    ("line", "named", "stands"),
    [
        ("NCCL_SOCKET_IFNAME==absent0", False, True),
        ("NCCL_SOCKET_IFNAME==absent0", True, False),
        ("#NCCL_SOCKET_IFNAME==absent0", False, False),
        ("NCCL_SOCKET_IFNAME =absent0", False, False),
    ],
)
def test_an_interface_in_nccl_s_file_stands_unless_the_job_names_one(tmp_path, line, named, stands):
    env = {"HOME": str(write_tree(tmp_path, {".nccl.conf": f"{line}\n"}))}
    log = log_of_nccl(env | nccl.interface_env(env, "lo", named))
    assert ("Bootstrap: Using lo:" in log) != stands
    assert warnings_in(log) == ["NCCL WARN Bootstrap : no socket interface found"] * stands


def test_the_variables_come_before_the_user_s_file_and_that_before_the_site_s(
    tmp_path, monkeypatch
):
    files = {"site": "NCCL_A=site\nNCCL_B=site\nNCCL_C=site\n", "own": "NCCL_A=own\nNCCL_B=own\r\n"}
    monkeypatch.setattr(nccl, "_SITE_FILE", str(write_tree(tmp_path, files) / "site"))
    env = {"NCCL_A": "set", "NCCL_CONF_FILE": str(tmp_path / "own")}
    assert nccl.settings(env) == env | {"NCCL_B": "own", "NCCL_C": "site"}
    assert nccl.interface_env({nccl.INTERFACE: "ib"}, "eth0", named=True) == {}


@pytest.mark.services
def test_eth1_is_not_taken_for_eth10():
    """In a network of its own, which has nothing else."""
    make = "ip link add eth1 type veth peer name eth10; " + "".join(
        f"ip address add 10.9.{n}.1/24 dev eth{n}; ip link set eth{n} up; " for n in (1, 10)
    )
    wait = "until ip link show eth10 | grep -q 'state UP'; do sleep 0.05; done"
    inside = ("unshare", "-n", "sh", "-ec", f'{make}{wait}; exec "$@"', "-")
    path = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    assert "Using eth10:" in log_of_nccl(path | {nccl.INTERFACE: "eth1"}, *inside)
    assert "Using eth1:" in log_of_nccl(path | nccl.interface_env({}, "eth1", False), *inside)
