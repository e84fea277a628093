"""The checks of CPUs, scratch, RDMA and locked memory."""

import resource
from dataclasses import replace

import pytest

from nodestage.node.checks import fabric
from nodestage.node.checks.resources import CpuFacts, judge_cpus, scratch_in_memory
from nodestage.protocol.checks import ScratchDisk
from nodestage.system import cgroups, rdma
from nodestage.system.rdma import Rdma
from support import write_tree
from support.gpu_node import NCCL_ON_INFINIBAND, NCCL_ON_TCP, write_sysfs

NO_PORTS = Rdma({}, False, False)
INFINIBAND = Rdma({"mlx5_0:1": "InfiniBand"}, True, True)
EFA = Rdma({"rdmap16s27:1": "Unknown"}, True, True)


def outcome(check):
    assert check.ok, "none of these is certain to fail a run"
    return f"{'warning' if check.warning else 'ok'}: {check.detail}"


@pytest.mark.parametrize(
    ("cpus", "on_gpus", "said"),
    [
        (CpuFacts(32, asked_per_rank=8, granted=32), True, "ok: 32 CPU(s) for 4 rank(s)"),
        (CpuFacts(1, asked_per_rank=8), True, "asked for 32. It is bound to fewer"),
        (CpuFacts(64, quota=7.5, asked_per_rank=8), True, "asked for 32. A CPU quota"),
        (CpuFacts(8, granted=64), True, "was granted 64"),
        (CpuFacts(32, granted=64), True, "ok:"),  # one thread of each core
        (CpuFacts(4), True, "the GPUs may wait"),
        (CpuFacts(4), False, "ok:"),
        (CpuFacts(3), False, "must take turns"),
    ],
)
def test_too_few_cpus_are_warned_of(cpus, on_gpus, said):
    assert said in outcome(judge_cpus(cpus, 4, on_gpus))


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/slurm/job_7/step_0/task_0\n",
            "sys/fs/cgroup/slurm/job_7/step_0/task_0/cpu.max": "max 100000\n",
            "sys/fs/cgroup/slurm/job_7/step_0/task_0/memory.max": "max\n",
            "sys/fs/cgroup/slurm/job_7/cpu.max": "150000 100000\n",
            "sys/fs/cgroup/slurm/job_7/memory.max": "1048576\n",
        },
        {
            "proc/self/cgroup": "4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/docker/host-s-name\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes": "1048576\n",
        },
    ],
)
def test_a_limit_counts_on_any_control_group_above_the_process(tmp_path, files):
    write_tree(tmp_path, files)
    assert (cgroups.cpu_quota(tmp_path), cgroups.memory_bytes(tmp_path)) == (1.5, 1 << 20)


def test_scratch_in_memory_is_warned_of_unless_it_is_allowed():
    disk = ScratchDisk("/tmp", "/tmp", "ext4", "/dev/sda", ["sda"], False, 1, 1, 1, False)
    tmpfs, zram = replace(disk, filesystem="tmpfs", backing=[]), replace(disk, backing=["zram0"])
    assert scratch_in_memory(disk, [], 1) is scratch_in_memory(tmpfs, ["tmpfs"], 1) is None
    for each in (tmpfs, zram):
        assert "take from the 2.0 GiB" in outcome(scratch_in_memory(each, [], 2 << 30))


def test_the_ports_that_are_up_are_found(tmp_path):
    root = write_sysfs(tmp_path, {}, [])
    assert rdma.find_rdma("", tmp_path / "nothing") == NO_PORTS
    assert not rdma.find_rdma("", root).may_open
    write_tree(root, {"dev/infiniband/uverbs0": "", "lib/libibverbs.so.1": ""})
    assert rdma.find_rdma(f"/nowhere:{root}/lib", root) == INFINIBAND


@pytest.mark.parametrize(
    ("found", "settings", "said"),
    [
        (NO_PORTS, {"NCCL_IB_DISABLE": "1"}, "ok: no RDMA port"),
        (INFINIBAND, {"NCCL_IB_DISABLE": "0"}, "ok: mlx5_0:1"),
        (INFINIBAND, {"NCCL_IB_DISABLE": "1"}, "NCCL_IB_DISABLE is 1"),
        (EFA, {"NCCL_IB_DISABLE": "1"}, "ok:"),
        (EFA, {"NCCL_NET": "Socket"}, "NCCL_NET is Socket"),
        (replace(INFINIBAND, may_open=False), {}, "cannot open /dev/infiniband"),
        (replace(INFINIBAND, has_verbs=False), {}, "libibverbs.so.1 is missing"),
    ],
)
def test_what_keeps_nccl_off_rdma_is_foreseen(found, settings, said):
    assert said in outcome(fabric.judge_rdma(found, settings))


@pytest.mark.parametrize(
    ("log", "found", "said"),
    [
        (NCCL_ON_INFINIBAND, INFINIBAND, "ok: IB on mlx5_0, mlx5_1, with GPUDirect RDMA"),
        (NCCL_ON_TCP, NO_PORTS, "ok: TCP on eth0"),
        (NCCL_ON_TCP, INFINIBAND, "(mlx5_0:1). Check NCCL_IB_HCA"),
        (NCCL_ON_TCP, EFA, "aws-ofi-nccl"),
        (NCCL_ON_TCP.replace("Socket/0", "AWS Libfabric/0"), EFA, "ok: AWS Libfabric, without"),
        (NCCL_ON_TCP.partition("Channel")[0], INFINIBAND, "ok: no network was needed"),
    ],
)
def test_nccl_s_transport_is_named_from_its_log(log, found, said):
    assert said in outcome(fabric.judge_transport(log, found, {}))


def test_a_low_memlock_limit_is_warned_of_only_with_rdma():
    assert "warning: a rank may lock only 8.0" in outcome(fabric.judge_memlock(8 << 20, INFINIBAND))
    for limit, found in ((8 << 20, NO_PORTS), (None, INFINIBAND), (64 << 30, INFINIBAND)):
        assert not fabric.judge_memlock(limit, found).warning


@pytest.mark.parametrize(
    ("capabilities", "users", "expected"),
    [
        ("00000000a80425fb", "0 0 4294967295", 8 << 20),  # Docker's default
        ("00000000a80465fb", "0 0 4294967295", None),  # with IPC_LOCK
        ("000001ffffffffff", "0 1000 1", 8 << 20),  # the root of a user namespace
    ],
)
def test_only_the_host_s_capability_lifts_the_limit(
    tmp_path, monkeypatch, capabilities, users, expected
):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 8 << 20))
    write_tree(tmp_path, {"status": f"CapEff:\t{capabilities}\n", "uid_map": f"  {users}\n"})
    assert rdma.lockable_bytes(tmp_path) == expected
