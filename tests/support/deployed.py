"""The repository's deployments on a real server, with a real process worker."""

import contextlib
import os
import re
import signal
import subprocess
import time
import uuid

import httpx

from support import HOST, ROOT, free_ports, wait_for
from support.servers import PREFECT, running

FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


class Api:
    def __init__(self, url):
        self._http = httpx.Client(base_url=url, timeout=60)

    def send(self, method, path, body=None):
        for _ in range(20):  # 503 is how the server says that its database is busy
            if (response := self._http.request(method, path, json=body)).status_code != 503:
                break
            time.sleep(0.5)
        response.raise_for_status()
        return response.json() if response.content else None

    def post(self, path, **body):
        return self.send("POST", path, body)

    def get(self, path):
        return self.send("GET", path)

    def state(self, run):
        return self.get(f"/flow_runs/{run}")["state"]

    def wait(self, run, timeout_s=240):
        wait_for(lambda: self.state(run)["type"] in FINAL, timeout_s, "the flow run to end")
        return self.state(run)

    def retry(self, run):
        """The request that the UI's Retry button sends."""
        state = {"type": "SCHEDULED", "name": "AwaitingRetry", "message": "Retry from the UI"}
        self.post(f"/flow_runs/{run}/set_state", state=state, force=True)

    def cancel(self, run):
        self.post(f"/flow_runs/{run}/set_state", state={"type": "CANCELLING"}, force=True)

    def _deployment(self, name):
        return self.get(f"/deployments/name/nodestage-{name}/{name}")["id"]

    def start(self, name, **parameters):
        path = f"/deployments/{self._deployment(name)}/create_flow_run"
        return self.post(path, parameters=parameters)["id"]

    def runs_of(self, name):
        return self.post(
            "/flow_runs/filter", deployments={"id": {"any_": [self._deployment(name)]}}
        )

    def artifacts(self, run):
        found = self.post("/artifacts/filter", flow_runs={"id": {"any_": [run]}})
        return {each["key"]: each["data"] for each in found}

    def latest_run(self):
        started = {"start_time": {"is_null_": False}}
        started["deployment_id"] = {"is_null_": True}  # a schedule's run may start at any time
        runs = self.post("/flow_runs/filter", flow_runs=started, sort="START_TIME_DESC")
        return runs[0]["id"] if runs else str(uuid.UUID(int=0))

    def tasks(self, run):
        return self.post("/task_runs/filter", flow_runs={"id": {"any_": [run]}})

    def log(self, run):
        lines = []
        where = {"flow_run_id": {"any_": [run]}}
        while page := self.post("/logs/filter", logs=where, offset=len(lines)):
            lines += [line["message"] for line in page]
        return "\n".join(lines)


def cancel_and_kill(api, process):
    """Do to a command's flow what a worker does when a cancel takes too long. Return its run."""
    api.cancel(run := api.latest_run())
    process.terminate()
    wait_for(lambda: any(task["name"].startswith("clean") for task in api.tasks(run)))
    os.killpg(process.pid, signal.SIGKILL)
    return run


def prefect(*arguments, **env):
    done = subprocess.run(
        [*PREFECT, "--no-prompt", *arguments],
        cwd=ROOT,
        env={**os.environ, "COLUMNS": "300", **env},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def deploy(job):
    prefect("work-pool", "create", "nodestage", "--type", "process", "--overwrite")
    prefect("deploy", "--all", NODESTAGE_JOB=str(job))


def run_deployment(name, *parameters):
    flags = [word for parameter in parameters for word in ("-p", parameter)]
    said = prefect("deployment", "run", f"nodestage-{name}/{name}", *flags)
    return re.search(r"UUID: ([0-9a-f-]{36})", said)[1]


@contextlib.contextmanager
def worker(folder, **env):
    command = [*PREFECT, "worker", "start", "--pool", "nodestage"]
    env = {**os.environ, "PREFECT_WORKER_QUERY_SECONDS": "1", **env}
    with running(command, folder / "worker.log", env=env, cwd=folder) as process:
        yield process


@contextlib.contextmanager
def served(nodestage, project, *jobs):
    """`nodestage serve`, with its state in the project's folder. Yields its API and its URL."""
    (port,) = free_ports(1)
    log, url = project.folder / "serve.log", f"http://{HOST}:{port}"
    project.state = project.folder / "state"
    env = {**os.environ, "NODESTAGE_STATE_DIR": str(project.state)}
    command = [*nodestage, "serve", "--port", str(port), *jobs]
    with running(command, log, env=env, cwd=project.folder) as process:
        wait_for(lambda: "ready" in log.read_text() or process.poll() is not None, 600, "serve")
        assert process.poll() is None, log.read_text()
        yield Api(f"{url}/api"), url
        process.terminate()
        assert process.wait(60) == 0
