"""Running Slurm's commands on the login host, and turning their failures into our errors.

The commands exit with 1 whatever went wrong, so their messages have to tell the causes apart.
"""

from __future__ import annotations

import functools
import re
import shutil
from collections.abc import Sequence

from nodestage.clusters.slurm import queue
from nodestage.clusters.slurm.settings import SBATCH_KEYS, option_of
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.answers import NO_SUCH_COMMAND, CommandResult
from nodestage.clusters.transport.channel import Channel
from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.codec import decode
from nodestage.spec.cluster import Cluster
from nodestage.stores.variables import is_store_variable
from nodestage.system.redaction import is_secret_name

_BUSY = re.compile(
    r"Socket timed out|Unable to contact|temporarily|Zero Bytes|standby"
    r"|[Cc]onnect(ion)? (failure|refused)"
)
_GRES = re.compile(
    "Invalid (generic resource|Trackable)|configuration is not available", re.IGNORECASE
)
# A user's variables that would hide our job, or its nodes, from these commands.
_FILTERS = {
    "squeue": ("PARTITION", "ACCOUNT", "QOS", "USERS", "NAMES", "LICENSES"),
    "scancel": ("PARTITION", "STATE", "NAME", "ACCOUNT", "QOS", "WCKEY", "INTERACTIVE"),
    "sinfo": ("PARTITION", "ALL"),
}


class SlurmRefused(NodestageError):
    """Slurm understood the request, and turned it down."""


class SlurmMissing(NodestageError):
    """The command was not found, so Slurm has heard nothing."""


class SlurmCommands:
    """Runs `sbatch`, `squeue`, `sinfo`, `scancel` and `scontrol` through a channel."""

    def __init__(self, spec: Cluster, channel: Channel) -> None:
        self._spec = spec
        self._channel = channel

    def sbatch(self, spec: Cluster, folder: str, hosts: Sequence[str]) -> tuple[str, str | None]:
        """Submit the folder's `start.sh`, to run on these hosts and on any more that it needs.

        Returns the job's id and, if it was given a choice, its cluster.
        """
        # sbatch's variables would override the script's directives.
        keys = [key for key in SBATCH_KEYS if getattr(spec, key)]
        keys += ["job_name", "output", "error", "export", "requeue", "wait", "gres"]
        unset = [f"SBATCH_{key.upper()}" for key in keys + ["timelimit"] * bool(spec.time)]
        if option_of(spec, "clusters", "M"):
            unset += ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"]
        command = ["sbatch", "--parsable", *_option("nodelist", ",".join(hosts)), "start.sh"]
        answer = self._run(command, unset, cwd=folder)
        if not (found := re.search(r"(?m)^(\d+)(?:;(\S+))?$", answer)):
            raise NodestageError(f"sbatch named no job ({answer!r}). Check `cluster.sbatch_args`.")
        return found[1], found[2]

    def squeue(
        self, job_id: str | None, cluster: str | None, name: str | None
    ) -> queue.SlurmJob | None:
        """Find the job that has this id and this name. Either may be left out."""
        which = f"--jobs={job_id}" if job_id else f"--name={name}"
        command = ["squeue", *_option("clusters", cluster), "-h", "--all", "--states=all", which]
        return queue.read_squeue(self._run([*command, "-o", queue.SQUEUE_FORMAT]), name)

    def scancel(
        self, job_id: str, cluster: str | None, name: str, only_pending: bool = False
    ) -> None:
        # Each of several clusters may have a job of this id.
        filters = _option("name", name if "," in (cluster or "") or cluster == "all" else None)
        filters += _option("state", "PENDING" if only_pending else None)
        self._run(["scancel", *_option("clusters", cluster), *filters, job_id])

    def clear_nodelist(self, job_id: str, cluster: str | None) -> None:
        update = ["update", f"JobId={job_id}", "ReqNodeList="]
        self._run(["scontrol", *_option("clusters", cluster), *update])

    def partitions(self, names: Sequence[str], cluster: str | None) -> dict[str, queue.Partition]:
        command = ["sinfo", *_option("clusters", cluster), "-h", f"--partition={','.join(names)}"]
        return queue.read_partitions(self._run([*command, "-o", queue.PARTITIONS_FORMAT]))

    def working_nodes(self, spec: Cluster, hosts: Sequence[str]) -> set[str]:
        """Return those of the hosts that are in the job's partition, and not out of service."""
        partition = option_of(spec, "partition", "p") or spec.partition
        command = ["sinfo", *_option("clusters", option_of(spec, "clusters", "M")), "-h", "--Node"]
        command += [*_option("partition", partition), f"--nodes={','.join(hosts)}"]
        return queue.read_working_nodes(self._run([*command, "-o", queue.NODES_FORMAT]))

    def grants(self, job_id: str) -> list[queue.Grant]:
        """List the nodes of the job that this process runs in."""
        shown = self._run(["scontrol", "-d", "show", "job", job_id])
        if not queue.is_running(shown):
            raise NodestageError(
                f"SLURM_JOB_ID names job {job_id}, which is not running. Unset it to submit anew."
            )
        return queue.read_grants(shown)

    @functools.cached_property
    def _login_variables(self) -> dict[str, str]:
        """Return a login shell's variables, which neither ssh nor a service gives a command.

        If its profile leaves sbatch off the PATH, the `setup` lines may load a module that has it.
        """
        if not self._spec.login and shutil.which("sbatch"):
            return {}
        setup = ["if ! command -v sbatch; then :", *self._spec.setup, "fi"]
        lines = ["cd", *setup, r"printf '\0\0'", "command env -0"]
        printed = self._call(["bash", "-lc", "\n".join(lines)], "/", {}).out.partition("\0\0")[2]
        found = dict(pair.partition("=")[::2] for pair in printed.split("\0")[:-1])
        # sbatch hands its environment to the job, and Slurm stores that.
        return {
            name: value
            for name, value in found.items()
            if name.startswith("SLURM_") or not (is_store_variable(name) or is_secret_name(name))
        }

    def _call(self, command: list[str], cwd: str, env: dict[str, str]) -> CommandResult:
        limit_s = self._spec.timing.command_s
        return decode(
            CommandResult, self._channel.call(remote_helper.run, command, limit_s, cwd, env)
        )

    def _run(self, command: Sequence[str], unset: Sequence[str] = (), cwd: str = "/") -> str:
        """Run a command without the variables in `unset`, and return its output."""
        program = command[0]
        unset = [*unset, *(f"{program.upper()}_{name}" for name in _FILTERS.get(program, ()))]
        cleared = ["env", *(word for name in unset for word in ("-u", name)), *command]
        done = self._call(cleared, cwd, self._login_variables)
        if done.code == 0 or "Invalid job id" in done.err:
            return done.out
        raise self._explain(program, done)

    def _explain(self, program: str, done: CommandResult) -> NodestageError:
        said = done.err.strip()
        if done.code == NO_SUCH_COMMAND:
            return SlurmMissing(
                f"{self._spec.login or 'This host'} has no {program} on its PATH, even in a login "
                "shell. Load Slurm's module in `cluster.setup`, or name a login host in "
                "`cluster.login`."
            )
        if _BUSY.search(said) or program == "squeue":  # no job file makes squeue fail
            return TransientError(f"Slurm's controller does not answer: {said}")
        remedy = "`nodestage plan` shows what was asked for."
        if _GRES.search(said):
            remedy += " Where Slurm does not manage the GPUs, set `cluster.gres: none`."
        return SlurmRefused(f"{program} failed: {said}\n{remedy}")


def _option(name: str, value: str | None) -> list[str]:
    return [f"--{name}={value}"] if value else []
