"""`nodestage doctor`, and the quick checks that open a run."""

import json
import venv

import pytest

from nodestage import NodestageError
from nodestage.cli import main
from support import read_tree, write_tree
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
    names = {"python", "scratch", "room", "dataset data", "open files", "shared memory"}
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
