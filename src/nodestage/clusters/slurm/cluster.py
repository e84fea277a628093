"""Submitting to Slurm, from a login host or through ssh to one, or using the present allocation."""

from __future__ import annotations

import builtins
import contextlib
import functools
import json
import os
import re
import sys
import threading
from collections.abc import Sequence

from nodestage.clusters import shell
from nodestage.clusters.base import PLANNED, AllocationRequest, ClusterLayout, Handle, Status
from nodestage.clusters.remote import RemoteCluster
from nodestage.clusters.slurm import script
from nodestage.clusters.slurm.commands import SlurmCommands, SlurmMissing
from nodestage.clusters.slurm.relay import RelayReader
from nodestage.clusters.slurm.settings import is_upkeep, option_of, settings_for
from nodestage.clusters.slurm.shared_state import SharedState
from nodestage.clusters.slurm.submission import Submission
from nodestage.clusters.slurm.warm_nodes import WarmNodes
from nodestage.clusters.slurm.watch import SlurmWatch
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.answers import LaunchRecord
from nodestage.clusters.transport.channel import BOOTSTRAP, Channel, Pipe, ProcessPipe
from nodestage.clusters.transport.openssh import ssh_pipe
from nodestage.errors import JobError, NodestageError, TransientError
from nodestage.protocol.codec import encode
from nodestage.protocol.job import Node, ResolvedJob
from nodestage.protocol.mailbox import Message
from nodestage.protocol.relay import HeldEvents
from nodestage.spec import Job
from nodestage.stores.variables import is_store_variable
from nodestage.system.redaction import is_secret_name, named_secrets

