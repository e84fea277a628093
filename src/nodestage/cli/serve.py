"""`nodestage serve`: a local Prefect server and worker, with the deployments in place."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from argparse import Namespace
from collections.abc import Generator
from pathlib import Path
from typing import NoReturn

import yaml

from nodestage.cli.proxies import LOOPBACK, exempt_loopback
from nodestage.cli.text import Outcome, tell
from nodestage.clusters.local import state_folder
from nodestage.demo import write_demo
from nodestage.errors import JobError, NodestageError, explain
from nodestage.protocol.timing import Timing
from nodestage.spec import load_job, public_location
from nodestage.spec.blocks import reading_blocks
from nodestage.system.deadline import Deadline
from nodestage.system.files import Lock
from nodestage.system.processes import die_with_parent

_DEPLOYMENTS = Path(__file__).parents[1] / "prefect.yaml"
_PREFECT = ("prefect", "--no-prompt")
_LEASES_ON_DISK = "prefect.server.concurrency.lease_storage.filesystem"  # they outlast a restart
_TIMING = Timing()  # the server outlasts its jobs, so none of them scales these


class _NoServerYet(Exception):
    pass


def _no_block(kind: str, name: str) -> NoReturn:
    raise _NoServerYet


def serve(args: Namespace) -> Outcome:
    for job in args.jobs:  # blocks can be made only once the server is up
        with contextlib.suppress(_NoServerYet), reading_blocks(_no_block):
            load_job(job, training=False, only=("name", "cluster"))
    jobs = [public_location(job) for job in args.jobs]
    folder = state_folder() / "prefect"
    try:
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise explain(error, f"Cannot create {folder} (NODESTAGE_STATE_DIR moves it)") from error
    default = jobs[0] if jobs else str(write_demo(state_folder() / "demo"))
    exempt_loopback()
    server = LocalServer(folder, args.port)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), server.started(_deployments(jobs, default)):
        tell(
            f"ready: {server.url}\n"
            f"  Under Deployments, run `train` for {default}\n"
            f"  For the command line's runs too: export PREFECT_API_URL={server.url}/api\n"
            f"  Logs and the database are in {folder}. Ctrl-C stops it; training goes on."
        )
        server.watch()
    return {"status": "completed", "url": server.url}, ""


def _deployments(scheduled: list[str], default: str) -> str:
    """Return the project's prefect.yaml for these jobs. With none, the schedules are off."""
    project = yaml.safe_load(_DEPLOYMENTS.read_text("utf-8"))
    for deployment in project["deployments"]:
        job = scheduled[0] if len(scheduled) == 1 else scheduled
        deployment["parameters"] = {"job": job if "schedules" in deployment else default}
        for schedule in deployment.get("schedules", []):
            schedule["active"] = bool(scheduled)
    return yaml.safe_dump(project)


class LocalServer:
    """A Prefect server and worker with their own database and logs, in `folder`."""

    def __init__(self, folder: Path, port: int) -> None:
        self.url = f"http://{LOOPBACK}:{port}"
        self._folder = folder
        self._port = port
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        theirs = ("PREFECT_API_", "PREFECT_PROFILE", "PREFECT_SERVER_API_AUTH")
        self._env = {
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": _LEASES_ON_DISK,
            "PREFECT_WORKER_QUERY_SECONDS": "2",
            **{name: value for name, value in os.environ.items() if not name.startswith(theirs)},
            "PREFECT_HOME": str(folder),
            "PREFECT_API_URL": f"{self.url}/api",
            "PREFECT_UI_API_URL": "/api",
            "PREFECT_UI_STATIC_DIRECTORY": str(folder / "ui"),  # the package may be read-only
        }

    @contextlib.contextmanager
    def started(self, project: str) -> Generator[None]:
        self._check_port()
        with Lock(self._folder / "lock") as lock:
            if not lock.acquire():
                raise JobError("`nodestage serve` is running already. Use that one, or stop it.")
            try:
                tell("starting the Prefect server")
                self._start("server", "nodestage.cli.prefect_server", LOOPBACK, str(self._port))
                self._wait_for_server()
                tell("creating the deployments")
                (self._folder / "prefect.yaml").write_text(project, "utf-8")
                self._run("work-pool", "create", "nodestage", "--type", "process", "--overwrite")
                self._start("worker", *_PREFECT, "worker", "start", "--pool", "nodestage")
                self._run("deploy", "--all")
                yield
            finally:
                self._stop()

    def watch(self) -> None:
        """Wait until the server or the worker ends, and then raise."""
        for _ in Deadline().polls(longest_pause_s=0.5):
            self._check_running()

    def _check_port(self) -> None:
        try:
            socket.create_server((LOOPBACK, self._port)).close()
        except OSError as error:
            raise JobError(
                f"Port {self._port} cannot be used ({os.strerror(error.errno or 0)}). "
                "Choose another with --port."
            ) from None

    def _start(self, name: str, *arguments: str) -> None:
        with (self._folder / f"{name}.log").open("wb") as log:
            self._running[name] = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                cwd=self._folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that Ctrl-C ends the worker before its server
                preexec_fn=die_with_parent,
            )

    def _run(self, name: str, *arguments: str) -> None:
        self._start(name, *_PREFECT, name, *arguments)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._running[name].wait(_TIMING.prefect_start_s)
        if self._running[name].returncode != 0:
            raise self._failure(name, "failed")
        del self._running[name]

    def _failure(self, name: str, how: str) -> NodestageError:
        log = self._folder / f"{name}.log"
        last = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
        return NodestageError(f"`prefect {name}` {how}. Its log, {log}, ends:\n{last}")

    def _check_running(self) -> None:
        for name, process in self._running.items():
            if process.poll() is not None:
                raise self._failure(name, "has stopped")

    def _wait_for_server(self) -> None:
        health = f"{self.url}/api/health"
        limit = Deadline(_TIMING.prefect_start_s)
        for _ in limit.polls():
            self._check_running()
            with contextlib.suppress(OSError):
                urllib.request.urlopen(health, timeout=_TIMING.prefect_health_s).close()
                return
        raise self._failure("server", f"did not answer within {limit.limit_s:.0f} s")

    def _stop(self) -> None:
        """End the worker and the server. Agents have their own sessions, so training goes on."""
        for process in reversed(self._running.values()):
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_TIMING.prefect_stop_s)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
