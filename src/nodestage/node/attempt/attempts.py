"""This node's attempts at training: the one that a flow starts, and its restarts in place."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from dataclasses import replace

from nodestage.errors import Stopped
from nodestage.node.attempt import claiming
from nodestage.node.attempt.coordinator import Coordinator
from nodestage.node.attempt.node_storage import NodeStorage
from nodestage.node.attempt.supervisor import NodeSupervisor
from nodestage.node.checkpoints import claim
from nodestage.node.context import Context
from nodestage.node.staging.datasets import Datasets
from nodestage.protocol.attempt import AlreadyFinished, NodeResult, RanksEnded, Rendezvous
from nodestage.protocol.coordination import NodePhase
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.replies import AgentState, CoordinatorStatus
from nodestage.protocol.stack_report import StackRecord
from nodestage.protocol.steps import ClaimOutput
from nodestage.system.parallel import in_background

_STATE_IN_PHASE = {
    NodePhase.PREPARING: AgentState.RESTORING,
    NodePhase.READY: AgentState.RESTORING,
    NodePhase.RUNNING: AgentState.TRAINING,
    NodePhase.ENDED: AgentState.SAVING,
    NodePhase.CLOSED: AgentState.SAVING,
}


class Attempts:
    """The first node runs each attempt's coordinator. Every node runs a supervisor for it.

    A flow may be any number of attempts behind, so it is told of each by its number.
    """

    def __init__(self, context: Context, datasets: Datasets) -> None:
        self.lost_nodes: set[str] = set()  # according to the flow
        self._context = context
        self._datasets = datasets
        self._claimed: AlreadyFinished | Coordinator | None = None
        self._claiming = threading.Lock()
        self._storage: NodeStorage | None = None
        self._supervisor: NodeSupervisor | None = None
        self._last_result: Future[NodeResult] | None = None
        self._changed = threading.Condition()
        self._ranks_ended: dict[int, Future[RanksEnded]] = {}
        self._results: dict[int, NodeResult] = {}  # of those that another has followed

    @property
    def _coordinator(self) -> Coordinator | None:
        if not isinstance(self._claimed, Coordinator):
            return None
        while successor := self._claimed.successor:
            self._claimed = successor
        return self._claimed

    @property
    def running(self) -> bool:
        coordinating = (coordinator := self._coordinator) is not None and coordinator.is_running
        return coordinating or (self._last_result is not None and not self._last_result.done())

    @property
    def over(self) -> bool:
        return bool(self._coordinator or self._last_result) and not self.running

    @property
    def state(self) -> AgentState | None:
        supervisor = self._supervisor
        return _STATE_IN_PHASE[supervisor.phase] if supervisor and self.running else None

    @property
    def progress_marker(self) -> int | None:
        return self._supervisor.progress_marker if self._supervisor else None

    def coordinator_status(self) -> CoordinatorStatus | None:
        return coordinator.status() if (coordinator := self._coordinator) else None

    def stacks(self) -> list[StackRecord]:
        return self._supervisor.stacks() if self._supervisor and self.running else []

    def claim_output(self, step: ClaimOutput) -> AlreadyFinished | Rendezvous:
        """Begin the first attempt, unless the job is finished. Return the present one."""
        with self._claiming:
            self._claimed = self._claimed or self._claim(step)
        if isinstance(self._claimed, AlreadyFinished):
            return self._claimed
        assert self._coordinator
        return self._coordinator.rendezvous

    def _claim(self, step: ClaimOutput) -> AlreadyFinished | Coordinator:
        context = self._context
        context.refuse_if_stopping()
        output = context.open_output()
        found = claiming.claim_first(context, self._datasets, output, step)
        if isinstance(found, AlreadyFinished):
            return found
        claimed, basis = found
        return Coordinator(
            context, output, step.place, basis, self.lost_nodes, claimed, step.restarts
        )

    def train(self, rendezvous: Rendezvous) -> RanksEnded:
        """Join the attempt, and return when this node's ranks end. The rest follows by itself."""
        with self._changed:
            if self._last_result is None:
                self._context.refuse_if_stopping()
                storage = self._storage = NodeStorage(self._context)
                self._last_result = in_background(
                    lambda: self._run(storage, rendezvous), "supervisor"
                )
                self._last_result.add_done_callback(lambda _: self._notify())
            last = self._last_result
            self._changed.wait_for(lambda: rendezvous.attempt in self._ranks_ended or last.done())
        if ended := self._ranks_ended.get(rendezvous.attempt):
            return ended.result()
        last.result()
        raise Stopped("Training ended here before that attempt began.")

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _run(self, storage: NodeStorage, rendezvous: Rendezvous) -> NodeResult:
        names = claim.bound_datasets(self._context.training, self._datasets.staged)
        for name in names:
            self._datasets.stager(name).keep_copy(True)
        completed = False
        try:
            while (result := self._supervise(storage, rendezvous)).restart:
                self._results[rendezvous.attempt], rendezvous = result, result.restart.rendezvous
            completed = result.status is AttemptStatus.COMPLETED
        finally:
            undelivered = storage.stop_uploading(completed=completed)
        for name in names if completed else ():
            self._datasets.stager(name).keep_copy(False)
        return replace(result, undelivered=undelivered)

    def _supervise(self, storage: NodeStorage, rendezvous: Rendezvous) -> NodeResult:
        supervisor = self._supervisor = NodeSupervisor(
            self._context, rendezvous, storage, self._datasets, self.lost_nodes
        )
        self._ranks_ended[rendezvous.attempt] = supervisor.ranks_ended
        self._notify()
        return supervisor.run()

    def await_result(self, attempt: int | None) -> NodeResult:
        """Return that attempt's result, or else the last one's once its uploads are done."""
        if (last := self._last_result) is None:
            raise Stopped("Training did not start here.")
        with self._changed:
            self._changed.wait_for(lambda: attempt in self._results or last.done())
        if attempt in self._results:
            return self._results[attempt]
        self._wait()
        return last.result()

    def close(self) -> None:
        """Wait for the last attempt's end, and leave the folders to be removed as a dead run's."""
        self._wait()
        if storage := self._storage:
            self._storage = None
            storage.release()

    def _wait(self) -> None:
        if self._last_result:
            self._last_result.exception()
        while (coordinator := self._coordinator) and coordinator.is_running:
            coordinator.wait()
