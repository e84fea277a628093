"""Several nodes on this machine: one detached agent process each, with a cache of its own.

Mailboxes live in the user's state folder and not on the scratch disk, so that an agent can
still say so when that disk is full or unfit.
"""

from __future__ import annotations

import builtins
import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Generator
from pathlib import Path

from nodestage import processes, wire
from nodestage.clusters import mailbox
from nodestage.clusters.base import Cluster, Handle, Layout, Request, Status
from nodestage.errors import TransientError, explain
from nodestage.files import Lock, private_folder, remove_tree, write_json
from nodestage.gpus import visible_gpus
from nodestage.redact import MASK
from nodestage.spec import models
from nodestage.stores.variables import is_store_variable

_ADDRESS = "127.0.0.1"
_RECORD = "allocation.json"
_LOCK_WAIT_S = 120
# An agent that is told to end first asks training for a checkpoint, and drains it.
_EXIT_WAIT_S = 300
_BUNDLE_KEPT_S = 24 * 3600


def state_folder() -> Path:
    """The same for all of this user's shells and workers on this machine."""
    if given := os.environ.get("NODESTAGE_STATE_DIR"):
        return Path(given).absolute()
    home = os.path.expanduser("~")
    if home != "/" and os.access(home, os.W_OK):
        return Path(home, ".local/state/nodestage", socket.gethostname())
    return Path(tempfile.gettempdir(), f"nodestage-state-{os.geteuid()}")


