"""The orchestrator's hold on a set of agents: adopt or start them, call their steps, let go."""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from nodestage import errors, wire
from nodestage.clusters import Cluster, Handle
from nodestage.errors import NodeLost, NodestageError, Stopped, TransientError
from nodestage.plan import Plan

OnEvent = Callable[[wire.Json], None]

_POLL_S = 0.05
_STATUS_EVERY_S = 0.5
_SILENT_S = 60.0
# How long to wait for a run that is already ending, before starting the next in its place.
_ENDING_S = 600.0


class Link:
    """The conversation with one agent. One call at a time; `post` is always free."""

    def __init__(self, cluster: Cluster, handle: Handle, node: str, caller: str) -> None:
        self.hung_up = False
        self._cluster = cluster
        self._handle = handle
        self._node = node
        self._caller = caller
        self._cursor = 0
        self._lock = threading.Lock()

    def post(self, step: str, **args: Any) -> str:
        message = {"id": uuid.uuid4().hex, "from": self._caller, "step": step, "args": args}
        self._cluster.send(self._handle, self._node, message)
        return str(message["id"])

    def call(self, step: str, on_event: OnEvent = lambda event: None, **args: Any) -> Any:
        """Ask for a step, pass on the agent's events meanwhile, and return the step's value."""
        with self._lock:
            reply = self._follow(self.post(step, **args), on_event)
        if "error" in reply:
            raise errors.from_wire(reply["error"], prefix=f"{self._node}: ")
        return reply["value"]

    def _follow(self, id_: str, on_event: OnEvent) -> wire.Json:
        heard_at = checked_at = time.monotonic()
        gone = None
        while not self.hung_up:
            events, self._cursor = self._cluster.read(self._handle, self._node, self._cursor)
            for event in events:
                if event["kind"] not in ("reply", "heartbeat"):
                    on_event(event)
            if reply := next((event for event in events if event.get("id") == id_), None):
                return reply
            now = time.monotonic()
            if events:
                heard_at = now
                continue
            if gone:  # only now, after one more read for its last words
                raise NodeLost(f"{self._node}: the node was lost: {gone}")
            if now - heard_at > _SILENT_S:
                gone = f"its agent has been silent for {_SILENT_S:.0f} s. Check that it is up."
            elif now - checked_at > _STATUS_EVERY_S:
                checked_at = now
                gone = self._cluster.status(self._handle).gone.get(self._node)
            time.sleep(_POLL_S)
        raise Stopped(f"{self._node}: no longer following this node.")


class Allocation:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.nodes = [node.name for node in plan.request.job.nodes]
        self.adopted = False
        self.lost: set[str] = set()
        self._caller = uuid.uuid4().hex
        self._handle: Handle | None = None
        self._links: dict[str, Link] = {}
        self._quiet = threading.Event()
        self._pinger = threading.Thread(target=self._ping, daemon=True, name="ping")

    @property
    def place(self) -> str:
        """Two allocations that agree on this cannot be alive together."""
        return wire.digest([self.plan.cluster.place, self.plan.request.name])

    def open(self) -> None:
        """Adopt the live allocation of this name if it runs this job, or else start one."""
        cluster = self.plan.cluster
        for _ in range(3):
            earlier = cluster.list()
            self._handle = handle = cluster.submit(self.plan.request)
            self._links = {n: Link(cluster, handle, n, self._caller) for n in handle.nodes}
            self.adopted = handle in earlier
            try:
                if self._usable():
                    for link in self._links.values():
                        link.call("hello")  # skips the events from before our time
                    self._pinger.start()
                    return
            except NodeLost:
                if not self.adopted:
                    cluster.release(handle)
                    self._handle = None
                    raise
            except NodestageError:
                self._handle = None  # someone else's: not ours to stop
                raise
            cluster.release(handle)
        raise TransientError(f"Other runs keep taking the allocation {self.plan.request.name}.")

    def _usable(self) -> bool:
        """False if the allocation is to be replaced. Raises if it is another job's, and live."""
        job, lead = self.plan.request.job, next(iter(self._links.values()))
        began = time.monotonic()
        while True:
            # Asked with `goodbye`, so as not to look like a watcher to anyone else who waits.
            found = lead.call("goodbye")
            live = found["training"] or found["watched"]
            same = found["job"] == job.digest and job.fresh_token in (None, found["fresh_token"])
            if same and not found["spent"] and (live or found["code_digest"] == job.code_digest):
                return True
            if not live:
                return False
            limit_s = _ENDING_S if found["spent"] else 0 if found["training"] else wire.PRESENCE_S
            if time.monotonic() - began > limit_s:
                raise NodestageError(
                    f"{job.output} is in use by a run with other settings. Wait for it, or stop "
                    "it: `nodestage cancel JOB`."
                )
            time.sleep(0.5)

    def _ping(self) -> None:
        while not self._quiet.wait(wire.PING_S):
            self._post_to_all("ping")

    def _post_to_all(self, step: str, **args: Any) -> None:
        for link in self._links.values():
            with contextlib.suppress(TransientError):
                link.post(step, **args)

    def call(
        self, node: str, step: str, on_event: OnEvent = lambda event: None, **args: Any
    ) -> Any:
        try:
            return self._links[node].call(step, on_event, **args)
        except NodeLost:
            self.lost.add(node)
            raise

    def stop(self, how: str) -> None:
        """`cancel` asks training for a checkpoint first; `abort` does not."""
        if self._handle:
            self._post_to_all("stop", how=how, lost=sorted(self.lost))

    def detach(self) -> None:
        """Leave the agents to finish alone, or to be adopted."""
        self._quiet.set()
        for link in self._links.values():
            link.hung_up = True

    @property
    def is_open(self) -> bool:
        return self._pinger.is_alive()

    def release(self) -> None:
        """End the allocation, after giving another run that follows it the time to finish."""
        if self._handle is None:
            return
        if self.is_open:
            self._quiet.set()
            self._pinger.join()
            self._wait_until_unwatched([n for n in self.nodes if n not in self.lost][:1])
        self.detach()
        self.plan.cluster.release(self._handle)
        self._handle = None

    def _wait_until_unwatched(self, nodes: Sequence[str]) -> None:
        deadline = time.monotonic() + 3 * wire.PRESENCE_S
        with contextlib.suppress(NodestageError):
            for node in nodes:
                while self.call(node, "goodbye")["watched"] and time.monotonic() < deadline:
                    time.sleep(0.2)


def release_dead(cluster: Cluster) -> list[str]:
    """Release every allocation of which no agent is left, and name them."""
    dead = [h for h in cluster.list() if len(cluster.status(h).gone) == len(h.nodes)]
    for handle in dead:
        cluster.release(handle)
    return [handle.run for handle in dead]


def cancel(plan: Plan) -> bool:
    """Ask a job's live allocation for a checkpoint, and wait for it to end. False if none."""
    cluster = plan.cluster
    handle = next((h for h in cluster.list() if h.name == plan.request.name), None)
    if handle is None:
        return False
    gone = cluster.status(handle).gone
    links = [Link(cluster, handle, n, "cancel") for n in handle.nodes if n not in gone]
    for link in links:
        link.post("stop", how="cancel", lost=sorted(gone))
    deadline = time.monotonic() + _ENDING_S
    with contextlib.suppress(NodeLost):
        for link in links:
            while time.monotonic() < deadline:
                found = link.call("goodbye")
                if not (found["training"] or found["watched"]):
                    break
                time.sleep(0.2)
    cluster.release(handle)
    return bool(links)
