"""Running Slurm's commands on the login host, and turning their failures into our errors.

The commands exit with 1 whatever went wrong, so their messages have to tell the causes apart.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from nodestage.clusters.slurm import queue
from nodestage.clusters.slurm.script import SBATCH_KEYS
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.answers import NO_SUCH_COMMAND, CommandResult
from nodestage.clusters.transport.channel import Channel
from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.codec import decode
from nodestage.spec.cluster import Cluster

_BUSY = re.compile(
    r"Socket timed out|Unable to contact|temporarily|Zero Bytes|standby"
    r"|[Cc]onnect(ion)? (failure|refused)"
)
_GRES = re.compile("gres|generic resource|configuration is not available", re.IGNORECASE)
# A user's variables that would hide our job from these commands.
_SQUEUE_FILTERS = ("PARTITION", "ACCOUNT", "QOS", "USERS", "NAMES", "LICENSES")
_SCANCEL_FILTERS = ("PARTITION", "STATE", "NAME")


class SlurmCommands:
    """Runs `sbatch`, `squeue`, `scancel` and `scontrol` through a channel."""

    def __init__(self, spec: Cluster, channel: Channel) -> None:
        self._spec = spec
        self._channel = channel

    def sbatch(self, folder: str) -> str:
        """Submit the folder's `start.sh`, and return the job's id."""
        # sbatch's variables would override the script's directives.
        keys = [key for key in SBATCH_KEYS if getattr(self._spec, key)]
        keys += ["job_name", "output", "error", "export", "requeue", "wait", "gres"]
        unset = [f"SBATCH_{key.upper()}" for key in keys + ["timelimit"] * bool(self._spec.time)]
        answer = self._run(["sbatch", "--parsable", "start.sh"], unset, cwd=folder)
        if not (found := re.search(r"(?m)^(\d+)(;.*)?$", answer)):
            raise NodestageError(f"sbatch named no job ({answer!r}). Check `cluster.sbatch_args`.")
        return found[1]

    def squeue(self, job_id: str | None, name: str | None) -> queue.SlurmJob | None:
        """Find the job that has this id and this name. Either may be left out."""
        which = f"--jobs={job_id}" if job_id else f"--name={name}"
        command = ["squeue", "-h", "--all", "--states=all", which, "-o", queue.SQUEUE_FORMAT]
        return queue.read_squeue(self._run(command, [f"SQUEUE_{f}" for f in _SQUEUE_FILTERS]), name)

    def scancel(self, job_id: str) -> None:
        self._run(["scancel", job_id], [f"SCANCEL_{name}" for name in _SCANCEL_FILTERS])

    def grants(self, job_id: str) -> list[queue.Grant]:
        """List the nodes of the job that this process runs in."""
        shown = self._run(["scontrol", "-d", "show", "job", job_id])
        if not queue.is_running(shown):
            raise NodestageError(
                f"SLURM_JOB_ID names job {job_id}, which is not running. Unset it to submit anew."
            )
        return queue.read_grants(shown)

    def _run(self, command: Sequence[str], unset: Sequence[str] = (), cwd: str = "/") -> str:
        """Run a command without the variables in `unset`, and return its output."""
        cleared = ["env", *(word for name in unset for word in ("-u", name)), *command]
        answer = self._channel.call(remote_helper.run, cleared, self._spec.timing.command_s, cwd)
        done = decode(CommandResult, answer)
        if done.code == 0 or "Invalid job id" in done.err:
            return done.out
        raise self._explain(command[0], done)

    def _explain(self, program: str, done: CommandResult) -> NodestageError:
        said = done.err.strip()
        if done.code == NO_SUCH_COMMAND:
            return NodestageError(
                f"{self._spec.login or 'This host'} has no {program} on its PATH. "
                "Run this on a login host, or name one in `cluster.login`."
            )
        if _BUSY.search(said) or program == "squeue":  # no job file makes squeue fail
            return TransientError(f"Slurm's controller does not answer: {said}")
        remedy = "`nodestage plan` shows what was asked for."
        if _GRES.search(said):
            remedy += " Where Slurm does not manage the GPUs, set `cluster.gres: none`."
        return NodestageError(f"{program} failed: {said}\n{remedy}")
