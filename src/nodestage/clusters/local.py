"""Several nodes on this machine: one detached agent process each, with a cache of its own.

Mailboxes live in the user's state folder and not on the scratch disk, so that an agent can
still say so when that disk is full or unfit.
"""

from __future__ import annotations

import builtins
import compileall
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
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path

from nodestage.clusters.base import (
    PLANNED,
    AllocationRequest,
    Backend,
    ClusterLayout,
    Handle,
    Status,
    parse_exit_record,
)
from nodestage.clusters.transport import remote_helper
from nodestage.errors import TransientError, explain
from nodestage.protocol.codec import Json, decode, encode
from nodestage.protocol.job import Node
from nodestage.protocol.mailbox import CODE_FILE, EXIT_FILE, SECRETS_VARIABLE, ExitRecord, Message
from nodestage.spec import Job
from nodestage.stores.variables import is_store_variable
from nodestage.system import processes
from nodestage.system.deadline import Deadline
from nodestage.system.files import Lock, private_folder, remove_tree, write_json
from nodestage.system.gpus import visible_gpus
from nodestage.system.processes import RUN_VARIABLE
from nodestage.system.redaction import MASK

_ADDRESS = "127.0.0.1"
_RECORD = "allocation.json"
_STATUS_KEPT_S = 0.004  # for each node: all their tasks ask, and one answer covers them all
_BUNDLE_KEPT_S = 24 * 3600
_POLL_S = 0.05


@dataclass(frozen=True)
class _Processes:
    """What an allocation's record holds beside its handle."""

    agents: dict[str, tuple[int, int | None]]  # by node: the process id and its start time


def state_folder() -> Path:
    """The folder of this user's local allocations, the same in every shell and worker."""
    if given := os.environ.get("NODESTAGE_STATE_DIR"):
        return Path(given).absolute()
    home = os.path.expanduser("~")
    if home != "/" and os.access(home, os.W_OK):
        return Path(home, ".local/state/nodestage", socket.gethostname())
    return Path(tempfile.gettempdir(), f"nodestage-state-{os.geteuid()}")


