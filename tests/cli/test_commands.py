import os
import pty
import subprocess
import sys

import pytest

from support import read_tree, write_tree
from support.project import NODESTAGE


@pytest.mark.slow  # CI runs the demo from a wheel, and a script with no server behind a proxy
def test_the_demo_learns_with_no_server_set_and_behind_a_proxy(project, web):
    theirs = ("PREFECT_API_URL", "NO_PROXY", "no_proxy")
    env = {name: value for name, value in os.environ.items() if name not in theirs}
    env["http_proxy"] = web.url  # which forwards nothing
    code, result = project.cli("demo", "--dir", ".", env=env)
    assert (code, result["status"], result["training"]["val_samples"]) == (0, "completed", 500)
    assert result["training"]["val_top1"] >= 0.7
    assert [(node["name"], node["ranks"]) for node in result["nodes"]] == [("a", 2), ("b", 1)]
    assert len(list(project.folder.glob("output/checkpoints/*/step-*"))) == 2
    assert (project.folder / "output/report.html").read_text().count("<figcaption>") > 8
    assert project.leftovers() == []


@pytest.mark.parametrize("command", ["run", "stage", "plan", "sweep", "cache ls"])
def test_a_bad_job_exits_2_before_anything_starts(project, command):
    project.file.write_text("cluster:\n  scratch: scratch\n  node: 2\n")
    process = project.start(*command.split(), "job.yaml")
    error = "job.yaml, line 3: cluster.node: unknown key. Did you mean nodes?"
    assert project.finish(process) == (2, {"status": "failed", "error": error})
    assert process.log.read_text() == f"error: {error}\n"
    assert not project.scratch.exists()


def test_plan_prints_the_commands_and_changes_nothing(project):
    project.set(cluster={"nodes": "a:2,b:1"}).dataset("source").script("", "{data}/x y")
    before = read_tree(project.folder)
    env = {**os.environ, "NODESTAGE_STATE_DIR": str(project.folder / "state")}
    text = subprocess.check_output([*NODESTAGE, "plan", project.file], env=env, text=True)
    assert f"# b, rank 2: {sys.executable} run.py '{{data}}/x y'" in text
    assert text.count(f" agent {project.folder}/state/") == 2
    assert read_tree(project.folder) == before and not project.scratch.exists()


def test_stage_and_the_cache_commands(project, api):
    project.dataset(write_tree(project.folder / "source", {"f": "123"}))
    code, result = project.cli("stage", "job.yaml")
    copy = result["nodes"][0]["datasets"]["data"]
    assert (code, copy["files"], copy["bytes"], copy["origin_bytes"]) == (0, 1, 3, 3)
    assert (
        project.cli("cache", "ls", "job.yaml")[1]["nodes"][0]["entries"][0]["path"] == copy["path"]
    )
    assert project.cli("cache", "verify", "job.yaml")[0] == 0
    os.chmod(f"{copy['path']}/f", 0o644)
    write_tree(project.folder / copy["path"], {"f": "124"})
    code, result = project.cli("cache", "verify", "job.yaml")
    assert (code, result["nodes"][0]["entries"][0]["damaged"]) == (0, ["f"])
    assert project.cli("cache", "evict", "job.yaml", "dta")[0] == 2
    assert project.cli("cache", "evict", "job.yaml")[0] == 0
    assert (project.cache_entries(), project.leftovers()) == ([], [])


def test_a_terminal_gets_progress_bars(project, api, web):
    web.files["f"], web.hold_after_bytes = bytes(1 << 20), 1 << 18
    screen, terminal = pty.openpty()
    command = [*NODESTAGE, "stage", project.dataset(f"{web.url}/f").file]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal, env=env) as process:
        os.close(terminal)
        shown = b""
        while b"of 1.0 MiB" not in shown:
            shown += os.read(screen, 4096)
        web.hold_after_bytes = None
        while b"is ready" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert "━" in shown.decode(errors="ignore") and process.returncode == 0


def test_a_server_that_does_not_answer_is_named(project):
    env = {**os.environ, "PREFECT_API_URL": "http://127.0.0.1:1/api"}
    code, result = project.dataset("source").cli("stage", "job.yaml", env=env)
    assert code == 1 and "http://127.0.0.1:1/api does not answer" in result["error"]


def test_a_prefect_home_that_cannot_be_written_is_named_at_once(project):
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    env["PREFECT_HOME"] = str(project.file / "home")
    code, result = project.dataset("source").cli("stage", "job.yaml", env=env)
    assert code == 1 and "Set PREFECT_HOME" in result["error"]


def test_plan_under_an_ascii_locale_prints_accents_or_says_what_to_set(project):
    def plan():
        ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
        command = [*NODESTAGE, "plan", project.file]
        return subprocess.run(command, env=os.environ | ascii_only, capture_output=True)

    project.script("", "café")
    assert "run.py 'café'".encode() in plan().stdout
    project.set(output="café")
    refused = plan()
    assert refused.returncode == 1 and refused.stderr.startswith(b"error: A name has the character")
