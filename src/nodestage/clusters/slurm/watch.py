"""Following one allocation. Its folder is read often, its mailboxes less, and Slurm rarely."""

from __future__ import annotations

import contextlib
import dataclasses
import time

from nodestage.clusters.base import Handle, Status
from nodestage.clusters.slurm import pending
from nodestage.clusters.slurm.queue import JobState, Partition, SlurmJob
from nodestage.clusters.slurm.settings import UPKEEP_REMEDY, settings_for
from nodestage.clusters.slurm.status import status_of
from nodestage.clusters.slurm.submission import Submission
from nodestage.clusters.transport.answers import LaunchRecord, RunFolder
from nodestage.clusters.transport.host_state import HostState
from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.timing import Timing
from nodestage.spec.cluster import Cluster
from nodestage.system.deadline import Deadline, Interval

_POLL_LEAST_S, _POLL_USUAL_S = 0.3, 1.0
_SQUEUE_LEAST_S, _SQUEUE_MOST_S = 2.0, 30.0
# While all agents run, their mailboxes are inspected once in this many quiet periods.
_PERIODS_PER_INSPECTION = 5


class SlurmWatch:
    """Keeps one allocation's status up to date."""

    def __init__(
        self,
        spec: Cluster,
        timing: Timing,
        handle: Handle,
        state: HostState,
        submission: Submission,
    ) -> None:
        self._spec = spec
        self._timing = timing
        self._handle = handle
        self._state = state
        self._submission = submission
        self._status: Status | None = None
        self._status_kept = Deadline(0)
        self._run: RunFolder | None = None  # as of the last look into the mailboxes
        self._run_kept = Deadline(_PERIODS_PER_INSPECTION * (timing.resting_s or timing.quiet_s))
        self._job: SlurmJob | None = None  # the controller's last answer
        self._partitions: dict[str, Partition] | None = None  # read once, if they are in doubt
        self._same_reasons = Deadline(timing.pending_s)
        self._relaxing = Interval(_SQUEUE_MOST_S)
        self._since_change = Deadline()  # in the folder
        self._since_start = Deadline()
        self._since_queued = Deadline()
        self._since_asked = Deadline()
        self._since_answered: Deadline | None = None

    def status(self, fresh: bool) -> Status:
        if fresh or self._status is None or self._status_kept.expired:
            self._status = self._refresh(fresh)
            longest_s = max(_POLL_USUAL_S, self._timing.quiet_s)
            pause_s = min(max(self._since_change.elapsed_s / 5, _POLL_LEAST_S), longest_s)
            self._status_kept = Deadline(pause_s)
        return self._status

    def _refresh(self, fresh: bool) -> Status:
        run = self._inspect(fresh)
        if run:
            self._update_job(run, fresh)
        job, launch = self._job, run.launch if run else None
        if launch and launch.replacing and (not job or job.state is JobState.CANCELLED):
            return self._while_replacing(launch)
        if job and job.state is JobState.QUEUED:
            self._since_queued.restart()
            if run and run.log is None and (why := self._tend_pending(run, job)):
                return Status(dict.fromkeys(self._handle.nodes, why))
        if job and job.left_s is not None and self._since_answered:
            job = dataclasses.replace(job, left_s=job.left_s - self._since_answered.elapsed_s)
        spec = settings_for(self._spec, bool(launch and launch.upkeep))
        return status_of(spec, self._timing, self._handle, run, job, self._since_queued.elapsed_s)

    def _while_replacing(self, launch: LaunchRecord) -> Status:
        """Return the status between our own cancel of the job and the record of its replacement."""
        if self._same_reasons.expired:
            why = "Slurm did not answer while the job was submitted for other nodes. Run it again."
            return Status(dict.fromkeys(self._handle.nodes, why))
        if self._relaxing.due():
            self._submission.replace(launch)
        return Status({}, dict.fromkeys(self._handle.nodes, "submitting the job for any nodes"))

    def _inspect(self, fresh: bool) -> RunFolder | None:
        """Read the run's folder. Its mailboxes are spared while no agent has ended."""
        last = self._run
        if last and not (fresh or self._run_kept.expired) and self._is_steady(last):
            folder = self._state.inspect(self._handle, [])
            if folder and not folder.any_ended:
                return last
        self._run = self._state.inspect(self._handle, self._handle.nodes)
        self._run_kept.restart()
        return self._run

    def _is_steady(self, run: RunFolder) -> bool:
        running = self._job is not None and self._job.state is JobState.RUNNING
        return running and all(agent.is_alive(self._timing) for agent in run.agents.values())

    def _tend_pending(self, run: RunFolder, job: SlurmJob) -> str | None:
        """Stop holding out for warm nodes when that is due. Returns why the job cannot start."""
        launch = run.launch
        if self._partitions is None and (names := pending.partitions_in_doubt(job)):
            self._partitions = {}
            with contextlib.suppress(NodestageError):
                self._partitions = self._submission.partitions(launch, names)
        if launch and launch.preferred:
            blocked = pending.why_never(job, self._partitions or {}, has_lasted=True)
            if (blocked or run.age_s > self._spec.warm_wait) and self._relaxing.due():
                self._submission.stop_preferring(launch)
            return None
        if why := pending.why_never(job, self._partitions or {}, self._same_reasons.expired):
            remedy = UPKEEP_REMEDY if launch and launch.upkeep else "Change what the job asks for."
            return f"Slurm will never start job {job.id} ({why}). {remedy}"
        return None

    def _update_job(self, run: RunFolder, fresh: bool) -> None:
        """Ask the controller when the folder shows a change, and otherwise ever more rarely."""
        any_ended = any(
            (agent.has_exited or agent.journal_bytes) and not agent.is_alive(self._timing)
            for agent in run.agents.values()
        )
        changed = self._since_change.restart_on_progress((run.launch, run.log is None, any_ended))
        if fresh or changed or self._since_asked.elapsed_s > self._pause_s(run):
            self._since_asked = Deadline()  # so that a failed call is followed by a pause too
            try:
                find = self._find_past_completing if fresh else self._submission.find
                self._job = job = find(run.launch)
                self._since_answered = self._since_asked
                self._same_reasons.restart_on_progress(job and (job.components, run.launch))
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
        job = self._submission.find(launch)
        while job and job.state is JobState.COMPLETING and not limit.expired:
            time.sleep(_SQUEUE_LEAST_S)
            job = self._submission.find(launch)
        return job
