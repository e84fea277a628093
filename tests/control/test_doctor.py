"""`nodestage doctor`, and the quick checks that open a run."""

import json
import os
import time
import venv

import pytest

from nodestage import NodestageError
from nodestage.cli import main
from nodestage.control.network import _usable
from nodestage.protocol.checks import Check, warnings_of
from nodestage.protocol.replies import Interface
from support import read_tree, write_tree
from support.gpu_node import NCCL_ON_TCP, write_driver, write_sysfs, write_torch
from support.native import compile_library


def doctor(project, capsys, *flags):
    code = main(["doctor", str(project.file), "--json", *flags])
    nodes = json.loads(capsys.readouterr().out)["nodes"]
    assert project.leftovers() == [] and not list(project.scratch.glob("*/*/undelivered/*/*"))
    return code, [{c["check"]: (c["ok"], c["detail"]) for c in node["checks"]} for node in nodes]


@pytest.fixture
def project(project):
    project.dataset(write_tree(project.folder / "source", {"f": bytes(5000)}))
    return project.set(cluster={"nodes": "a:1,b:1"}).script("")


def with_python(project, setup=""):
    """One that has no packages."""
    venv.create(project.folder / "bare", symlinks=True)
    text = f'#!/bin/sh\n{setup}\nexec {project.folder}/bare/bin/python "$@"'
    (project.folder / "python").write_text(text)
    (project.folder / "python").chmod(0o755)
    return project.set(cluster={"python": "./python"})


def test_the_job_s_ranks_do_a_real_all_reduce(project, capsys):
    code, (a, b) = doctor(project, capsys)
    names = {"python", "scratch", "room", "dataset data", "cpus", "open files", "shared memory"}
    assert (code, set(b)) == (0, {*names, "output", "network", "all-reduce"})
    assert a["all-reduce"][1].startswith("2 rank(s) agree, over gloo; 16.0 MiB in")
    assert "torch 2." in a["python"][1] and read_tree(project.output) == {}


def test_each_failure_has_a_remedy_and_stops_no_other_check(project, capsys):
    with_python(project, "ulimit -n 256")
    project.set(cluster={"cache_limit": 1000})
    project.dataset("nowhere", "lost").output.write_text("a file")
    code, (a, _) = doctor(project, capsys)
    failed = {name: detail for name, (ok, detail) in a.items() if not ok}
    assert (code, set(failed)) == (1, {"room", "dataset lost", "open files", "output"})
    assert "ulimit -n" in failed["open files"] and "partition" in failed["room"]
    assert a["all-reduce"] == (True, "2 rank(s) agree, over sockets")


def test_a_rank_that_fails_in_the_all_reduce_is_named(project, capsys):
    with_python(project)
    ends = "import os; os.environ['RANK'] == '1' and os._exit(9)"
    write_tree(project.folder, {"site/sitecustomize.py": ends})  # which our own must not hide
    code, (_, b) = doctor(
        project.set(train={"env": {"PYTHONPATH": f"{project.folder}/site"}}), capsys
    )
    assert code == 1 and "rank 1 exited with code 9" in b["all-reduce"][1]
    assert "all-reduce" not in doctor(project, capsys, "--quick")[1][1]


@pytest.mark.usefixtures("api")
def test_a_run_is_refused_before_any_copying_if_output_cannot_be_written(project):
    project.set(output="/proc/out")
    with pytest.raises(NodestageError, match=r"[ab]: Cannot write /proc/out"):
        project.train()
    assert project.cache_entries() == []


@pytest.mark.parametrize(("ranks", "said"), [(2, "2 visible"), (3, "and 2 are visible")])
def test_the_scheduler_s_gpus_are_kept_and_counted(project, capsys, monkeypatch, ranks, said):
    """The driver is a stand-in that knows no GPUs but 2 and 3."""
    source = """
        char *getenv(const char *); int strcmp(const char *, const char *);
        int cuInit(int flags) { return strcmp(getenv("CUDA_VISIBLE_DEVICES"), "2,3"); }
        int cuDeviceGetCount(int *count) { *count = 2; return 0; }"""
    compile_library(project.folder / "libcuda.so.1", source)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with_python(project, f"export LD_LIBRARY_PATH={project.folder}")
    code, (a,) = doctor(project.set(cluster={"nodes": f"a:{ranks}", "gpus": True}), capsys)
    assert (code, "all-reduce" in a) == (ranks - 2, ranks == 2) and said in a["gpus"][1]


