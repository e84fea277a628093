"""The Prefect server and the worker die, and the flow sleeps."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from chaos.orchestrators import Server

from support import wait_for
from support.deployed import deploy, worker
from support.lab import QUICK
from support.project import Project
from support.web import Web

pytestmark = pytest.mark.services

WAITS = """
    with open(notes / "starts", "a") as file:
        file.write(node)
    (notes / f"ready-{node}").touch()
    until((notes / "go").exists)
    (checkpoints / "final").write_text("x")
    (notes / "saved").touch()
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


class HeldJob(contextlib.ExitStack):
    """A job under the command line that stays in one phase until it is let go."""

    def __init__(self, folder, phase):
        super().__init__()
        self.phase = phase
        self.web = Web()
        self.project = project = Project(folder, folder / "state")
        self.callback(self.web.close)
        self.callback(project.close)
        self.web.files["f"] = bytes(1 << 20)
        self.web.hold_after_bytes = 1000 if phase == "staging" else None
        project.dataset(f"{self.web.url}/f").script(WAITS)
        if phase == "allocating":
            python = folder / "python"
            hold = f'until [ -e "{project.notes}/go" ]; do sleep 0.2; done'
            python.write_text(f'#!/bin/sh\n{hold}\nexec "{sys.executable}" "$@"\n')
            python.chmod(0o755)
            project.set(cluster={"python": "./python"})

    def start(self, server):
        env = {"PREFECT_API_URL": server.url, "NODESTAGE_STATE_DIR": str(self.project.state)}
        self.flow = self.project.start("run", "job.yaml", env=os.environ | env)

    def is_held(self):
        assert self.flow.poll() is None, self.flow.log.read_text()
        if self.phase == "allocating":
            return self.project.processes()
        if self.phase == "staging":
            return self.web.sent_bytes
        return (self.project.notes / "ready-a").exists()

    def let_go(self):
        self.web.hold_after_bytes = None
        (self.project.notes / "go").touch()


def test_with_the_server_dead_in_any_phase_the_job_finishes_and_says_so(tmp_path):
    """One job for each phase, under one server, since a server is slow to start."""
    with contextlib.ExitStack() as stack:
        phases = ("allocating", "staging", "training", "ending")
        jobs = [stack.enter_context(HeldJob(tmp_path / phase, phase)) for phase in phases]
        server = Server(tmp_path / "server")
        stack.callback(server.kill)
        server.start()
        for job in jobs:
            job.start(server)
        wait_for(lambda: all(job.is_held() for job in jobs), 240, "each job's phase")
        ending = jobs[-1].project
        jobs[-1].let_go()
        ending.wait_for_note("saved")
        server.kill()
        for job in jobs:
            job.let_go()
        for job in jobs:
            code, result = job.project.finish(job.flow)
            said = job.flow.log.read_text()
            assert (code, result["status"]) == (0, "completed"), f"{job.phase}: {said}"
            assert job.project is ending or "server has stopped answering" in said
            check_trained_once(job.project)
            assert job.project.leftovers() == []


@pytest.fixture(scope="module")
def deployed(api):
    deploy("")
    for each in api.post("/deployments/filter"):  # so that no scheduled run shares the worker
        for schedule in each["schedules"]:
            api.send("DELETE", f"/deployments/{each['id']}/schedules/{schedule['id']}")


def is_running(pid):
    with contextlib.suppress(OSError):
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    return False


@pytest.mark.usefixtures("deployed")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_retry_on_a_new_worker_adopts_the_job_of_a_killed_one(project, api, number):
    run = api.start("train", job=str(project.file))
    with worker(project.folder) as first:
        wait_for((project.notes / "ready-a").exists, 240)
        # As when its host goes down. The worker starts each flow in a process group of its own.
        tasks = Path(f"/proc/{first.pid}/task").glob("*/children")
        flows = [int(pid) for task in tasks for pid in task.read_text().split()]
        for leader in (*flows, first.pid):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(leader, number)
        assert flows
        wait_for(lambda: not any(map(is_running, flows)), 120, "the flow to end")
    api.retry(run)
    with worker(project.folder):
        wait_for(lambda: "already running" in api.log(run), 240)
        (project.notes / "go").touch()
        assert api.wait(run)["type"] == "COMPLETED"
    check_trained_once(project)


@pytest.mark.parametrize("swept", [False, True])
def test_a_flow_that_sleeps_through_the_job_s_end_reports_its_success(project, api, swept):
    flow = project.set(cluster=QUICK).start("run", "job.yaml")
    project.wait_for_note("ready-a")
    flow.send_signal(signal.SIGSTOP)
    (project.notes / "go").touch()
    check_trained_once(project)
    assert not swept or project.cli("sweep", "job.yaml")[1]["released"]
    flow.send_signal(signal.SIGCONT)
    assert project.finish(flow)[1]["status"] == "completed"
    assert project.leftovers() == []
