"""Hosts reached by ssh. Each agent is detached from the connection that started it."""

from __future__ import annotations

import builtins
import contextlib
import shlex
import threading
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from nodestage.clusters import shell
from nodestage.clusters.base import PLANNED, AllocationRequest, ClusterLayout, Handle, Status
from nodestage.clusters.remote import RemoteCluster
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.answers import RunFolder, exit_records
from nodestage.clusters.transport.channel import Channel, Pipe
from nodestage.clusters.transport.host_state import HostState
from nodestage.clusters.transport.openssh import ssh_command, ssh_pipe
from nodestage.errors import NodeLost, NodestageError, TransientError
from nodestage.protocol.endings import Ending
from nodestage.protocol.job import Node
from nodestage.spec import Job
from nodestage.system.deadline import Deadline, Interval
from nodestage.system.parallel import in_parallel

_POLL_S = 0.3
# sshd drops some of more than ten logins at once, which a jump host would see.
_LOGINS_AT_ONCE = 8


class SshCluster(RemoteCluster):
    """Runs one agent on each host, with its mailbox in the user's folder there."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.cluster.timing)
        self._spec = spec = job.cluster
        scratch = spec.scratch or shell.DEFAULT_SCRATCH
        nodes = [Node(name, n, scratch, n) for name, n in spec.ranks_by_node().items()]
        self.layout = ClusterLayout(
            nodes, spec.python or "python3", gpus=spec.gpus is not False, expand_scratch=True
        )
        self._states: dict[str, HostState] = {}
        self._pollers: dict[str, _HostPoller] = {}
        self._failing: dict[str, Deadline] = {}  # by host, until it counts as down

    @property
    def place(self) -> str:
        """Name the cluster for its first host, which holds the allocations' names."""
        first = self.layout.nodes[0].name
        return f"ssh:{first}:{self._state(first).identity}"

    def _connect(self, host: str) -> Pipe:
        spec = self._spec
        return ssh_pipe(host, spec.ssh_options, None if spec.image else spec.python, self._timing)

    def _state(self, host: str) -> HostState:
        """This user's folder on a host. Its scope names the host, as hosts often share a home."""
        state = HostState(self._channel(host), None, f"ssh-{host}", self._timing)
        return self._states.setdefault(host, state)

    @contextlib.contextmanager
    def _reaching(self, host: str) -> Generator[HostState]:
        """Give a host's folder. A transient error becomes NodeLost once the host counts as down."""
        down = self._failing.pop(host, Deadline(self._timing.host_down_s))
        try:
            yield self._state(host)
        except TransientError as error:
            if down.expired:
                raise NodeLost(f"{host} did not start: {error} Check that it is up.") from None
            self._failing[host] = down
            raise

    def _mailbox(self, handle: Handle, node: str) -> tuple[Channel, str]:
        return self._state(node).mailbox(handle, node)

    def _script(self, request: AllocationRequest, handle: Handle, node: str) -> str:
        lines = [
            *shell.preamble(self._spec, request),
            f"node={shlex.quote(node)} id={handle.run_on(node)}",
            "(",
            *shell.start_agent(self._spec, request),
            ') >"$run/nodes/$node/agent.log" 2>&1',
            'echo $? >"$run/nodes/$node/exit"',
        ]
        return "\n".join(lines) + "\n"

    def render(self, request: AllocationRequest) -> str:
        handle = request.handle(PLANNED)
        return "\n".join(
            f"# {shlex.join(ssh_command(node, self._spec.ssh_options, self._timing))}\n"
            "# Detached, as start.sh in the run's folder:\n" + self._script(request, handle, node)
            for node in handle.nodes
        )

    def submit(self, request: AllocationRequest) -> Handle:
        handle = request.handle()
        first, *others = handle.nodes
        scripts = {node: self._script(request, handle, node) for node in handle.nodes}

        def install(node: str) -> None:
            with self._reaching(node) as state:
                state.install(request.bundle)

        in_parallel(install, handle.nodes, _LOGINS_AT_ONCE)
        if (holder := self._state(first).take_name(handle)) != handle:
            return holder
        try:
            # The first host goes last, so its launch shows that the submit is complete.
            in_parallel(lambda node: self._launch(request, handle, node, scripts[node]), others)
            self._launch(request, handle, first, scripts[first])
        except BaseException:
            with contextlib.suppress(NodestageError):
                self.release(handle)
            raise
        return handle

    def _launch(self, request: AllocationRequest, handle: Handle, node: str, script: str) -> None:
        state = self._state(node)
        while (holder := state.take_name(handle)) != handle:
            if (run := state.inspect(holder, [node])) and run.launcher_alive:
                raise NodestageError(
                    f"{node} is still in a run of this job that began on {holder.nodes[0]}. "
                    "Wait for it, or stop it: `nodestage cancel JOB`."
                )
            self._release_on(holder, node)
        state.create_mailboxes(handle, request, [node])
        folder = state.folder(handle)
        state.channel.call(remote_helper.put, f"{folder}/start.sh", script.encode())
        state.channel.call(remote_helper.launch, folder=folder, command=["sh", "start.sh"])

    def status(self, handle: Handle, *, fresh: bool = False) -> Status:
        poller = self._pollers.setdefault(handle.run, _HostPoller(handle))
        runs = poller.poll({node: self._state(node) for node in handle.nodes}, fresh)
        first = runs[handle.nodes[0]]
        if first and first.is_being_submitted(self._timing):
            return Status({}, dict.fromkeys(handle.nodes, "another run is starting this job"))
        gone, waiting, waited_s = {}, {}, poller.since_start.elapsed_s
        for node, run in runs.items():
            if run is None:
                gone[node] = "its allocation was released"
            elif run.agents[node].has_exited:
                gone[node] = run.agents[node].exit_message()
            elif not run.launcher_alive:
                gone[node] = (run.log or "").strip() or "it was killed, or the host restarted"
            elif run.agents[node].is_late(waited_s, self._spec.start_timeout, self._timing):
                gone[node] = "its agent did not start in time. Raise `cluster.start_timeout`"
            elif not run.agents[node].has_started:
                waiting[node] = run.agents[node].start_note
        if first is None:
            return Status(gone, waiting, ending=Ending.CANCELLED, why="The job was cancelled.")
        exits = exit_records({node: run.agents[node] for node, run in runs.items() if run})
        return Status(gone, waiting, exits=exits)

    def _release_on(self, handle: Handle, node: str) -> None:
        state = self._state(node)
        state.end_agents(handle, [node])
        runs = [handle.run_on(node), handle.run]
        state.channel.call(remote_helper.end_launch, folder=state.folder(handle), runs=runs)
        state.give_up_name(handle)

    def release(self, handle: Handle) -> None:
        def try_release(node: str) -> TransientError | None:
            try:
                self._release_on(handle, node)
            except TransientError as error:
                return error
            return None

        failures = list(filter(None, in_parallel(try_release, handle.nodes)))
        self._pollers.pop(handle.run, None)
        if failures:
            raise failures[0]

    def list(self) -> builtins.list[Handle]:
        """List the first host's allocations, and any left on the others that can be reached."""

        def on(node: Node) -> builtins.list[Handle]:
            if node == self.layout.nodes[0]:
                with self._reaching(node.name) as state:
                    return state.handles()
            down = Deadline(self._timing.host_down_s)
            try:
                return self._state(node.name).handles()
            except TransientError:
                self._failing.setdefault(node.name, down)
                return []

        found = in_parallel(on, self.layout.nodes, _LOGINS_AT_ONCE)
        return sorted({handle for each in found for handle in each}, key=lambda h: h.run)