@pytest.mark.usefixtures("api")
def test_a_torch_that_cannot_run_ends_the_trainer_before_staging(project):
    driver = write_driver(project.folder, "Tesla V100-SXM2-32GB", 70, cuda=12020)
    with_python(project, f"export LD_LIBRARY_PATH={driver}")
    (site,) = project.folder.glob("bare/lib/*/site-packages")
    write_torch(site)
    write_tree(site, {"torchvision.py": "", "nvidia/dali/__init__.py": ""})
    project.set(cluster={"nodes": "a:1", "gpus": True})
    project.job["train"] = {"epochs": 1}
    with pytest.raises(NodestageError, match=r"a: torch 2.14.1\+cu130 is built .* 580 .* cu126 "):
        project.set().train()
    assert project.cache_entries() == []


def on_gpu_node(project, setup=""):
    """The agents see two sockets of one CPU, a GPU on each, and an InfiniBand port."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    sysfs = write_sysfs(project.folder / "root", {"0000:3b:00.0": 1, "0000:af:00.0": 0}, cpus)
    parts = ("bus/pci/devices", "devices/system/node", "class")
    mounts = "; ".join(f"mount --bind {sysfs}/sys/{part} /sys/{part}" for part in parts)
    enter = f'[ -n "$ENTERED" ] || ENTERED=1 exec unshare -m sh -ec \'{mounts}; exec "$0" "$@"\''
    driver = write_driver(project.folder, "NVIDIA H100 80GB HBM3", 90, cuda=13000)
    lines = [f'{enter} taskset -c {cpus[0]},{cpus[1]} "$0" "$@"', setup]
    with_python(project, "\n".join([*lines, f"export LD_LIBRARY_PATH={driver}"]))
    project.set(cluster={"gpus": True})
    return cpus


@pytest.mark.services
@pytest.mark.parametrize("binding", [True, False])
def test_ranks_are_bound_near_their_gpus_and_may_lock_what_the_hard_limit_allows(project, binding):
    first, second = on_gpu_node(project, "ulimit -Sl 64")
    project.set(cluster={"nodes": "a:2"}).script(
        """
        import resource
        soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        (notes / str(rank)).write_text(json.dumps([sorted(os.sched_getaffinity(0)), soft == hard]))
        """,
        numa_binding=binding,
    ).attempt()
    found = [json.loads((project.notes / rank).read_text()) for rank in "01"]
    expected = [[second], [first]] if binding else [[first, second]] * 2
    assert found == [[cpus, True] for cpus in expected]


@pytest.mark.services
def test_doctor_warns_of_tcp_beside_rdma_of_scratch_in_memory_and_of_keys_that_expire(
    project, capsys, web
):
    on_gpu_node(project, f"mkdir -p {project.scratch}; mount -t tmpfs none {project.scratch}")
    logs = f"import os; open(os.environ['NCCL_DEBUG_FILE'], 'w').write({NCCL_ON_TCP!r})"
    site = write_tree(project.folder / "site", {"sitecustomize.py": logs})
    project.set(cluster={"allow_filesystems": []}, train={"env": {"PYTHONPATH": str(site)}})
    web.files["f"] = b"data"
    project.dataset(f"{web.url}/f?Signature=sesame&Expires={int(time.time()) + 600}")
    code, (a, b) = doctor(project, capsys)
    assert "NCCL used TCP on eth0, though this node has RDMA (mlx5_0:1)" in b["nccl"][1]
    assert b["gpus"][1] == "2 visible, NVIDIA H100 80GB HBM3 (compute capability 9.0), CUDA 13.0"
    assert "cannot open /dev/infiniband" in b["rdma"][1] and "is in memory" in b["scratch"][1]
    assert "the dataset data expire in" in a["credentials"][1] and "sesame" not in str(a)
    assert code == 0


def test_a_run_gives_a_warning_once_for_all_nodes():
    checks = {f"n{n}": [Check.caution("cpus", f"few {n}"), Check("x", True, "")] for n in range(9)}
    checks["n8"] += [Check("files", False, "low"), Check("files", False, "odd")]
    assert warnings_of(checks) == [
        "n0 (also n1, n2, n3, n4 and 4 more): few 0",
        "n8: low",
        "n8: odd",
    ]


def test_a_named_interface_is_not_taken_for_one_with_a_longer_number():
    found = [Interface(name, "") for name in ("eth10", "eth1.5", "enp1s0")]
    chosen = {n: [i.interface for i in _usable("a", found, [n])] for n in ("eth", "eth1", "enp1")}
    assert chosen == {"eth": ["eth10", "eth1.5"], "eth1": ["eth1.5"], "enp1": ["enp1s0"]}
    with pytest.raises(NodestageError, match="no interface eth1 has"):
        _usable("a", found[:1], ["eth1"])
