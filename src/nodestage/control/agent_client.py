"""The conversation with one agent."""

from __future__ import annotations

import math
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from nodestage import errors
from nodestage.clusters import Backend, Handle
from nodestage.errors import LeftAlone, NodeLost, NodestageError, Stopped, Unreachable
from nodestage.protocol.codec import Json
from nodestage.protocol.mailbox import HEARTBEAT_S

OnEvent = Callable[[Json], None]

# A short step is answered at once, and a long one costs little for each of many nodes.
_POLL_S, _SLOW_POLL_S = 0.01, 0.2
_STATUS_EVERY_S = 0.5
_SILENT_S = 40.0
_UNREACHABLE_S = 35.0
# If its peers have given a node up, this much silence is proof enough.
_SUSPECT_S = 3 * HEARTBEAT_S


class AgentClient:
    """One call at a time; `post` is always free."""

    def __init__(self, cluster: Backend, handle: Handle, slot: str, caller: str) -> None:
        self.name = slot  # until the host is known
        self.hung_up = self.suspected = False
        self.reached_at = time.monotonic()
        self.witnesses: list[AgentClient] = []  # the nodes that would notice its loss in training
        self._training_heard_at = -math.inf
        self._cluster = cluster
        self._handle = handle
        self._slot = slot
        self._caller = caller
        self._cursor = self._next_event = 0
        self._lock = threading.Lock()

    def _message(self, step: str, args: Json) -> Json:
        return {"id": uuid.uuid4().hex, "from": self._caller, "step": step, "args": args}

    def post(self, step: str, **args: Any) -> None:
        self._cluster.send(self._handle, self._slot, self._message(step, args))

    def call(self, step: str, on_event: OnEvent = lambda event: None, **args: Any) -> Any:
        """Ask for a step, pass on the agent's events meanwhile, and return the step's value."""
        with self._lock:
            reply = self._follow(self._message(step, args), on_event)
        if "error" in reply:
            raise errors.from_wire(reply["error"], prefix=f"{self.name}: ")
        return reply["value"]

    def _follow(self, message: Json, on_event: OnEvent) -> Json:
        began = spoke_at = heard_at = reached_at = checked_at = time.monotonic()
        sent = False
        gone = trouble = None
        while not self.hung_up:
            events: list[Json] = []
            try:
                if not sent:  # steps are repeatable, so a message that arrives twice does no harm
                    self._cluster.send(self._handle, self._slot, message)
                    sent = True
                events, self._cursor = self._cluster.read(self._handle, self._slot, self._cursor)
                reached_at = self.reached_at = time.monotonic()
            except NodestageError as error:  # a lapsed login too: the agent is none the worse
                heard_at, trouble = time.monotonic(), error
            for event in events:
                number = event.get("n", self._next_event - 1)
                sent = sent and number <= self._next_event  # our reply may have been in the gap
                self._next_event = number + 1
                if event["kind"] not in ("reply", "heartbeat"):
                    on_event(event)
            if events and message["step"] == "train":
                self._training_heard_at = time.monotonic()
            if reply := next((event for event in events if event.get("id") == message["id"]), None):
                return reply
            now = time.monotonic()
            if events:
                spoke_at = heard_at = now
                continue
            if gone and LeftAlone.LAST_WORDS in gone:
                raise LeftAlone(f"{self.name}: its agent has ended, as {LeftAlone.LAST_WORDS}.")
            if gone:  # only now, after one more read for its last words
                raise NodeLost(f"{self.name}: the node was lost: {gone}")
            if now - checked_at > _STATUS_EVERY_S:
                checked_at, gone = now, self._why_gone()
            if not gone and self.suspected and now - spoke_at > _SUSPECT_S:
                why = "it has stopped answering. Check that it is up and can be reached."
                raise NodeLost(f"{self.name}: the node was lost: {why}")
            if not gone and now - reached_at > _UNREACHABLE_S:
                raise Unreachable(f"{self.name}: the node cannot be reached. {trouble}")
            if not gone and now - heard_at > _SILENT_S and not self._is_vouched_for(began, now):
                gone = f"its agent has been silent for {_SILENT_S:.0f} s. Check that it is up."
            time.sleep(min(_POLL_S + (now - began) / 10, _SLOW_POLL_S))
        raise Stopped(f"{self.name}: no longer following this node.")

    def _is_vouched_for(self, began: float, now: float) -> bool:
        """A journal on a shared disk may stall while the node trains on, as its peers can tell."""
        joined = self._training_heard_at - began > _SUSPECT_S
        return joined and any(now - w._training_heard_at < _SILENT_S / 2 for w in self.witnesses)

    def _why_gone(self) -> str | None:
        try:
            return self._cluster.status(self._handle).gone.get(self._slot)
        except NodestageError:
            return None
