"""One allocation's Slurm job: submitting it, finding it again, changing it and ending it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time

from nodestage.clusters.base import Handle
from nodestage.clusters.slurm import script
from nodestage.clusters.slurm.commands import SlurmCommands, SlurmRefused
from nodestage.clusters.slurm.queue import JobState, Partition, SlurmJob
from nodestage.clusters.slurm.settings import UPKEEP_REMEDY, option_of, settings_for
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.answers import LaunchRecord, RunFolder
from nodestage.clusters.transport.host_state import HostState
from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.codec import encode
from nodestage.spec.cluster import Cluster

# The pauses before each `squeue`, while a job whose agents have exited ends by itself.
_ENDING_PAUSES_S = (0.3, 1.0, 2.0)


class Submission:
    def __init__(
        self, spec: Cluster, slurm: SlurmCommands, state: HostState, handle: Handle
    ) -> None:
        self._spec = spec
        self._slurm = slurm
        self._channel = state.channel
        self._folder = state.folder(handle)
        self._name = script.job_name(handle)

    def submit(self, upkeep: bool, preferred: list[str]) -> None:
        """Submit the folder's script, and ask for the preferred hosts if Slurm allows that."""
        try:
            spec = settings_for(self._spec, upkeep)
            job, cluster = self._slurm.sbatch(spec, self._folder, preferred)
        except SlurmRefused as error:
            if preferred:  # they may lack the constraint, or be in another partition
                return self.submit(upkeep, [])
            raise NodestageError(f"{error} {UPKEEP_REMEDY}" if upkeep else str(error)) from None
        self._record(LaunchRecord(job, cluster=cluster, upkeep=upkeep, preferred=preferred))

    def _record(self, launch: LaunchRecord) -> None:
        text = json.dumps(encode(launch))
        self._channel.call(remote_helper.put, f"{self._folder}/launch.json", text.encode())

    def stop_preferring(self, launch: LaunchRecord) -> None:
        """Let a pending job take any nodes. It keeps its place in the queue if the site allows."""
        assert launch.job
        try:
            self._slurm.clear_nodelist(launch.job, launch.cluster)
        except SlurmRefused:
            job = self.find(launch)
            if job and job.state_word == "PENDING":
                return self.replace(launch)
        self._record(dataclasses.replace(launch, preferred=[], replacing=False))

    def replace(self, launch: LaunchRecord) -> None:
        """Submit the job anew. Of several processes that follow it, only one does.

        It may be tried again until `sbatch` has been called, which may have worked with no answer.
        """
        assert launch.job
        if not self._channel.call(remote_helper.is_first, mark := f"{self._folder}/replaced"):
            return
        try:
            self._record(dataclasses.replace(launch, replacing=True))
            with contextlib.suppress(SlurmRefused):
                self._slurm.scancel(launch.job, launch.cluster, self._name, only_pending=True)
            job = self.find(launch)
        except TransientError:
            self._channel.call(remote_helper.remove, mark)
            raise
        if job and job.state is not JobState.CANCELLED:  # it has started just now
            return self._record(dataclasses.replace(launch, preferred=[], replacing=False))
        self.submit(launch.upkeep, [])

    def _cluster(self, launch: LaunchRecord | None) -> str | None:
        """Name the job's cluster or, if sbatch's answer was lost, all that it may be on."""
        if launch and (launch.cluster or launch.borrowed):
            return launch.cluster
        kinds = [launch.upkeep] if launch else [False, True]
        named = {option_of(settings_for(self._spec, kind), "clusters", "M") for kind in kinds}
        return ",".join(sorted(filter(None, named))) or None

    def find(self, launch: LaunchRecord | None) -> SlurmJob | None:
        name = None if launch and launch.borrowed else self._name
        return self._slurm.squeue(launch.job if launch else None, self._cluster(launch), name)

    def partitions(self, launch: LaunchRecord | None, names: list[str]) -> dict[str, Partition]:
        return self._slurm.partitions(names, self._cluster(launch))

    def end(self, run: RunFolder) -> None:
        """Cancel the job. One that is ending anyway gets a moment, so Slurm records no cancel."""
        ending = all(agent.has_exited for agent in run.agents.values())
        for pause_s in _ENDING_PAUSES_S if ending else (0.0,):
            time.sleep(pause_s)
            job = self.find(run.launch)
            if not job or job.state not in (JobState.RUNNING, JobState.SUSPENDED, JobState.QUEUED):
                return
        assert job is not None
        self._slurm.scancel(job.id, self._cluster(run.launch), self._name)
