"""Hosts reached by ssh. Each agent is detached from the connection that started it."""

from __future__ import annotations

import builtins
import contextlib
import shlex
import threading
import time
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from nodestage.clusters import shell
from nodestage.clusters.base import PLANNED, ClusterLayout, Handle, Request, Status
from nodestage.clusters.remote import RemoteCluster
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.channel import Channel, Pipe
from nodestage.clusters.transport.host_state import (
    SUBMITTING_S,
    HostState,
    exit_records,
    last_words,
)
from nodestage.clusters.transport.openssh import ssh_command, ssh_pipe
from nodestage.errors import NodeLost, NodestageError, TransientError
from nodestage.protocol.codec import Json
from nodestage.protocol.endings import Ending
from nodestage.protocol.job import Node
from nodestage.spec import Job
from nodestage.system.parallel import in_parallel

_LOOK_EVERY_S = 0.3
# sshd drops some of more than ten logins at once, which a jump host would see.
_LOGINS_AT_ONCE = 8
# A host that has been out of reach for this long is down, and not worth more retries.
_DOWN_S = 25.0


class SshCluster(RemoteCluster):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._spec = spec = job.cluster
        scratch = spec.scratch or shell.DEFAULT_SCRATCH
        nodes = [Node(name, n, scratch, n) for name, n in spec.ranks_by_node().items()]
        self.layout = ClusterLayout(
            nodes, spec.python or "python3", gpus=spec.gpus is not False, expand_scratch=True
        )
        self._sites: dict[str, HostState] = {}
        self._watches: dict[str, _HostPoller] = {}
        self._failing_since: dict[str, float] = {}

    @property
    def place(self) -> str:
        """The first host holds the allocations' names."""
        first = self.layout.nodes[0].name
        return f"ssh:{first}:{self._site(first).identity}"

    def _connect(self, host: str) -> Pipe:
        spec = self._spec
        return ssh_pipe(host, spec.ssh_options, None if spec.image else spec.python)

    def _site(self, host: str) -> HostState:
        """Scoped by host, since hosts often share a home."""
        return self._sites.setdefault(host, HostState(self._channel(host), None, f"ssh-{host}"))

    @contextlib.contextmanager
    def _reaching(self, host: str) -> Generator[HostState]:
        since = self._failing_since.pop(host, time.monotonic())
        try:
            yield self._site(host)
        except TransientError as error:
            if time.monotonic() - since > _DOWN_S:
                raise NodeLost(f"{host} did not start: {error} Check that it is up.") from None
            self._failing_since[host] = since
            raise

    def _mailbox(self, handle: Handle, node: str) -> tuple[Channel, str]:
        return self._site(node).mailbox(handle, node)

    def _script(self, request: Request, handle: Handle, node: str) -> str:
        lines = [
            *shell.preamble(self._spec, request),
            f"node={shlex.quote(node)} id={handle.run_on(node)}",
            "(",
            *shell.start_agent(self._spec, request),
            ') >"$run/nodes/$node/agent.log" 2>&1',
            'echo $? >"$run/nodes/$node/exit"',
        ]
        return "\n".join(lines) + "\n"

    def render(self, request: Request) -> str:
        handle = request.handle(PLANNED)
        return "\n".join(
            f"# {shlex.join(ssh_command(node, self._spec.ssh_options))}\n"
            "# Detached, as start.sh in the run's folder:\n" + self._script(request, handle, node)
            for node in handle.nodes
        )

    def submit(self, request: Request) -> Handle:
        handle = request.handle()
        first, *others = handle.nodes
        scripts = {node: self._script(request, handle, node) for node in handle.nodes}

        def install(node: str) -> None:
            with self._reaching(node) as site:
                site.install(request.bundle)

        in_parallel(install, handle.nodes, _LOGINS_AT_ONCE)
        if (holder := self._site(first).take_name(handle)) != handle:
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

    def _launch(self, request: Request, handle: Handle, node: str, script: str) -> None:
        site = self._site(node)
        while (holder := site.take_name(handle)) != handle:
            if (seen := site.look(holder, [node])) and seen["launcher_lives"]:
                raise NodestageError(
                    f"{node} is still in a run of this job that began on {holder.nodes[0]}. "
                    "Wait for it, or stop it: `nodestage cancel JOB`."
                )
            self._release_on(holder, node)
        site.create_mailboxes(handle, request, [node])
        folder = site.folder(handle)
        site.channel.call(remote_helper.put, script.encode(), path=f"{folder}/start.sh")
        site.channel.call(remote_helper.launch, folder=folder, command=["sh", "start.sh"])

    def status(self, handle: Handle, *, fresh: bool = False) -> Status:
        watch = self._watches.setdefault(handle.run, _HostPoller(handle))
        seen = watch.look({node: self._site(node) for node in handle.nodes}, fresh)
        first = seen[handle.nodes[0]]
        if first and not first["launch"] and first["age_s"] < SUBMITTING_S:
            return Status({}, dict.fromkeys(handle.nodes, "another run is starting this job"))
        gone, waiting = {}, {}
        for node, found in seen.items():
            if found is None:
                gone[node] = "its allocation was released"
            elif found["nodes"][node]["exit"]:
                gone[node] = last_words(found["nodes"][node])
            elif not found["launcher_lives"]:
                gone[node] = (found["log"] or "").strip() or "it was killed, or the host restarted"
            elif found["nodes"][node]["journal_bytes"] is None:
                if time.monotonic() - watch.began < self._spec.start_timeout:
                    waiting[node] = "starting the agent"
                else:
                    gone[node] = "its agent did not start in time. Raise `cluster.start_timeout`"
        if first is None:
            return Status(gone, waiting, ending=Ending.CANCELLED, why="The job was cancelled.")
        exits = exit_records({node: found["nodes"][node] for node, found in seen.items() if found})
        return Status(gone, waiting, exits=exits)

    def _release_on(self, handle: Handle, node: str) -> None:
        site = self._site(node)
        site.dismiss(handle, [node])
        runs = [handle.run_on(node), handle.run]
        site.channel.call(remote_helper.end_launch, folder=site.folder(handle), runs=runs)
        site.give_up_name(handle)

    def release(self, handle: Handle) -> None:
        def attempt(node: str) -> TransientError | None:
            try:
                self._release_on(handle, node)
            except TransientError as error:
                return error
            return None

        failures = list(filter(None, in_parallel(attempt, handle.nodes)))
        self._watches.pop(handle.run, None)
        if failures:
            raise failures[0]

    def list(self) -> builtins.list[Handle]:
        """What the first host knows of, and what any other that can be reached has left over."""

        def on(node: Node) -> builtins.list[Handle]:
            if node == self.layout.nodes[0]:
                with self._reaching(node.name) as site:
                    return site.handles()
            began = time.monotonic()
            try:
                return self._site(node.name).handles()
            except TransientError:
                self._failing_since.setdefault(node.name, began)
                return []

        found = in_parallel(on, self.layout.nodes, _LOGINS_AT_ONCE)
        return sorted({handle for each in found for handle in each}, key=lambda h: h.run)


class _HostPoller:
    """The last look at each host. One that is slow to answer does not hold up news of the rest."""

    def __init__(self, handle: Handle) -> None:
        self.began = time.monotonic()
        self._handle = handle
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(len(handle.nodes), thread_name_prefix="look")
        self._looks: dict[str, Future[Json | None]] = {}
        self._seen: dict[str, Json | None] = {}
        self._asked_at = 0.0

    def look(self, sites: dict[str, HostState], fresh: bool) -> dict[str, Json | None]:
        with self._lock:
            if fresh or time.monotonic() - self._asked_at > _LOOK_EVERY_S:
                self._asked_at = time.monotonic()
                for node in sites.keys() - self._looks.keys():
                    self._looks[node] = self._pool.submit(sites[node].look, self._handle, [node])
                wait(self._looks.values(), 2 if fresh else 0.1)
            for node, look in list(self._looks.items()):
                if look.done() or node not in self._seen:
                    del self._looks[node]
                    with contextlib.suppress(*([TransientError] if node in self._seen else [])):
                        self._seen[node] = look.result()
            if unknown := sites.keys() - self._seen.keys():
                raise TransientError(f"There is no word from {', '.join(sorted(unknown))}.")
            return {node: self._seen[node] for node in sites}
