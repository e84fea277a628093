"""The orchestrator's hold on a set of agents: adopt or start them, call their steps, let go."""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from nodestage.clusters import Backend, Handle, Status
from nodestage.control.agent_client import AgentClient, OnEvent
from nodestage.control.plan import Plan
from nodestage.errors import (
    AttemptFailed,
    Interrupted,
    NodeLost,
    NodestageError,
    Stopped,
    TransientError,
    Unreachable,
)
from nodestage.protocol.codec import Json, digest
from nodestage.protocol.job import ResolvedJob
from nodestage.protocol.mailbox import PING_S, PRESENCE_S
from nodestage.stores.base import retrying
from nodestage.system.parallel import in_parallel

# How long to wait for a run that is already ending, before starting the next in its place.
_ENDING_S = 600.0
# How long the scheduler may stay out of reach while the nodes are being waited for.
_BLIND_S = 600.0
_EQUIPPED_AT_ONCE = 8


class Allocation:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.nodes = list(plan.request.slots)  # the hosts' names, once it is open
        self.adopted = False
        # Training may be going on that this run has yet to follow, and so has no right to abort.
        self.adopted_training = False
        self.is_open = False
        self.lost: set[str] = set()
        self.unreachable: set[str] = set()
        self._caller = uuid.uuid4().hex
        self._handle: Handle | None = None
        self._links: list[AgentClient] = []
        self._quiet = threading.Event()

    @property
    def place(self) -> str:
        """Two allocations that agree on this cannot be alive together."""
        return digest([self.plan.cluster.place, self.plan.request.name])

    def open(self, on_wait: Callable[[str], None] = lambda reason: None) -> None:
        """Adopt the live allocation of this name if it runs this job, or else start one.

        `on_wait` is told again and again what the nodes are waiting for, and may raise.
        """
        cluster = self.plan.cluster
        for _ in range(3):
            self.detach()
            earlier, mine = cluster.list(), None if self.adopted else self._handle
            self._handle = handle = cluster.submit(self.plan.request)
            self._links = [
                AgentClient(cluster, handle, slot, self._caller) for slot in handle.nodes
            ]
            lead, *others = self._links
            for link in self._links:
                link.witnesses = others if link is lead else [lead]
            self._quiet = threading.Event()
            self.adopted = handle in earlier and handle != mine
            self.adopted_training = self.adopted and self.plan.request.runs_ranks
            try:
                status = self._wait_for_agents(handle, on_wait)
                if self._usable() and self._introduce(handle, status):
                    self.is_open = True
                    return
            except Unreachable:
                self._handle = None if self.adopted else handle  # it may be training
                raise
            except Stopped:
                self.adopted_training = False
                raise
            except NodeLost:
                if not self.adopted:
                    raise
            except _InUse:
                self._handle, self.adopted_training = (
                    None,
                    False,
                )  # someone else's: not ours to stop
                raise
            self.adopted_training = False
            cluster.release(handle)
            self._handle = None
        raise TransientError(f"Other runs keep taking the allocation {self.plan.request.name}.")

    def _wait_for_agents(self, handle: Handle, on_wait: Callable[[str], None]) -> Status:
        """Each node is equipped as it starts, and kept alive while the others are on their way."""
        cluster, request = self.plan.cluster, self.plan.request
        ours = handle.job == request.job.digest
        waited = False
        equipping: dict[str, Future[None]] = {}
        pool = ThreadPoolExecutor(_EQUIPPED_AT_ONCE, thread_name_prefix="equip")

        def provision(slot: str, link: AgentClient) -> None:
            retrying(lambda: cluster.provision(handle, slot, request))
            threading.Thread(target=self._ping, args=(link,), daemon=True, name="ping").start()

        try:
            while True:
                status = self._status_when_reachable(handle, on_wait)
                if waited and status.ending == "cancelled":
                    raise Stopped(status.why)
                if len(set(status.gone.values())) == 1 < len(status.gone) == len(handle.nodes):
                    raise NodeLost(f"The nodes did not start: {status.gone[handle.nodes[0]]}")
                for slot, why in status.gone.items():
                    cluster.mark_lost(handle, status.gone)
                    raise NodeLost(f"{status.hosts.get(slot, slot)} did not start: {why}")
                if status.waiting and not ours:
                    raise _in_use(request.job)
                for slot, link in zip(handle.nodes, self._links, strict=True):
                    if slot not in status.waiting and slot not in equipping:
                        equipping[slot] = pool.submit(provision, slot, link)
                finished = [work.result() for work in equipping.values() if work.done()]
                if len(finished) == len(handle.nodes):
                    return status
                if status.waiting:
                    waited = True
                    on_wait(_summary(status, len(handle.nodes)))
                time.sleep(0.2 if status.waiting else 0.01)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _status_when_reachable(self, handle: Handle, on_wait: Callable[[str], None]) -> Status:
        """A place in the queue is worth more than a quick failure."""
        deadline = time.monotonic() + _BLIND_S
        while True:
            try:
                return self.plan.cluster.status(handle)
            except TransientError as error:
                if time.monotonic() > deadline:
                    raise
                on_wait(str(error))
                time.sleep(2)

    def _usable(self) -> bool:
        """False if the allocation is to be replaced. Raises if it is another job's, and live."""
        job, lead = self.plan.request.job, self._links[0]
        began = time.monotonic()
        while True:
            # Asked with `goodbye`, so as not to look like a watcher to anyone else who waits.
            found = lead.call("goodbye")
            live = found["training"] or found["watched"]
            same = found["job"] == job.digest and job.fresh_token in (None, found["fresh_token"])
            if same and not found["spent"] and (live or found["code_digest"] == job.code_digest):
                self.adopted_training = found["training"]
                return True
            if not live:
                return False
            limit_s = _ENDING_S if found["spent"] else 0 if found["training"] else PRESENCE_S
            if time.monotonic() - began > limit_s:
                raise _in_use(job)
            time.sleep(0.5)

    def _introduce(self, handle: Handle, status: Status) -> bool:
        """Name the nodes for their hosts. False if rival runs have equipped some each."""
        hosts = [status.hosts.get(slot, slot) for slot in handle.nodes]
        hosts = hosts if len(set(hosts)) == len(hosts) else list(handle.nodes)
        # The reply also skips the events from before our time.
        found = in_parallel(
            lambda link: link.call("hello", hosts=hosts, usable_s=status.usable_s), self._links
        )
        self.nodes = found[0]["hosts"]
        for link, name in zip(self._links, self.nodes, strict=True):
            link.name = name
        return len({each["edition"] for each in found}) == 1

    def _ping(self, link: AgentClient) -> None:
        """A thread per node, so that one dead connection starves no other agent."""
        quiet = self._quiet
        while not quiet.wait(PING_S):
            with contextlib.suppress(NodestageError):
                link.post("ping" if self.is_open else "stay")

    def call(
        self, node: str, step: str, on_event: OnEvent = lambda event: None, **args: Any
    ) -> Any:
        def hear(event: Json) -> None:
            if event["kind"] == "lost":
                self._links[self.nodes.index(event["node"])].suspected = True
            else:
                on_event(event)

        self.unreachable.discard(node)
        try:
            return self._links[self.nodes.index(node)].call(step, hear, **args)
        except NodeLost as error:
            (self.unreachable if isinstance(error, Unreachable) else self.lost).add(node)
            raise

    @property
    def reachable(self) -> list[str]:
        return [node for node in self.nodes if node not in self.lost | self.unreachable]

    @property
    def reached_at(self) -> float:
        """When any node was last within reach."""
        return max(link.reached_at for link in self._links)

    def stop(self, how: str) -> None:
        """`cancel` asks training for a checkpoint first; `abort` does not."""
        if (
            self._handle
            and self.is_open
            and (how == "cancel" or self.lost or not self.adopted_training)
        ):
            links = [link for link in self._links if link.name in self.reachable]
            _post_to_all(links, how, sorted(self.lost))

    def explain(self, error: NodestageError) -> NodestageError:
        """The same failure with what the scheduler knows of it."""
        if self._handle is None or not isinstance(error, AttemptFailed):
            return error
        if self._was_cancelled():
            return Stopped(f"The job was cancelled. {error}")
        try:
            status = self.plan.cluster.status(self._handle, fresh=True)
        except NodestageError:
            return error
        if status.ending:
            return (Stopped if status.ending == "cancelled" else Interrupted)(status.why)
        names = dict(zip(self._handle.nodes, self.nodes, strict=False))
        news = [
            f"{names.get(n, n)}: {why}" for n, why in status.gone.items() if why not in str(error)
        ]
        return type(error)("\n".join([str(error), *news[:3]])) if self.is_open else error

    def _was_cancelled(self) -> bool:
        """From another terminal, often because of the very fault that has now ended the attempt."""
        if self.is_open and self.reachable:
            with contextlib.suppress(NodestageError):
                return bool(self.call(self.reachable[0], "hello").get("cancelled"))
        return False

    def detach(self) -> None:
        """Leave the agents to finish alone, or to be adopted."""
        self._quiet.set()
        for link in self._links:
            link.hung_up = True

    def release(self) -> None:
        """End the allocation, after giving another run that follows it the time to finish."""
        try:
            self._quiet.set()
            if self.is_open and self.reachable:
                self._wait_until_unwatched(self.reachable[0])
            self.detach()
            if self._handle:
                lost = [self._handle.nodes[self.nodes.index(node)] for node in self.lost]
                self.plan.cluster.mark_lost(self._handle, lost)
                self.plan.cluster.release(self._handle)
        finally:
            self._handle, self.is_open = None, False
            self.plan.cluster.close()

    def _wait_until_unwatched(self, node: str) -> None:
        deadline = time.monotonic() + 3 * PRESENCE_S
        with contextlib.suppress(NodestageError):
            while self.call(node, "goodbye")["watched"] and time.monotonic() < deadline:
                time.sleep(0.2)


