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
import time

from nodestage.clusters import shell
from nodestage.clusters.base import PLANNED, AllocationRequest, ClusterLayout, Handle, Status
from nodestage.clusters.remote import RemoteCluster
from nodestage.clusters.slurm import script
from nodestage.clusters.slurm.commands import SlurmCommands
from nodestage.clusters.slurm.queue import JobState, SlurmJob
from nodestage.clusters.slurm.watch import SlurmWatch
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.answers import LaunchRecord, RunFolder
from nodestage.clusters.transport.channel import BOOTSTRAP, Channel, Pipe, ProcessPipe
from nodestage.clusters.transport.host_state import HostState
from nodestage.clusters.transport.openssh import ssh_pipe
from nodestage.errors import JobError, NodestageError, TransientError
from nodestage.protocol.codec import encode
from nodestage.protocol.job import Node
from nodestage.spec import Job
from nodestage.stores.variables import is_store_variable
from nodestage.system.redaction import is_secret_name, named_secrets

_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# The pauses before each `squeue`, while a job whose agents have exited ends by itself.
_ENDING_PAUSES_S = (0.3, 1.0, 2.0)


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
        channel = self._channel(spec.login or "this host")
        self._state = HostState(channel, spec.shared, "slurm", self._timing)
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
        )

    @property
    def place(self) -> str:
        return f"slurm:{self._state.identity}"

    def _connect(self, host: str) -> Pipe:
        if self._spec.login:
            return ssh_pipe(host, self._spec.ssh_options, None, self._timing)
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
            self._launch(state.folder(handle), text)
        except BaseException:
            with contextlib.suppress(NodestageError):
                self.release(handle)  # by name, in case only sbatch's answer was lost
            raise
        return handle

    def _launch(self, folder: str, text: str) -> None:
        channel = self._state.channel
        channel.call(remote_helper.put, f"{folder}/start.sh", text.encode())
        if self._present_job:
            launch = encode(LaunchRecord(self._present_job, borrowed=True))
            channel.call(remote_helper.launch, folder, ["bash", "start.sh"], launch)
        else:
            launch = encode(LaunchRecord(self._slurm.sbatch(folder)))
            channel.call(remote_helper.put, f"{folder}/launch.json", json.dumps(launch).encode())

    def _find_job(self, handle: Handle, launch: LaunchRecord | None) -> SlurmJob | None:
        name = None if launch and launch.borrowed else script.job_name(handle)
        return self._slurm.squeue(launch.job if launch else None, name)

    def status(self, handle: Handle, *, fresh: bool = False) -> Status:
        with self._watching:
            if not (watch := self._watches.get(handle.run)):
                find_job = functools.partial(self._find_job, handle)
                watch = self._watches[handle.run] = SlurmWatch(
                    self._spec, handle, self._state, find_job
                )
            return watch.status(fresh)

    def release(self, handle: Handle) -> None:
        """End the agents, and then the job: after `scancel` nothing can clean up on the nodes."""
        state = self._state
        state.end_agents(handle, handle.nodes)
        run = state.inspect(handle, handle.nodes)
        self._watches.pop(handle.run, None)
        if run is None:
            return
        if run.launch and run.launch.borrowed:
            state.channel.call(remote_helper.end_launch, state.folder(handle), runs=[])
        else:
            self._end_job(handle, run)
        state.give_up_name(handle)

    def _end_job(self, handle: Handle, run: RunFolder) -> None:
        """Cancel the job. One that is ending anyway gets a moment, so Slurm records no cancel."""
        ending = all(agent.has_exited for agent in run.agents.values())
        for pause_s in _ENDING_PAUSES_S if ending else (0.0,):
            time.sleep(pause_s)
            job = self._find_job(handle, run.launch)
            if not job or job.state not in (JobState.RUNNING, JobState.SUSPENDED, JobState.QUEUED):
                return
        assert job is not None
        self._slurm.scancel(job.id)

    def list(self) -> builtins.list[Handle]:
        return self._state.handles()
