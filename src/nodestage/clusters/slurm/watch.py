"""Following one allocation: its folder is read often, and Slurm's controller is asked rarely."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable

from nodestage.clusters.base import Handle, Status
from nodestage.clusters.slurm.queue import JobState, SlurmJob
from nodestage.clusters.slurm.status import status_of
from nodestage.clusters.transport.answers import LaunchRecord, RunFolder
from nodestage.clusters.transport.host_state import HostState
from nodestage.errors import TransientError
from nodestage.spec.cluster import Cluster
from nodestage.system.deadline import Deadline

_POLL_S = 0.3
_SQUEUE_LEAST_S, _SQUEUE_MOST_S = 2.0, 30.0


class SlurmWatch:
    """Keeps one allocation's status up to date."""

    def __init__(
        self,
        spec: Cluster,
        handle: Handle,
        state: HostState,
        find_job: Callable[[LaunchRecord | None], SlurmJob | None],
    ) -> None:
        self._spec = spec
        self._timing = spec.timing
        self._handle = handle
        self._state = state
        self._find_job = find_job
        self._status: Status | None = None
        self._status_kept = Deadline(_POLL_S)
        self._job: SlurmJob | None = None  # the controller's last answer
        self._folder_marker: object = None  # what the folder showed when it was last asked
        self._since_start = Deadline()
        self._since_queued = Deadline()
        self._since_asked = Deadline()
        self._since_answered: Deadline | None = None

    def status(self, fresh: bool) -> Status:
        if fresh or self._status is None or self._status_kept.expired:
            self._status = self._refresh(fresh)
            self._status_kept.restart()
        return self._status

    def _refresh(self, fresh: bool) -> Status:
        run = self._state.inspect(self._handle, self._handle.nodes)
        if run:
            self._update_job(run, fresh)
        job = self._job
        if job and job.state is JobState.QUEUED:
            self._since_queued.restart()
        if job and job.left_s is not None and self._since_answered:
            job = dataclasses.replace(job, left_s=job.left_s - self._since_answered.elapsed_s)
        return status_of(self._spec, self._handle, run, job, self._since_queued.elapsed_s)

    def _update_job(self, run: RunFolder, fresh: bool) -> None:
        """Ask the controller when the folder shows a change, and otherwise ever more rarely."""
        any_ended = any(
            (agent.has_exited or agent.journal_bytes) and not agent.is_alive(self._timing)
            for agent in run.agents.values()
        )
        marker = (run.launch, run.log is None, any_ended)
        due = self._since_asked.elapsed_s > self._pause_s(run)
        if fresh or due or marker != self._folder_marker:
            # Before the call, so that a failed one is followed by a pause too.
            self._folder_marker, self._since_asked = marker, Deadline()
            try:
                self._job = (self._find_past_completing if fresh else self._find_job)(run.launch)
                self._since_answered = self._since_asked
            except TransientError:
                if not self._since_answered:
                    raise
        if not self._since_answered:
            raise TransientError("Slurm's controller has not answered yet.")

    def _pause_s(self, run: RunFolder) -> float:
        if self._job and self._job.state is JobState.QUEUED and run.log is not None:
            return _SQUEUE_LEAST_S  # its script has started, so that answer is out of date
        return min(max(self._since_start.elapsed_s / 3, _SQUEUE_LEAST_S), _SQUEUE_MOST_S)

    def _find_past_completing(self, launch: LaunchRecord | None) -> SlurmJob | None:
        """Find the job, and wait while it is COMPLETING, which hides how it ended."""
        limit = Deadline(self._timing.teardown_s)
        job = self._find_job(launch)
        while job and job.state is JobState.COMPLETING and not limit.expired:
            time.sleep(_SQUEUE_LEAST_S)
            job = self._find_job(launch)
        return job
