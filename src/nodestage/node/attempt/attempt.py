"""One attempt at training on this node, from the claim on `output` to its result."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import replace

from nodestage.errors import NodestageError, Stopped
from nodestage.node.attempt.coordinator import Coordinator
from nodestage.node.attempt.supervisor import NodeSupervisor
from nodestage.node.checkpoints import claim, undelivered
from nodestage.node.checkpoints.committer import Committer
from nodestage.node.checks.dataset_check import run_pre_check
from nodestage.node.context import Context
from nodestage.node.ranks.workspace import Workspace
from nodestage.node.staging.datasets import Datasets
from nodestage.node.stop_request import StopRequest
from nodestage.output.folder import Output
from nodestage.protocol.attempt import (
    AlreadyFinished,
    AttemptResult,
    NodeResult,
    RanksEnded,
    Rendezvous,
)
from nodestage.protocol.checkpoints import Trust
from nodestage.protocol.coordination import NodePhase
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.replies import AgentState, CoordinatorStatus, StagedDataset
from nodestage.protocol.setup import Setup, differences
from nodestage.protocol.stack_report import StackRecord
from nodestage.system.files import Lock
from nodestage.system.parallel import in_background

_STATE_IN_PHASE = {
    NodePhase.PREPARING: AgentState.RESTORING,
    NodePhase.READY: AgentState.RESTORING,
    NodePhase.RUNNING: AgentState.TRAINING,
    NodePhase.ENDED: AgentState.SAVING,
    NodePhase.CLOSED: AgentState.SAVING,
}


class Attempt:
    """Owns all that lasts for one attempt. It only reads the agent's context and datasets.

    The first node runs the coordinator. Every node runs a supervisor, which has its ranks.
    """

    def __init__(self, context: Context, datasets: Datasets) -> None:
        self.stop = StopRequest()
        self.lost_nodes: set[str] = set()  # according to the flow
        self._context = context
        self._datasets = datasets
        self._coordinator: Coordinator | None = None
        self._supervisor: NodeSupervisor | None = None
        self._result: Future[NodeResult] | None = None
        self._leases: list[Lock] = []

    @property
    def running(self) -> bool:
        coordinating = self._coordinator is not None and self._coordinator.thread.is_alive()
        return coordinating or (self._result is not None and not self._result.done())

    @property
    def over(self) -> bool:
        return bool(self._coordinator or self._result) and not self.running

    @property
    def state(self) -> AgentState | None:
        supervisor = self._supervisor
        return _STATE_IN_PHASE[supervisor.phase] if supervisor and self.running else None

    @property
    def progress_marker(self) -> int | None:
        return self._supervisor.progress_marker if self._supervisor else None

    def coordinator_status(self) -> CoordinatorStatus | None:
        return self._coordinator.status() if self._coordinator else None

    def stacks(self) -> list[StackRecord]:
        return self._supervisor.stacks() if self._supervisor and self.running else []

    def inspect_output(self) -> AttemptResult | None:
        """Refuse a changed job, or return the result of a finished one, before a long staging.

        An unfinished job's staging is held to the data that its checkpoints were made with.
        """
        job, output = self._context.job, self._context.open_output()
        history = claim.read_history(output, job.fresh_token, job.continuation)
        result = claim.check_history(output, history, claim.basis_of(self._context.training))
        for name, digest in claim.dataset_digests(history, self._context.training).items():
            if name in job.datasets:
                self._datasets.stager(name).stay_with(output, digest)
        if result is None or set(result.sources) != set(job.datasets):
            return None
        unchanged = all(
            (stager := self._datasets.stager(name)).source_id == source_id
            and stager.still_is(fingerprint)
            for name, (source_id, fingerprint) in result.sources.items()
        )
        return result if unchanged else None

    def claim_output(
        self, place: str, datasets: dict[str, StagedDataset], setup: Setup | None
    ) -> AlreadyFinished | Rendezvous:
        """Claim `output` and start the coordinator, unless the job turns out to be finished."""
        self.stop.raise_if_made()
        context, output = self._context, self._context.open_output()
        job, journal, training = context.job, context.journal, context.training
        history = claim.history_once_free(
            output, job.fresh_token, place, journal, self.stop.event, job.continuation
        )
        basis = replace(
            claim.basis_of(training, {name: each.digest for name, each in datasets.items()}),
            sources={
                name: (self._datasets.stager(name).source_id, each.fingerprint)
                for name, each in datasets.items()
            },
            setup=setup,
        )
        if result := claim.check_history(output, history, basis):
            return AlreadyFinished(result)
        if check := training.program.pre_check:
            run_pre_check(check, self._datasets.staged[check.dataset].path, job.timing)
        self._record_versions(output, datasets)
        claimed = claim.claim_attempt(
            output, history, basis.identity, place, context.run, journal, setup
        )
        committer = Committer(output, claimed, training.keep_checkpoints, journal)
        coordinator = self._coordinator = Coordinator(
            context, committer, claimed, basis, self.stop, self.lost_nodes
        )
        resume = coordinator.resume
        url = committer.commits.url_of(resume.commit if resume else None)
        if resume:
            doubt = "" if resume.commit.trust is Trust.WHOLE else ", which is not known to be whole"
            journal.notice(f"resuming from {url}{doubt}")
            before = history.last_claim and history.last_claim.setup
            if before and setup and (changes := differences(before, setup)):
                text = f"changed since the last attempt: {'; '.join(changes)}"
                journal.notice(text, warning=before.params != setup.params)
        elif rejected := [each.name for each in claimed.commits if each.trust is Trust.REJECTED]:
            text = f"starting from the beginning, as the script failed on {rejected[-1]}"
            journal.notice(text, warning=True)
        return Rendezvous(claimed.attempt, context.network.address, coordinator.port, resume, url)

    def _record_versions(self, output: Output, datasets: dict[str, StagedDataset]) -> None:
        for name in claim.bound_datasets(self._context.training, datasets):
            try:
                self._datasets.stager(name).record_version(output, datasets[name])
            except NodestageError as error:
                text = f"the job may not be able to keep its version of {name}: {error}"
                self._context.journal.notice(text, warning=True)

    def train(self, rendezvous: Rendezvous) -> RanksEnded:
        """Join the attempt, and return when this node's ranks end. The rest follows by itself."""
        self.stop.raise_if_made()
        context, output = self._context, self._context.open_output()
        job_key = undelivered.job_key(output)
        folder, run_lease = context.lease_run_folder()
        job_folder, job_lease = context.lease_job_folder(job_key)
        self._leases = [run_lease, job_lease]
        workspace = Workspace(folder, job_key, rendezvous.attempt, job_folder)
        supervisor = self._supervisor = NodeSupervisor(
            context, rendezvous, workspace, self._datasets, self.stop, self.lost_nodes
        )
        self._result = in_background(lambda: self._supervise(supervisor), "supervisor")
        return supervisor.await_ranks()

    def _supervise(self, supervisor: NodeSupervisor) -> NodeResult:
        names = claim.bound_datasets(self._context.training, self._datasets.staged)
        for name in names:
            self._datasets.stager(name).keep_copy(True)
        result = supervisor.run()
        for name in names if result.status is AttemptStatus.COMPLETED else ():
            self._datasets.stager(name).keep_copy(False)
        return result

    def await_result(self) -> NodeResult:
        """Return the result, once the last checkpoints are uploaded and it is recorded."""
        if self._result is None:
            raise Stopped("Training did not start here.")
        result = self._result.result()
        self._wait()
        return result

    def close(self) -> None:
        """Wait for the attempt's end, and leave its folder to be removed as a dead run's."""
        self._wait()
        for lease in self._leases:
            lease.close()

    def _wait(self) -> None:
        if self._result:
            self._result.exception()
        if self._coordinator:
            self._coordinator.thread.join()
