"""Starting or adopting a job's agents, sending them steps, and releasing them."""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from nodestage.clusters import Handle, Status
from nodestage.control.adoption import Adoption, decide_adoption
from nodestage.control.agent_client import AgentClient, OnEvent
from nodestage.control.lending import Lender
from nodestage.control.lifecycle import FailureEvidence
from nodestage.control.plan import Plan
from nodestage.errors import (
    AttemptFailed,
    NodeLost,
    NodestageError,
    Stopped,
    TransientError,
    Unreachable,
)
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.codec import digest
from nodestage.protocol.endings import Ending
from nodestage.protocol.events import Event, PeerLost
from nodestage.protocol.job import ResolvedJob
from nodestage.protocol.steps import Configure, GetStatus, Step, Stop
from nodestage.stores.retries import retrying
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_parallel

R = TypeVar("R")

_PROVISIONED_AT_ONCE = 8
_MOST_SUBMITS = 3


class Allocation:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.timing = plan.request.job.timing
        self.nodes = list(plan.request.slots)  # the hosts' names, once it is open
        self.adopted = False
        # Training may be going on that this run has yet to follow, and so has no right to abort.
        self.adopted_training = False
        self.has_other_code = False  # than this run's, which is then not used
        self.is_open = False
        self.lost: set[str] = set()
        self.unreachable: set[str] = set()
        self.lender = Lender(plan)
        self._caller = uuid.uuid4().hex
        self.handle: Handle | None = None
        self._agents: list[AgentClient] = []
        self._heartbeats_off = threading.Event()

    @property
    def place(self) -> str:
        """A name that no two live allocations share."""
        return digest([self.plan.cluster.place, self.plan.request.name])

    def open(self, on_wait: Callable[[str], None] = lambda reason: None) -> None:
        """Adopt the live allocation of this name if it runs this job, or else start one.

        `on_wait` is told again and again what the nodes are waiting for, and may raise.
        """
        for _ in range(_MOST_SUBMITS):
            handle = self._submit()
            try:
                status = self._wait_for_agents(handle, on_wait)
                if self._is_usable() and self._configure(handle, status):
                    self._lend()
                    self.is_open = True
                    return
            except Unreachable:
                self.handle = None if self.adopted else handle  # it may be training
                raise
            except Stopped:
                self.adopted_training = False
                raise
            except NodeLost:
                if not self.adopted:
                    raise
            except _InUse:
                self.handle, self.adopted_training = None, False  # not ours to stop
                raise
            self.adopted_training = False
            self.plan.cluster.release(handle)
            self.handle = None
        raise TransientError(f"Other runs keep taking the allocation {self.plan.request.name}.")

    def _submit(self) -> Handle:
        self.detach()
        cluster = self.plan.cluster
        earlier, mine = cluster.list(), None if self.adopted else self.handle
        self._connect(handle := cluster.submit(self.plan.request))
        self.adopted = handle in earlier and handle != mine
        self.adopted_training = self.adopted and self.plan.request.runs_ranks
        return handle

    def attach(self, handle: Handle, nodes: list[str]) -> None:
        """Take over the agents that another process had open. Nothing is started."""
        self._connect(handle)
        self.nodes, self.is_open = nodes, True
        self.lender.start(self._heartbeats_off)
        for agent, name in zip(self._agents, nodes, strict=True):
            agent.name = name
            threading.Thread(target=self._keep_alive, args=(agent,), daemon=True).start()

    def _connect(self, handle: Handle) -> None:
        cluster, self.handle = self.plan.cluster, handle
        self._agents = [
            AgentClient(cluster, handle, slot, self._caller, self.timing) for slot in handle.nodes
        ]
        first, *others = self._agents
        for agent in self._agents:
            agent.witnesses = others if agent is first else [first]
            agent.first = None if agent is first else first
        self._heartbeats_off = threading.Event()

    def _wait_for_agents(self, handle: Handle, on_wait: Callable[[str], None]) -> Status:
        """Provision each node as it starts, and keep it alive while the others are on their way."""
        cluster, request = self.plan.cluster, self.plan.request
        waited = False
        provisioning: dict[str, Future[None]] = {}
        pool = ThreadPoolExecutor(_PROVISIONED_AT_ONCE, thread_name_prefix="provision")

        def provision(slot: str, agent: AgentClient) -> None:
            retrying(lambda: cluster.provision(handle, slot, request))
            threading.Thread(target=self._keep_alive, args=(agent,), daemon=True).start()

        try:
            for _ in Deadline().polls():  # only the scheduler's queue has no bound
                status = self._status_when_reachable(handle, on_wait)
                self._refuse_failed_start(handle, status, waited)
                for slot, agent in zip(handle.nodes, self._agents, strict=True):
                    if slot not in status.waiting and slot not in provisioning:
                        provisioning[slot] = pool.submit(provision, slot, agent)
                done = [work.result() for work in provisioning.values() if work.done()]
                if len(done) == len(handle.nodes):
                    break
                if status.waiting:
                    waited = True
                    on_wait(_describe_wait(status, len(handle.nodes)))
            return status
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _refuse_failed_start(self, handle: Handle, status: Status, waited: bool) -> None:
        if waited and status.ending is Ending.CANCELLED:
            raise Stopped(status.why)
        if len(set(status.gone.values())) == 1 < len(status.gone) == len(handle.nodes):
            why = status.gone[handle.nodes[0]]
            raise NodeLost(f"The nodes did not start: {why}", signature="no node started")
        for slot, why in status.gone.items():
            self.plan.cluster.mark_lost(handle, status.gone)
            failure = f"{status.hosts.get(slot, slot)} did not start"
            raise NodeLost(f"{failure}: {why}", signature=failure)
        if status.waiting and handle.job != self.plan.request.job.digest:
            raise _in_use(self.plan.request.job)

    def _status_when_reachable(self, handle: Handle, on_wait: Callable[[str], None]) -> Status:
        """Ask the scheduler, and wait out an outage: a place in the queue is worth that."""
        for _ in Deadline(self.timing.outage_s).polls(longest_pause_s=2):
            try:
                return self.plan.cluster.status(handle)
            except TransientError as error:
                on_wait(str(outage := error))
        raise outage

    def _is_usable(self) -> bool:
        """Whether to use these agents, or else replace them. Raises if another run has them."""
        job, waiting = self.plan.request.job, Deadline()
        for _ in waiting.polls(longest_pause_s=0.5):
            found = self._agents[0].ask(GetStatus())
            decision = decide_adoption(job, found, waiting.elapsed_s)
            if decision is not Adoption.WAIT:
                break
        if decision is Adoption.REFUSE:
            raise _in_use(job)
        if decision is Adoption.USE:
            self.adopted_training = found.training
            self.has_other_code = found.code_digest != job.code_digest
        return decision is Adoption.USE

    def _configure(self, handle: Handle, status: Status) -> bool:
        """Name the nodes for their hosts. False if rival runs have provisioned some each."""
        hosts = [status.hosts.get(slot, slot) for slot in handle.nodes]
        hosts = hosts if len(set(hosts)) == len(hosts) else list(handle.nodes)
        # Waiting for the reply also skips the events from before our time.
        step = Configure(hosts, status.usable_s, status.left_s, status.grace_s)
        found = in_parallel(lambda agent: agent.ask(step), self._agents)
        self.nodes = found[0].hosts
        for agent, name in zip(self._agents, self.nodes, strict=True):
            agent.name = name
        return len({each.token_digest for each in found}) == 1

    def _lend(self) -> None:
        """Hand over credentials before any step needs them. Heartbeats bring the later ones."""
        self.lender.start(self._heartbeats_off)
        if renewal := self.lender.latest:
            in_parallel(lambda agent: retrying(lambda: agent.renew(renewal)), self._agents)

    def _keep_alive(self, agent: AgentClient) -> None:
        """Send heartbeats. Each node has a thread, so that a dead connection delays no other."""
        off, timing = self._heartbeats_off, self.timing
        while not off.wait(max(timing.heartbeat_s, timing.quiet_s if agent.first else 0)):
            with contextlib.suppress(NodestageError):
                agent.keep_alive(self.is_open)
                if self.is_open and self.lender.latest:
                    agent.renew(self.lender.latest)

    def _agent(self, node: str) -> AgentClient:
        return self._agents[self.nodes.index(node)]

    def ask(self, node: str, step: Step[R], on_event: OnEvent = lambda event: None) -> R:
        """Have a node do a step, pass on its events meanwhile, and return its reply."""

        def hear(event: Event) -> None:
            if isinstance(event, PeerLost):
                self._agent(event.node).suspected = True
            else:
                on_event(event)

        self.unreachable.discard(node)
        try:
            return self._agent(node).ask(step, hear)
        except NodeLost as error:
            (self.unreachable if isinstance(error, Unreachable) else self.lost).add(node)
            raise

    def ask_all(self, step_for: Callable[[int], Step[R]]) -> list[R]:
        """Have every node do the step that is made from its index, all at once."""
        return in_parallel(lambda i: self.ask(self.nodes[i], step_for(i)), range(len(self.nodes)))

    def knows(self, step: type[Step[Any]]) -> bool:
        """Whether the agents have this step. Adopted ones may be of an earlier release."""
        return not any(step in agent.unknown_steps for agent in self._agents)

    @property
    def reachable(self) -> list[str]:
        return [node for node in self.nodes if node not in self.lost | self.unreachable]

    @property
    def reached_at(self) -> float:
        """When any node was last within reach."""
        return max(agent.reached_at for agent in self._agents)

    def stop(self, how: StopKind) -> None:
        """Tell the agents to stop. Training that this run has yet to follow is not aborted."""
        may_stop = how is StopKind.CANCEL or self.lost or not self.adopted_training
        if self.handle and self.is_open and may_stop:
            tell_all(map(self._agent, self.reachable), Stop(how, sorted(self.lost)))

    def evidence_on(self, error: NodestageError) -> FailureEvidence:
        """Ask the agents and the scheduler what they know of a failed attempt."""
        if self.handle is None or not isinstance(error, AttemptFailed):
            return FailureEvidence()
        if self._was_cancelled():
            return FailureEvidence(cancelled=True)
        try:
            status = self.plan.cluster.status(self.handle, fresh=True)
        except NodestageError:
            return FailureEvidence()
        names = dict(zip(self.handle.nodes, self.nodes, strict=False))
        gone = {names.get(slot, slot): why for slot, why in status.gone.items() if self.is_open}
        return FailureEvidence(
            scheduler_ending=status.ending, scheduler_reason=status.why, gone=gone
        )

    def _was_cancelled(self) -> bool:
        """Whether another terminal has cancelled the job."""
        if self.is_open and self.reachable:
            with contextlib.suppress(NodestageError):
                return self.ask(self.reachable[0], GetStatus(following=True)).cancelled
        return False

    def detach(self) -> None:
        """Leave the agents to finish alone, or to be adopted."""
        self._heartbeats_off.set()
        for agent in self._agents:
            agent.closed.set()

    def release(self) -> None:
        """End the allocation, after giving another run that follows it the time to finish."""
        try:
            self._heartbeats_off.set()
            if self.is_open and self.reachable:
                self._wait_until_unwatched(self.reachable[0])
            self.detach()
            if self.handle:
                lost = [self.handle.nodes[self.nodes.index(node)] for node in self.lost]
                self.plan.cluster.mark_lost(self.handle, lost)
                self.plan.cluster.release(self.handle)
        finally:
            self.handle, self.is_open = None, False
            self.plan.cluster.close()

    def _wait_until_unwatched(self, node: str) -> None:
        with contextlib.suppress(NodestageError):
            limit = Deadline(3 * self.timing.presence_s)
            limit.wait_for(lambda: not self.ask(node, GetStatus()).watched)


class _InUse(NodestageError):
    """The allocation of this name is another run's."""


def _in_use(job: ResolvedJob) -> _InUse:
    return _InUse(
        f"{job.output} is in use by a run with other settings. Wait for it, or stop it: "
        "`nodestage cancel JOB`."
    )


def _describe_wait(status: Status, nodes: int) -> str:
    """Say what the nodes wait for. They are named unless all wait for one thing."""
    by_reason: dict[str, list[str]] = {}
    for slot, reason in status.waiting.items():
        by_reason.setdefault(reason, []).append(status.hosts.get(slot, slot))
    if len(by_reason) == 1 and len(status.waiting) == nodes:
        return next(iter(by_reason))
    return "; ".join(f"{', '.join(names)}: {why}" for why, names in list(by_reason.items())[:3])


def tell_all(agents: Iterable[AgentClient], step: Step[None]) -> None:
    """Send a step to each agent that can be reached."""

    def tell(agent: AgentClient) -> None:
        with contextlib.suppress(NodestageError):
            agent.tell(step)

    in_parallel(tell, agents)