class _HostPoller:
    """Inspects a run's folder on every host. A slow host does not delay the others' answers."""

    def __init__(self, handle: Handle) -> None:
        self.since_start = Deadline()
        self._handle = handle
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(len(handle.nodes), thread_name_prefix="poll")
        self._pending: dict[str, Future[RunFolder | None]] = {}
        self._latest: dict[str, RunFolder | None] = {}
        self._interval = Interval(_POLL_S)

    def poll(self, states: dict[str, HostState], fresh: bool) -> dict[str, RunFolder | None]:
        """Return each host's latest answer. Only a host's first answer is waited for in full."""
        with self._lock:
            if self._interval.due() or fresh:
                for node in states.keys() - self._pending.keys():
                    inspect = states[node].inspect
                    self._pending[node] = self._pool.submit(inspect, self._handle, [node])
                wait(self._pending.values(), 2 if fresh else 0.1)
            for node, answer in list(self._pending.items()):
                if answer.done() or node not in self._latest:
                    del self._pending[node]
                    with contextlib.suppress(*([TransientError] if node in self._latest else [])):
                        self._latest[node] = answer.result()
            if unknown := states.keys() - self._latest.keys():
                raise TransientError(f"There is no word from {', '.join(sorted(unknown))}.")
            return {node: self._latest[node] for node in states}