class LocalCluster(Cluster):
    def __init__(self, spec: models.Cluster) -> None:
        self._state = state_folder()
        self.place = f"local:{socket.gethostname()}:{self._state}"
        gpus = 0 if spec.gpus is False else visible_gpus()
        ranks = spec.ranks_by_node(max(1, gpus // len(spec.ranks_by_node(1))))
        scratch = spec.scratch or f"/var/tmp/nodestage-{os.geteuid()}"
        self.layout = Layout(
            nodes=[
                wire.Node(n, r, f"{scratch}/{n}", sum(ranks.values())) for n, r in ranks.items()
            ],
            python=shutil.which(spec.python or sys.executable) or sys.executable,
            gpus=bool(spec.gpus or gpus),
            create_scratch=True,
        )

    def _folder(self, handle: Handle) -> Path:
        return self._state / "allocations" / handle.name / handle.run

    def _command(self, request: Request, handle: Handle, node: str) -> builtins.list[str]:
        bundle = self._state / "bundles" / request.bundle.digest
        box = self._folder(handle) / "nodes" / node
        return [self.layout.python, str(bundle), "agent", str(box), node, _ADDRESS]

    def _env(self, request: Request, handle: Handle, node: str) -> dict[str, str]:
        """What an agent gets on top of the orchestrator's own environment, secrets aside."""
        # An id per node, so that one node's clean-up never takes its neighbours for strays.
        env = {wire.RUN_VARIABLE: f"{handle.run}-{handle.nodes.index(node)}"}
        # Gloo otherwise takes the host name's address, which may be 127.0.1.1 or none at all.
        env["GLOO_SOCKET_IFNAME"] = "lo"
        if request.wants_gpus:
            ranks = [each.ranks for each in request.job.nodes]
            given = os.environ.get("CUDA_VISIBLE_DEVICES")
            devices = [str(i) for i in range(sum(ranks))] if given is None else given.split(",")
            index = handle.nodes.index(node)
            env["CUDA_VISIBLE_DEVICES"] = ",".join(devices[sum(ranks[:index]) :][: ranks[index]])
        return env

    def render(self, request: Request) -> str:
        handle = Handle(request.name, "RUN", tuple(node.name for node in request.job.nodes))
        lines = []
        for node in handle.nodes:
            env = {**self._env(request, handle, node), wire.SECRETS_VARIABLE: MASK}
            words = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
            lines.append(" ".join([*words, shlex.join(self._command(request, handle, node))]))
        return "\n".join(lines)

    def submit(self, request: Request) -> Handle:
        try:
            with self._locked():
                if existing := next((h for h in self.list() if h.name == request.name), None):
                    return existing
                self._install_bundle(request)
                return self._start(request)
        except OSError as error:
            doing = f"Cannot start agents from {self._state} (NODESTAGE_STATE_DIR moves it)"
            raise explain(error, doing) from error

    @contextlib.contextmanager
    def _locked(self) -> Generator[None]:
        self._state.parent.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + _LOCK_WAIT_S
        with Lock(private_folder(self._state) / "lock") as lock:
            while not lock.acquire():
                if time.monotonic() > deadline:
                    raise TransientError(f"Another nodestage holds {self._state}/lock. End it.")
                time.sleep(0.02)
            yield

    def _install_bundle(self, request: Request) -> None:
        bundles = self._state / "bundles"
        folder = bundles / request.bundle.digest
        if not folder.is_dir():
            remove_tree(aside := bundles / "new")
            request.bundle.write_to(aside)
            aside.rename(folder)
        os.utime(folder)
        if not self.list():
            for other in bundles.iterdir():
                if time.time() - other.stat().st_mtime > _BUNDLE_KEPT_S:
                    remove_tree(other)

    def _start(self, request: Request) -> Handle:
        names = tuple(node.name for node in request.job.nodes)
        handle = Handle(request.name, f"{request.name}-{uuid.uuid4().hex[:8]}", names)
        folder = self._folder(handle)
        remove_tree(folder.parent)  # left by a submit that was killed before it wrote its record
        for node in names:
            mailbox.create(folder / "nodes" / node, request.job)
        if request.code:
            request.code.pack(folder / wire.CODE_FILE)
            for node in names:
                (folder / "nodes" / node / wire.CODE_FILE).symlink_to(folder / wire.CODE_FILE)
        agents = {node: self._spawn(request, handle, node) for node in names}
        write_json(folder / _RECORD, {"version": wire.VERSION, "agents": agents})
        return handle

    def _spawn(self, request: Request, handle: Handle, node: str) -> tuple[int, int | None]:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PREFECT_") and not is_store_variable(name)
        }
        secrets = {wire.SECRETS_VARIABLE: request.secrets.dumps()}
        with (self._folder(handle) / "nodes" / node / "agent.log").open("wb") as log:
            agent = subprocess.Popen(
                self._command(request, handle, node),
                env=inherited | self._env(request, handle, node) | secrets,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        started_at = processes.started_at(agent.pid)
        threading.Thread(target=agent.wait, daemon=True, name="reap").start()
        return agent.pid, started_at

    def _live_agents(self, handle: Handle) -> dict[str, int]:
        try:
            agents = json.loads((self._folder(handle) / _RECORD).read_text())["agents"]
        except FileNotFoundError:
            return {}
        return {
            node: pid
            for node, (pid, started_at) in agents.items()
            if started_at is not None and processes.started_at(pid) == started_at
        }

    def status(self, handle: Handle) -> Status:
        live = self._live_agents(handle)
        return Status({n: self._last_words(handle, n) for n in handle.nodes if n not in live})

    def _last_words(self, handle: Handle, node: str) -> str:
        try:
            log = (self._folder(handle) / "nodes" / node / "agent.log").read_text(errors="replace")
        except FileNotFoundError:
            return "its allocation was released"
        said = log.strip()[-2000:]
        return f"its agent ended: {said}" if said else "its agent was killed or told to end"

    def send(self, handle: Handle, node: str, message: wire.Json) -> None:
        try:
            mailbox.post(self._folder(handle) / "nodes" / node, message)
        except OSError as error:
            raise TransientError(f"Cannot write to {self._state}: {error}") from error

    def read(self, handle: Handle, node: str, cursor: int) -> tuple[builtins.list[wire.Json], int]:
        return mailbox.read(self._folder(handle) / "nodes" / node, cursor)

    def release(self, handle: Handle) -> None:
        processes.send_signal(self._live_agents(handle).values(), signal.SIGTERM)
        deadline = time.monotonic() + _EXIT_WAIT_S
        while self._live_agents(handle) and time.monotonic() < deadline:
            time.sleep(0.02)
        runs = [f"{handle.run}-{index}" for index in range(len(handle.nodes))]
        processes.end_all(lambda: processes.of_runs(runs))
        with self._locked():
            remove_tree(self._folder(handle))
            with contextlib.suppress(OSError):
                self._folder(handle).parent.rmdir()

    def list(self) -> builtins.list[Handle]:
        handles = []
        for record in sorted(self._state.glob(f"allocations/*/*/{_RECORD}")):
            with contextlib.suppress(FileNotFoundError):
                nodes = tuple(json.loads(record.read_text())["agents"])
                handles.append(Handle(record.parent.parent.name, record.parent.name, nodes))
        return handles