class _InUse(NodestageError):
    """The allocation of this name is another run's."""


def _in_use(job: ResolvedJob) -> _InUse:
    return _InUse(
        f"{job.output} is in use by a run with other settings. Wait for it, or stop it: "
        "`nodestage cancel JOB`."
    )


def _summary(status: Status, nodes: int) -> str:
    """It names the nodes, unless all wait for one thing."""
    by_reason: dict[str, list[str]] = {}
    for slot, reason in status.waiting.items():
        by_reason.setdefault(reason, []).append(status.hosts.get(slot, slot))
    if len(by_reason) == 1 and len(status.waiting) == nodes:
        return next(iter(by_reason))
    return "; ".join(f"{', '.join(names)}: {why}" for why, names in list(by_reason.items())[:3])


def _post_to_all(links: list[AgentClient], how: str, lost: list[str]) -> None:
    def post(link: AgentClient) -> None:
        with contextlib.suppress(NodestageError):
            link.post("stop", how=how, lost=lost)

    in_parallel(post, links)


def release_dead(cluster: Backend) -> list[str]:
    """Release every allocation of which no agent is left or can still start, and name them."""
    dead = []
    for handle in cluster.list():
        status = cluster.status(handle)
        if status.gone and {*status.gone, *status.waiting} == set(handle.nodes):
            dead.append(handle)
    for handle in dead:
        cluster.release(handle)
    return [handle.run for handle in dead]