class LocalCluster(Backend):
    """Runs the agents as processes of this machine, with their mailboxes in `state_folder`."""

    def __init__(self, job: Job) -> None:
        spec = job.cluster
        self._state = state_folder()
        self._timing = spec.timing
        self._statuses: dict[str, tuple[Deadline, Status]] = {}  # by run
        self._status_lock = threading.Lock()
        gpus = 0 if spec.gpus is False else visible_gpus()
        ranks = spec.ranks_by_node(max(1, gpus // len(spec.ranks_by_node())))
        scratch = spec.scratch or f"/var/tmp/nodestage-{os.geteuid()}"
        self.layout = ClusterLayout(
            nodes=[Node(n, r, f"{scratch}/{n}", sum(ranks.values())) for n, r in ranks.items()],
            python=shutil.which(spec.python or sys.executable) or sys.executable,
            gpus=bool(spec.gpus or gpus),
            create_scratch=True,
        )

    @property
    def place(self) -> str:
        return f"local:{socket.gethostname()}:{self._state}"

    def _folder(self, handle: Handle) -> Path:
        return self._state / "allocations" / handle.name / handle.run

    def _mailbox(self, handle: Handle, node: str) -> Path:
        return self._folder(handle) / "nodes" / node

    def _command(self, request: AllocationRequest, handle: Handle, node: str) -> builtins.list[str]:
        bundle = self._state / "bundles" / request.bundle.digest
        box = self._mailbox(handle, node)
        return [self.layout.python, str(bundle), "agent", str(box), node, _ADDRESS]

    def _env(self, request: AllocationRequest, handle: Handle, node: str) -> dict[str, str]:
        """What an agent gets on top of the orchestrator's own environment, secrets aside."""
        env = {RUN_VARIABLE: handle.run_on(node)}
        if request.job.training and request.job.training.device == "cuda":
            ranks = [each.ranks for each in request.job.nodes]
            given = os.environ.get("CUDA_VISIBLE_DEVICES")
            devices = [str(i) for i in range(sum(ranks))] if given is None else given.split(",")
            index = handle.nodes.index(node)
            env["CUDA_VISIBLE_DEVICES"] = ",".join(devices[sum(ranks[:index]) :][: ranks[index]])
        return env

    def render(self, request: AllocationRequest) -> str:
        handle = request.handle(PLANNED)
        lines = []
        for node in handle.nodes:
            env = {**self._env(request, handle, node), SECRETS_VARIABLE: MASK}
            words = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
            lines.append(" ".join([*words, shlex.join(self._command(request, handle, node))]))
        return "\n".join(lines)

    def submit(self, request: AllocationRequest) -> Handle:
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
        with Lock(private_folder(self._state) / "lock") as lock:
            if not Deadline(self._timing.lock_s).wait_for(lock.acquire, _POLL_S):
                raise TransientError(f"Another nodestage holds {self._state}/lock. End it.")
            yield

    def _install_bundle(self, request: AllocationRequest) -> None:
        bundles = self._state / "bundles"
        folder = bundles / request.bundle.digest
        if not folder.is_dir():
            remove_tree(aside := bundles / "new")
            request.bundle.write_to(aside)
            # Once, where every agent would otherwise do it at the same moment.
            compileall.compile_dir(aside / "nodestage", ddir=folder / "nodestage", quiet=2)
            aside.rename(folder)
        os.utime(folder)
        if not self.list():
            for other in bundles.iterdir():
                if time.time() - other.stat().st_mtime > _BUNDLE_KEPT_S:
                    remove_tree(other)

    def _start(self, request: AllocationRequest) -> Handle:
        handle = request.handle()
        names = handle.nodes
        folder = self._folder(handle)
        remove_tree(folder.parent)  # left by a submit that was killed before it wrote its record
        code = str(folder / CODE_FILE) if request.code else None
        boxes = [str(self._mailbox(handle, node)) for node in names]
        remote_helper.make_mailboxes(boxes, request.job.to_json(), code)
        if request.code:
            (folder / CODE_FILE).write_bytes(request.code.packed)
        agents = {node: self._spawn(request, handle, node) for node in names}
        write_json(folder / _RECORD, handle.to_json() | encode(_Processes(agents)))
        return handle

    def _spawn(
        self, request: AllocationRequest, handle: Handle, node: str
    ) -> tuple[int, int | None]:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PREFECT_") and not is_store_variable(name)
        }
        secrets = {SECRETS_VARIABLE: request.secrets.dumps()}
        with (self._mailbox(handle, node) / "agent.log").open("wb") as log:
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
            record = decode(_Processes, json.loads((self._folder(handle) / _RECORD).read_text()))
        except FileNotFoundError:
            return {}
        return {
            node: pid
            for node, (pid, started_at) in record.agents.items()
            if started_at is not None and processes.started_at(pid) == started_at
        }

    def provision(self, handle: Handle, node: str, request: AllocationRequest) -> None:
        """Do nothing: local agents start with all that they need."""

    def status(self, handle: Handle, *, fresh: bool = False) -> Status:
        with self._status_lock:
            kept, status = self._statuses.get(handle.run, (Deadline(), None))
            if fresh or status is None or kept.expired:
                live = self._live_agents(handle)
                gone = {n: self._exit_message(handle, n) for n in handle.nodes if n not in live}
                exits = {n: record for n in gone if (record := self._exit_record(handle, n))}
                status = Status(gone, exits=exits)
                kept = Deadline(_STATUS_KEPT_S * (len(handle.nodes) - 1))
                self._statuses[handle.run] = kept, status
            return status

    def _exit_record(self, handle: Handle, node: str) -> ExitRecord | None:
        with contextlib.suppress(FileNotFoundError):
            return parse_exit_record((self._mailbox(handle, node) / EXIT_FILE).read_text())
        return None

    def _exit_message(self, handle: Handle, node: str) -> str:
        try:
            log = (self._mailbox(handle, node) / "agent.log").read_text(errors="replace")
        except FileNotFoundError:
            return "its allocation was released"
        said = log.strip()[-2000:]
        return f"its agent ended: {said}" if said else "its agent was killed or told to end"

    def send(self, handle: Handle, node: str, message: Message) -> None:
        try:
            remote_helper.post(str(self._mailbox(handle, node)), encode(message))
        except OSError as error:
            raise TransientError(f"Cannot write to {self._state}: {error}") from error

    def read(
        self, handle: Handle, node: str, cursor: int, wait: bool = True
    ) -> tuple[builtins.list[Json], int]:
        return remote_helper.read(str(self._mailbox(handle, node)), cursor, 0)

    def mark_lost(self, handle: Handle, nodes: Iterable[str]) -> None:
        live = self._live_agents(handle)
        processes.send_signal([live[node] for node in nodes if node in live], signal.SIGKILL)

    def release(self, handle: Handle) -> None:
        for number in (signal.SIGTERM, signal.SIGCONT):  # a frozen agent would never see the first
            processes.send_signal(self._live_agents(handle).values(), number)
        Deadline(self._timing.exit_s).wait_for(lambda: not self._live_agents(handle), _POLL_S)
        processes.end_all(lambda: processes.of_runs(handle.all_runs))
        self._statuses.pop(handle.run, None)
        with self._locked():
            remove_tree(self._folder(handle))
            with contextlib.suppress(OSError):
                self._folder(handle).parent.rmdir()

    def list(self) -> builtins.list[Handle]:
        handles = []
        for record in sorted(self._state.glob(f"allocations/*/*/{_RECORD}")):
            with contextlib.suppress(FileNotFoundError):
                handles.append(Handle.from_json(json.loads(record.read_text())))
        return handles
