"""What drives a trial's job: the command line or a worker, under a Prefect server."""

import contextlib
import json
import multiprocessing
import os
import signal
import sqlite3
import subprocess
from multiprocessing import forkserver
from unittest import mock

from support import HOST, ROOT, free_ports, wait_for
from support.deployed import FINAL, Api
from support.servers import PREFECT, answers

_FORKS = multiprocessing.get_context("forkserver")
# Services that no trial needs.
_IDLE = ("SCHEDULER", "LATE_RUNS", "FOREMAN", "PAUSE_EXPIRATIONS", "TRIGGERS", "REPOSSESSOR")
_IDLE += ("CANCELLATION_CLEANUP", "CLEANUP_RECONCILER", "TASK_RUN_RECORDER", "EVENT_PERSISTER")


def warm_up():
    _FORKS.set_forkserver_preload(["chaos.warm"])
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT / "tests")):
        forkserver.ensure_running()


def _command_line(*arguments):
    from chaos.warm import command_line

    command_line(*arguments)


def signal_group(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, number)


def _spawn(command, log, env):
    with open(log, "ab") as file:
        options = {"stdout": file, "stderr": file, "start_new_session": True, "cwd": log.parent}
        return subprocess.Popen(command, env={**os.environ, **env}, **options)


class Server:
    def __init__(self, home, like=None):
        """With `like`, it starts from a copy of that server's database, which is migrated."""
        self.home = home
        self.port = free_ports(1)[0]
        self.url = f"http://{HOST}:{self.port}/api"
        # With `:memory:` in its name, Prefect gives a database one connection. With more, flows
        # that start together are refused again and again, as SQLite cannot upgrade their locks.
        self._database = home / ":memory:.db"
        self._process = None
        home.mkdir()
        if like:
            sqlite3.connect(like._database).backup(sqlite3.connect(self._database))

    def start(self):
        env = {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in _IDLE}
        env |= {"PREFECT_HOME": str(self.home), "PREFECT_API_URL": self.url}
        env["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = f"sqlite+aiosqlite:///{self._database}"
        env["PREFECT_SERVER_UI_ENABLED"] = "false"
        command = [*PREFECT, "server", "start", "--host", HOST, "--port", str(self.port)]
        self._process = _spawn(command, self.home / "server.log", env)
        wait_for(lambda: answers(f"{self.url}/health"), 400, "the Prefect server")

    def kill(self):
        if self._process:
            signal_group(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None


class Command:
    def __init__(self, arguments, env, folder, stem):
        self._stem = folder / stem
        self._process = _FORKS.Process(target=_command_line, args=(arguments, env, folder, stem))
        self._process.start()
        self.pid = self._process.pid

    def ended(self):
        return self._process.exitcode is not None

    def result(self):
        """Its JSON, or else what it died of."""
        with contextlib.suppress(ValueError, FileNotFoundError):
            return json.loads(self._stem.with_suffix(".json").read_text())
        if self._process.exitcode < 0:
            return {"status": "killed"}
        return {"status": "crashed", "error": self._stem.with_suffix(".log").read_text()[-600:]}

    def close(self):
        if not self.ended():
            signal_group(self.pid, signal.SIGKILL)
            self._process.kill()


class Deployed:
    """The train flow's deployment, run by a process worker of its own."""

    def __init__(self, server, pool, env, folder):
        self._api = api = Api(server.url)
        api.post("/work_pools/", name=pool, type="process")  # the worker fills in its template
        deployment = api.post(
            "/deployments/",
            name=pool,
            flow_id=api.post("/flows/", name="nodestage-train")["id"],
            work_pool_name=pool,
            entrypoint="nodestage.flows.training:train",
            pull_steps=[],
            enforce_parameter_schema=False,
        )
        path, job = f"/deployments/{deployment['id']}/create_flow_run", str(folder / "job.yaml")
        self._run = api.post(path, parameters={"job": job})["id"]
        command = [*PREFECT, "worker", "start", "--pool", pool]
        self._worker = _spawn(command, folder / "worker.log", env)
        self.pid = self._worker.pid

    def ended(self):
        return self._worker.poll() is not None or self._api.state(self._run)["type"] in FINAL

    def result(self):
        state = self._api.state(self._run)
        statuses = {"COMPLETED": "completed", "FAILED": "failed"}
        return {"status": statuses.get(state["type"], "killed"), "error": state["message"]}

    def close(self):
        if self._worker.returncode is None:
            signal_group(self.pid, signal.SIGKILL)
            self._worker.wait()