def cancel(cluster: Backend, name: str) -> bool:
    """Ask a job's live allocations for a checkpoint, and wait for them to end. False if none."""
    try:
        ours = [h for h in cluster.list() if h.name.startswith(name)]
        return any([_cancel(cluster, handle) for handle in ours])  # noqa: C419
    finally:
        cluster.close()


def _cancel(cluster: Backend, handle: Handle) -> bool:
    status = cluster.status(handle)
    live = [slot for slot in handle.nodes if slot not in status.gone]
    links = (
        [] if status.waiting else [AgentClient(cluster, handle, slot, "cancel") for slot in live]
    )
    _post_to_all(links, "cancel", [status.hosts.get(slot, slot) for slot in status.gone])
    deadline = time.monotonic() + _ENDING_S

    def outlast(link: AgentClient) -> bool:
        """False if its node turns out to be lost."""
        try:
            while time.monotonic() < deadline:
                found = link.call("goodbye")
                if not (found["training"] or found["watched"]):
                    break
                time.sleep(0.2)
        except NodeLost as error:
            return isinstance(error, Unreachable)
        return True

    ended = in_parallel(outlast, links)
    cluster.mark_lost(handle, [link.name for link, ok in zip(links, ended, strict=True) if not ok])
    cluster.release(handle)
    return bool(live)