_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def _present_job() -> str | None:
    """The id of the Slurm job that this process runs in, if any."""
    # SLURM_JOB_ID of an array's last task is the whole array's.
    task = [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    return "_".join(task) if all(task) else os.environ.get("SLURM_JOB_ID")


def _secret_variables(job: Job) -> set[str]:
    """Name the variables to keep from Slurm: the stores', and those that gave the job a secret."""
    keys = job.model_dump(include={"datasets", "train", "output", "output_options"})
    text, secrets = json.dumps(keys), set(named_secrets(keys))
    return {
        name
        for name, value in os.environ.items()
        if is_store_variable(name)
        or value in secrets
        or (value and is_secret_name(name) and json.dumps(value)[1:-1] in text)
    }


class SlurmCluster(RemoteCluster):
    """Runs the agents as steps of one Slurm job, with their mailboxes on a shared disk."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.cluster.timing)
        self._spec = spec = job.cluster
        self._secret_variables = _secret_variables(job)
        self._watches: dict[str, SlurmWatch] = {}
        self._watching = threading.Lock()
        self._relays: dict[str, RelayReader] = {}
        channel = self._channel(spec.login or "this host")
        self._slurm = SlurmCommands(spec, channel)
        inside = spec.use_allocation and not spec.login
        self._present_job = _present_job() if inside else None
        self._grants = self._slurm.grants(self._present_job) if self._present_job else []
        ranks = self._present_ranks() if self._present_job else spec.ranks_by_node()
        scratch = spec.scratch or shell.DEFAULT_SCRATCH
        self.layout = ClusterLayout(
            [Node(name, n, scratch, n) for name, n in ranks.items()],
            spec.python or "python3",
            gpus=spec.gpus is not False,
            expand_scratch=True,
            scratch_lasts=bool(self._present_job) or not re.search(r"\$\{?SLURM_JOB_?ID", scratch),
            renewable=not self._present_job,
            shared_mailboxes=True,
        )
        self._state = SharedState(channel, spec.shared, "slurm", self._timing)
        self._warm = WarmNodes(self._state)

    @property
    def place(self) -> str:
        return f"slurm:{self._state.identity}"

    def _connect(self, host: str) -> Pipe:
        if (spec := self._spec).login:
            python = None if spec.image else spec.python
            return ssh_pipe(host, spec.ssh_options, python, self._timing)
        # sbatch hands its environment to the job, and Slurm stores that.
        dropped = ("PREFECT_",) if self._present_job else ("PREFECT_", "SLURM_", "SRUN_")
        env = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith(dropped) or name in self._secret_variables)
            or name in _SLURM_SETTINGS
        }
        return ProcessPipe(
            [sys.executable, "-I", "-c", BOOTSTRAP],
            env,
            lambda code, said: TransientError(f"A helper process ended with code {code}. {said}"),
        )

    def _mailbox(self, handle: Handle, node: str) -> tuple[Channel, str]:
        return self._state.mailbox(handle, node)

    def send(self, handle: Handle, node: str, message: Message) -> None:
        self._state.post(handle, node, message)

    def held(self, handle: Handle, node: str) -> HeldEvents | None:
        state = self._state
        if not state.is_relayed(handle, node):
            return None
        if not (relay := self._relays.get(handle.run)):
            new = RelayReader(functools.partial(state.read_relay, handle), state.timing(handle))
            relay = self._relays.setdefault(handle.run, new)  # another thread may have been first
        return relay.held(handle.nodes.index(node))

    def _present_ranks(self) -> dict[str, int]:
        """Choose nodes and ranks in the present job: by default all its nodes, and a rank a GPU."""
        spec, gpus = self._spec, {grant.node: grant.gpus for grant in self._grants}
        wanted = spec.nodes if "nodes" in spec.model_fields_set else len(gpus)
        given = dict.fromkeys(builtins.list(gpus)[:wanted]) if isinstance(wanted, int) else wanted
        if given.keys() - gpus.keys() or (isinstance(wanted, int) and wanted > len(gpus)):
            raise JobError(
                f"cluster.nodes: this is within Slurm job {self._present_job}, which has only "
                f"{', '.join(gpus)}. Change the nodes, or set `cluster.use_allocation: false`."
            )
        usual = {node: max(gpus[node], 1) if spec.gpus is not False else 1 for node in given}
        return {node: ranks or spec.ranks_per_node or usual[node] for node, ranks in given.items()}

    def _script(self, request: AllocationRequest, handle: Handle) -> str:
        if self._present_job:
            return script.steps_script(self._spec, request, handle, self._grants)
        return script.batch_script(self._spec, request, handle)

    def render(self, request: AllocationRequest) -> str:
        return self._script(request, request.handle(PLANNED))

    def submit(self, request: AllocationRequest) -> Handle:
        handle, state = request.handle(), self._state
        text = self._script(request, handle)
        state.install(request.bundle)
        if (holder := state.take_name(handle)) != handle:
            return holder
        try:
            state.create_mailboxes(handle, request, handle.nodes)
            self._launch(handle, request, text)
        except SlurmMissing:  # `release` would need squeue
            state.give_up_name(handle)
            raise
        except BaseException:
            with contextlib.suppress(NodestageError):
                self.release(handle)  # by name, in case only sbatch's answer was lost
            raise
        return handle

    def _launch(self, handle: Handle, request: AllocationRequest, text: str) -> None:
        channel, folder = self._state.channel, self._state.folder(handle)
        channel.call(remote_helper.put, f"{folder}/start.sh", text.encode())
        if self._present_job:
            launch = encode(LaunchRecord(self._present_job, borrowed=True))
            channel.call(remote_helper.launch, folder, ["bash", "start.sh"], launch)
        else:
            self._submission(handle).submit(is_upkeep(request), self._preferred(request))

    def _preferred(self, request: AllocationRequest) -> builtins.list[str]:
        """Choose the hosts to hold out for: the last allocation's, or those that were warmed."""
        spec = settings_for(self._spec, is_upkeep(request))
        chooses = isinstance(spec.nodes, int) and not option_of(spec, "nodelist", "w")
        if not (chooses and spec.warm_wait and self.layout.scratch_lasts):
            return []
        with contextlib.suppress(NodestageError):  # any nodes will do
            if hosts := request.warm or self._warm.recall(request.job):
                working = self._slurm.working_nodes(spec, hosts)
                return [host for host in hosts if host in working][: len(request.slots)]
        return []

    def note_cached(self, job: ResolvedJob, hosts: Sequence[str]) -> None:
        with contextlib.suppress(NodestageError):  # it would only have saved time
            self._warm.remember(job, hosts)

    def _submission(self, handle: Handle) -> Submission:
        return Submission(self._spec, self._slurm, self._state, handle)

    def status(self, handle: Handle, *, fresh: bool = False) -> Status:
        with self._watching:
            if not (watch := self._watches.get(handle.run)):
                timing = self._state.timing(handle)
                watch = self._watches[handle.run] = SlurmWatch(
                    self._spec, timing, handle, self._state, self._submission(handle)
                )
            return watch.status(fresh)

    def release(self, handle: Handle) -> None:
        """End the agents, and then the job: after `scancel` nothing can clean up on the nodes."""
        state = self._state
        state.end_agents(handle, handle.nodes)
        run = state.inspect(handle, handle.nodes)
        self._watches.pop(handle.run, None)
        self._relays.pop(handle.run, None)
        if run is None:
            return
        if run.launch and run.launch.borrowed:
            state.channel.call(remote_helper.end_launch, state.folder(handle), runs=[])
        else:
            self._submission(handle).end(run)
        state.give_up_name(handle)

    def list(self) -> builtins.list[Handle]:
        return self._state.handles()
