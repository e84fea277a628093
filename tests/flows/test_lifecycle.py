"""Cancels, kills and second runs."""

import os
import signal
from pathlib import Path

import pytest

from nodestage.errors import NodestageError
from nodestage.system.processes import started_at
from support import wait_for, write_tree

pytestmark = pytest.mark.usefixtures("api")

WAITS_FOR_GO = """
    with open(notes / "starts", "a") as file:
        file.write(node)
    (notes / f"ready-{node}").touch()
    flag = Path(env["NODESTAGE_SAVE_FLAG"])
    until(lambda: flag.exists() or (notes / "go").exists())
    if node == "a":
        (checkpoints / ("on-request" if flag.exists() else "final")).write_text("saved")
    if flag.exists():
        time.sleep(600)
"""


@pytest.fixture
def running(project):
    project.dataset(write_tree(project.folder / "source", {"f": "1"}))
    project.set(cluster={"nodes": "a:1,b:1"}).script(WAITS_FOR_GO, stop_grace=1)
    process = project.start("run", "job.yaml")
    for node in "ab":
        project.wait_for_note(f"ready-{node}")
    return process


def go(project):
    (project.notes / "go").touch()


def starts(project):
    return "".join(sorted((project.notes / "starts").read_text()))


@pytest.mark.parametrize("how", ["ctrl-c", "command"])
def test_cancel_asks_for_a_checkpoint_and_cleans_up(project, running, how, api):
    if how == "ctrl-c":
        os.killpg(running.pid, signal.SIGINT)
    else:
        assert project.cli("cancel", "job.yaml") == (
            0,
            {"status": "completed", "was_running": True},
        )
    code, result = project.finish(running)
    assert (code, result["status"]) == (1, "cancelled")
    assert result["checkpoint"] == f"{project.output}/checkpoints/0001-000001/on-request"
    assert project.leftovers() == []
    assert api.state(api.latest_run())["type"] == "CANCELLED"


def test_ctrl_c_that_lands_within_prefect_is_still_a_cancel(project, monkeypatch):
    from prefect import task_engine

    create = task_engine._create_task_run_locally

    def interrupted(task, **options):
        if task.name == "inspect-output":
            raise KeyboardInterrupt
        return create(task=task, **options)

    monkeypatch.setattr(task_engine, "_create_task_run_locally", interrupted)
    with pytest.raises(KeyboardInterrupt):
        project.script("").train()
    assert project.leftovers() == []


def test_ctrl_c_spares_the_temporary_server_which_ends_with_the_command(project, web):
    theirs = ("PREFECT_API_URL", "NO_PROXY", "no_proxy")
    env = {name: value for name, value in os.environ.items() if name not in theirs}
    env["http_proxy"] = web.url  # which forwards nothing
    process = project.script(WAITS_FOR_GO, stop_grace=1).start("run", "job.yaml", env=env)
    project.wait_for_note("ready-a")
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.killpg(process.pid, signal.SIGINT)
    assert project.finish(process)[1]["status"] == "cancelled"
    assert "Traceback" not in process.log.read_text()
    wait_for(lambda: not any(started_at(int(pid)) for pid in children), 10)


def test_a_checkpoint_saved_on_sigterm_counts_and_a_log_delays_no_cancel(project):
    project.script(
        """
        import signal
        log = open(checkpoints / "train.log", "w")
        def save(*_):
            (checkpoints / "last").write_text("x")
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        (notes / "ready").touch()
        time.sleep(600)
        """,
        stop_grace=0.5,
        env={"KEY": "${ONLY_IN_THE_FIRST_SHELL}"},
    )
    first = project.start("run", "job.yaml", env={**os.environ, "ONLY_IN_THE_FIRST_SHELL": "x"})
    project.wait_for_note("ready")
    assert project.cli("cancel", "job.yaml")[1]["was_running"]
    assert project.finish(first)[1]["status"] == "cancelled"
    assert [commit["name"] for commit in project.commits()] == ["last"]
    assert "waiting for train.log" not in first.log.read_text()


def test_interruptions_that_bring_no_checkpoint_come_to_an_end(project):
    project.script(
        "import signal; os.kill(os.getppid(), signal.SIGTERM); time.sleep(600)", stop_grace=0
    )
    with pytest.raises(NodestageError, match=r"taken back.*3 allocations in a row"):
        project.train()
    assert len(list(project.output.glob("records/*.result.json"))) == 3


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_rerun_adopts_the_job_of_a_killed_flow(project, running, number):
    running.send_signal(number)
    running.wait(60)
    second = project.start("run", "job.yaml")
    wait_for(lambda: "already running" in second.log.read_text(), 120)
    go(project)
    code, result = project.finish(second)
    assert (code, result["checkpoint"].rpartition("/")[2], starts(project)) == (0, "final", "ab")
    assert project.leftovers() == []


def test_with_no_flow_training_ends_saves_and_frees_its_nodes(project, running):
    running.kill()
    go(project)
    wait_for(lambda: not project.processes(), 90, "the agents to end by themselves")
    assert [commit["name"] for commit in project.commits()] == ["final"]
    assert not list(project.scratch.glob("*/*/runs/*"))
    assert (project.train()["status"], starts(project)) == ("completed", "ab")


def test_a_second_run_attaches_and_a_different_one_is_refused(project, running):
    code, result = project.cli("run", "job.yaml", "--fresh")
    assert code == 1 and "in use by a run with other settings" in result["error"]
    elsewhere = {**os.environ, "NODESTAGE_STATE_DIR": str(project.folder / "another machine")}
    code, result = project.cli("run", "job.yaml", env=elsewhere)
    assert code == 1 and "is being written by another run" in result["error"]
    second = project.start("run", "job.yaml")
    wait_for(lambda: "already running" in second.log.read_text(), 120)
    go(project)
    assert [project.finish(each)[0] for each in (running, second)] == [0, 0]
    assert (starts(project), project.leftovers()) == ("ab", [])


@pytest.mark.parametrize("node", "ab")
def test_a_lost_node_is_named_and_sweep_removes_what_it_left(project, running, node):
    project.kill_agent(node)
    code, result = project.finish(running)
    assert code == 1 and result["error"].startswith(f"{node}: the node was lost")
    assert project.processes() == {}
    code, result = project.cli("sweep", "job.yaml")
    assert [each["name"] for each in result["nodes"] if each["dead_runs"]] == [node]
    assert (project.leftovers(), len(project.cache_entries())) == ([], 2)


def test_sweep_spares_a_live_run_and_releases_a_dead_one(project, running):
    _, result = project.cli("sweep", "job.yaml", "--set", "cluster.cache_limit=1")
    assert [(n["dead_runs"], n["evicted"]) for n in result["nodes"]] == [([], [])] * 2
    running.kill()
    for node in "ab":
        project.kill_agent(node)
    _, result = project.cli("sweep", "job.yaml")
    assert (len(result["released"]), project.leftovers()) == (1, [])
