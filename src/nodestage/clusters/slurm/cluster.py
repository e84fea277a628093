"""Submitting to Slurm, from a login host or through ssh to one, or using the present allocation."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import json
import os
import re
import sys
import threading
import time
from collections.abc import Sequence

from nodestage.clusters import shell
from nodestage.clusters.base import PLANNED, ClusterLayout, Handle, Request, Status
from nodestage.clusters.remote import RemoteCluster
from nodestage.clusters.slurm import queue, script
from nodestage.clusters.slurm.status import status_of
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.channel import BOOTSTRAP, Channel, Pipe, ProcessPipe
from nodestage.clusters.transport.host_state import HostState, is_beating
from nodestage.clusters.transport.openssh import ssh_pipe
from nodestage.errors import JobError, NodestageError, TransientError
from nodestage.protocol.codec import Json
from nodestage.protocol.job import Node
from nodestage.spec import Job
from nodestage.stores.variables import is_store_variable
from nodestage.system.redaction import is_secret_name, named_secrets

_LOOK_EVERY_S = 0.3
_SQUEUE_LEAST_S, _SQUEUE_MOST_S = 2.0, 30.0
_COMPLETING_S = 60.0
_BUSY = re.compile(
    r"Socket timed out|Unable to contact|temporarily|Zero Bytes|standby"
    r"|[Cc]onnect(ion)? (failure|refused)"
)
_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_FILTERS = ("PARTITION", "ACCOUNT", "QOS", "USERS", "NAMES", "LICENSES")


@dataclasses.dataclass
class _QueuePoller:
    """What was last learnt of one allocation. Its folder is cheap to ask; the controller is not."""

    began: float = dataclasses.field(default_factory=time.monotonic)
    status: Status | None = None
    looked_at: float = 0.0
    job: queue.Queued | None = None
    asked_at: float = 0.0
    answered_at: float = 0.0
    queued_at: float = dataclasses.field(default_factory=time.monotonic)
    signs: object = None


def _present_job() -> str | None:
    """An array's last task has the whole array's id."""
    task = [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    return "_".join(task) if all(task) else os.environ.get("SLURM_JOB_ID")


def _secret_variables(job: Job) -> set[str]:
    """The stores' own, and those from which the job file took a secret."""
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
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._spec = spec = job.cluster
        self._secret_variables = _secret_variables(job)
        self._watches: dict[str, _QueuePoller] = {}
        self._watching = threading.Lock()
        self._site = HostState(self._channel(spec.login or "this host"), spec.shared, "slurm")
        inside = spec.use_allocation and not spec.login
        self._present_job = _present_job() if inside else None
        self._grants = self._read_grants(self._present_job) if self._present_job else []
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
        return f"slurm:{self._site.identity}"

    def _connect(self, host: str) -> Pipe:
        if self._spec.login:
            return ssh_pipe(host, self._spec.ssh_options, None)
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
        return self._site.mailbox(handle, node)

    def _slurm(self, command: Sequence[str], unset: Sequence[str] = (), cwd: str = "/") -> str:
        cleared = ["env", *(word for name in unset for word in ("-u", name)), *command]
        done = self._site.channel.call(remote_helper.run, command=cleared, timeout_s=120, cwd=cwd)
        said = done["err"].strip()
        if done["code"] == 0 or "Invalid job id" in said:
            return str(done["out"])
        if done["code"] == 127:
            raise NodestageError(
                f"{self._spec.login or 'This host'} has no {command[0]} on its PATH. "
                "Run this on a login host, or name one in `cluster.login`."
            )
        if _BUSY.search(said) or command[0] == "squeue":  # a question cannot be wrong
            raise TransientError(f"Slurm's controller does not answer: {said}")
        remedy = "`nodestage plan` shows what was asked for."
        if re.search("gres|generic resource|configuration is not available", said, re.IGNORECASE):
            remedy += " Where Slurm does not manage the GPUs, set `cluster.gres: none`."
        raise NodestageError(f"{command[0]} failed: {said}\n{remedy}")

    def _read_grants(self, job_id: str) -> builtins.list[queue.Grant]:
        shown = self._slurm(["scontrol", "-d", "show", "job", job_id])
        if not re.search(r"JobState=(RUNNING|CONFIGURING)", shown):
            raise NodestageError(
                f"SLURM_JOB_ID names job {job_id}, which is not running. Unset it to submit anew."
            )
        return queue.read_grants(shown)

    def _present_ranks(self) -> dict[str, int]:
        """By default all its nodes, with a rank for each GPU."""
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

    def _script(self, request: Request, handle: Handle) -> str:
        if self._present_job:
            return script.steps_script(self._spec, request, handle, self._grants)
        return script.batch_script(self._spec, request, handle)

    def render(self, request: Request) -> str:
        return self._script(request, request.handle(PLANNED))

    def submit(self, request: Request) -> Handle:
        handle, site = request.handle(), self._site
        text = self._script(request, handle)
        site.install(request.bundle)
        if (holder := site.take_name(handle)) != handle:
            return holder
        try:
            site.create_mailboxes(handle, request, handle.nodes)
            self._launch(site.folder(handle), text)
        except BaseException:
            with contextlib.suppress(NodestageError):
                self.release(handle)  # by name, in case only sbatch's answer was lost
            raise
        return handle

    def _launch(self, folder: str, text: str) -> None:
        channel = self._site.channel
        channel.call(remote_helper.put, text.encode(), path=f"{folder}/start.sh")
        if self._present_job:
            command = ["bash", "start.sh"]
            notes = {"job": self._present_job, "borrowed": True}
            channel.call(remote_helper.launch, folder=folder, command=command, notes=notes)
            return
        # sbatch's variables would beat the script's directives.
        keys = [key for key in script.SITE_KEYS if getattr(self._spec, key)]
        keys += ["job_name", "output", "error", "export", "requeue", "wait", "gres"]
        unset = [f"SBATCH_{key.upper()}" for key in keys + ["timelimit"] * bool(self._spec.time)]
        answer = self._slurm(["sbatch", "--parsable", "start.sh"], unset, cwd=folder)
        if not (found := re.search(r"(?m)^(\d+)(;.*)?$", answer)):
            raise NodestageError(f"sbatch named no job ({answer!r}). Check `cluster.sbatch_args`.")
        record = {"job": found[1], "borrowed": False}
        channel.call(remote_helper.put, json.dumps(record).encode(), path=f"{folder}/launch.json")

    def _ask_queue(self, handle: Handle, launch: Json | None) -> queue.Queued | None:
        name = None if launch and launch["borrowed"] else script.job_name(handle)
        which = f"--jobs={launch['job']}" if launch else f"--name={name}"
        command = ["squeue", "-h", "--all", "--states=all", which, "-o", queue.SQUEUE_FORMAT]
        return queue.read_squeue(self._slurm(command, [f"SQUEUE_{f}" for f in _FILTERS]), name)

    def _ask_until_settled(self, handle: Handle, launch: Json | None) -> queue.Queued | None:
        """COMPLETING hides how a job ended."""
        deadline = time.monotonic() + _COMPLETING_S
        while (job := self._ask_queue(handle, launch)) and job.state == "COMPLETING":
            if time.monotonic() > deadline:
                break
            time.sleep(_SQUEUE_LEAST_S)
        return job

    def status(self, handle: Handle, *, fresh: bool = False) -> Status:
        with self._watching:
            watch = self._watches.setdefault(handle.run, _QueuePoller())
            if fresh or not watch.status or time.monotonic() - watch.looked_at > _LOOK_EVERY_S:
                watch.status = self._refresh(handle, watch, fresh)
                watch.looked_at = time.monotonic()
            return watch.status

    def _refresh(self, handle: Handle, watch: _QueuePoller, fresh: bool) -> Status:
        """The queue is asked when the folder shows a change, and otherwise ever more rarely."""
        seen, now = self._site.look(handle, handle.nodes), time.monotonic()
        if seen:
            nodes = seen["nodes"].values()
            ended = [
                bool(node["exit"] or node["journal_bytes"]) and not is_beating(node)
                for node in nodes
            ]
            signs = (seen["launch"], seen["log"] is None, any(ended))
            pause_s = min(max((now - watch.began) / 3, _SQUEUE_LEAST_S), _SQUEUE_MOST_S)
            if watch.job and watch.job.state in queue.QUEUED and seen["log"] is not None:
                pause_s = _SQUEUE_LEAST_S
            if fresh or signs != watch.signs or now - watch.asked_at > pause_s:
                ask = self._ask_until_settled if fresh else self._ask_queue
                watch.signs, watch.asked_at = signs, now  # first, so that a failure brings a pause
                with contextlib.suppress(*([TransientError] if watch.answered_at else [])):
                    watch.job, watch.answered_at = ask(handle, seen["launch"]), now
            if not watch.answered_at:
                raise TransientError("Slurm's controller has not answered yet.")
        job = watch.job
        if job and job.state in queue.QUEUED:
            watch.queued_at = now
        if job and job.left_s is not None:
            job = dataclasses.replace(job, left_s=job.left_s - (now - watch.answered_at))
        return status_of(self._spec, handle, seen, job, now - watch.queued_at)

    def release(self, handle: Handle) -> None:
        """After `scancel` nothing can run on the nodes, so the agents clean up and end first."""
        site = self._site
        site.dismiss(handle, handle.nodes)
        seen = site.look(handle, handle.nodes)
        self._watches.pop(handle.run, None)
        if seen is None:
            return
        if (launch := seen["launch"]) and launch["borrowed"]:
            site.channel.call(remote_helper.end_launch, folder=site.folder(handle), runs=[])
        else:
            self._end_job(handle, launch, all(node["exit"] for node in seen["nodes"].values()))
        site.give_up_name(handle)

    def _end_job(self, handle: Handle, launch: Json | None, ending: bool) -> None:
        """A job that is ending by itself gets a moment, so that Slurm records no cancel."""
        for pause_s in (0.3, 1.0, 2.0) if ending else (0.0,):
            time.sleep(pause_s)
            job = self._ask_queue(handle, launch)
            if job is None or job.state not in ("RUNNING", "SUSPENDED", *queue.QUEUED):
                return
        assert job is not None
        self._slurm(["scancel", job.id], [f"SCANCEL_{f}" for f in ("PARTITION", "STATE", "NAME")])

    def list(self) -> builtins.list[Handle]:
        return self._site.handles()
