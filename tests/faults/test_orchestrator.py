"""The Prefect server and the worker die, and the flow sleeps."""

import json
import os
import signal

import pytest
from chaos.orchestrators import Server

from support import wait_for
from support.deployed import deploy, run_deployment, worker

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

WAITS = """
    with open(notes / "starts", "a") as file:
        file.write(node)
    (notes / f"ready-{node}").touch()
    until((notes / "go").exists)
    (checkpoints / "final").write_text("x")
"""


@pytest.fixture
def project(project, web):
    web.files["f"] = bytes(1 << 20)
    return project.dataset(f"{web.url}/f").script(WAITS)


def check_trained_once(project):
    wait_for(lambda: not project.processes(), 150, "the agents to end")
    result = json.loads((project.output / "records/0001.result.json").read_text())
    assert (result["status"], (project.notes / "starts").read_text()) == ("completed", "a")
    assert [commit["name"] for commit in project.commits()] == ["final"]
    assert not list(project.scratch.glob("*/*/runs/*"))


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server") / "home")
    server.start()
    server.kill()
    return server


@pytest.mark.parametrize("phase", ["allocating", "staging", "training", "draining"])
def test_with_the_server_dead_the_job_finishes_and_says_so(project, web, migrated, phase):
    server = Server(project.folder / "server", like=migrated)
    server.start()
    try:
        web.hold_after_bytes = 1000 if phase == "staging" else None
        flow = project.start("run", "job.yaml", env={**os.environ, "PREFECT_API_URL": server.url})
        if phase == "draining":
            (project.notes / "go").touch()
        reached = {
            "allocating": project.processes,
            "staging": lambda: web.sent_bytes,
            "training": (project.notes / "ready-a").exists,
            "draining": lambda: (
                list(project.scratch.glob("*/*/runs/*/checkpoints/final")) or project.commits()
            ),
        }
        wait_for(reached[phase], 240)
    finally:
        server.kill()
    web.hold_after_bytes = None
    (project.notes / "go").touch()
    code, result = project.finish(flow)
    assert (code, result["status"]) == (0, "completed"), flow.log.read_text()
    check_trained_once(project)
    assert project.leftovers() == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_retry_on_a_new_worker_adopts_the_job_of_a_killed_one(project, api, number):
    deploy("")
    with worker(project.folder) as first:
        run = run_deployment("train", f"job={project.file}")
        wait_for((project.notes / "ready-a").exists, 240)
        os.killpg(first.pid, number)
        first.wait(120)
    api.retry(run)
    with worker(project.folder):
        wait_for(lambda: "already running" in api.log(run), 240)
        (project.notes / "go").touch()
        assert api.wait(run)["type"] == "COMPLETED"
    check_trained_once(project)


@pytest.mark.parametrize("swept", [False, True])
def test_a_flow_that_sleeps_through_the_job_s_end_reports_its_success(project, api, swept):
    flow = project.start("run", "job.yaml")
    project.wait_for_note("ready-a")
    flow.send_signal(signal.SIGSTOP)
    (project.notes / "go").touch()
    check_trained_once(project)
    assert not swept or project.cli("sweep", "job.yaml")[1]["released"]
    flow.send_signal(signal.SIGCONT)
    assert project.finish(flow)[1]["status"] == "completed"
    assert project.leftovers() == []
