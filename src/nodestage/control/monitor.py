"""Looking in on a live job from any terminal. It changes nothing, and holds no agent up."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from typing import Any

from nodestage.clusters import Backend, Handle
from nodestage.control.agent_client import AgentClient
from nodestage.errors import NodestageError
from nodestage.protocol.codec import Json
from nodestage.protocol.mailbox import MONITOR
from nodestage.system.parallel import in_parallel, within

_ANSWER_S = 15.0
_STACKS_S = 90.0
_FOLLOW_EVERY_S = 0.3


def find_live(cluster: Backend, name: str) -> JobMonitor | None:
    """The job's allocation, unless it has none of which an agent is left or can still start."""
    for handle in cluster.list():
        if handle.name.startswith(name) and not (found := JobMonitor(cluster, handle)).is_over:
            return found
    return None


class JobMonitor:
    def __init__(self, cluster: Backend, handle: Handle) -> None:
        self._cluster = cluster
        self._handle = handle
        self._status = cluster.status(handle)
        self._cursors = dict.fromkeys(handle.nodes, 0)

    @property
    def is_over(self) -> bool:
        return set(self._status.gone) == set(self._handle.nodes)

    def _name(self, slot: str) -> str:
        return self._status.hosts.get(slot, slot)

    def _running(self) -> list[str]:
        status = self._status
        return [s for s in self._handle.nodes if s not in status.gone and s not in status.waiting]

    def _ask(self, slot: str, limit_s: float, step: str, **args: Any) -> Any:
        link = AgentClient(self._cluster, self._handle, slot, MONITOR)
        link.name = self._name(slot)
        try:
            return within(limit_s, lambda: link.call(step, **args), "its agent")
        finally:
            link.hung_up = True

    def nodes(self) -> list[Json]:
        """Each has a `name`, a `state` and a `detail`, and whatever its agent adds."""

        def look(slot: str) -> Json:
            if why := self._status.gone.get(slot):
                return {"state": "gone", "detail": why}
            if why := self._status.waiting.get(slot):
                return {"state": "waiting", "detail": why}
            try:
                found: Json = self._ask(slot, _ANSWER_S, "goodbye")
            except NodestageError as error:
                return {"state": "silent", "detail": str(error)}
            usual = {"state": "running" if found["training"] else "idle", "detail": ""}
            return {**usual, "watched": found["watched"], **(found.get("standing") or {})}

        slots = self._handle.nodes
        found = zip(slots, in_parallel(look, slots), strict=True)
        return [{"name": self._name(slot), **each} for slot, each in found]

    def stacks(self) -> dict[str, list[Json] | None]:
        def ask(slot: str) -> list[Json] | None:
            try:
                return list(self._ask(slot, _STACKS_S, "stacks", request=uuid.uuid4().hex))
            except NodestageError:
                return None

        slots = self._running()
        return dict(zip(map(self._name, slots), in_parallel(ask, slots), strict=True))

    def new_lines(self) -> list[Json]:
        """What the ranks have printed since the last call, as far as the journals hold it."""

        def read(slot: str) -> list[Json]:
            lines, began = [], time.monotonic()
            while time.monotonic() - began < _ANSWER_S:
                try:
                    events, cursor = self._cluster.read(self._handle, slot, self._cursors[slot])
                except NodestageError:
                    break
                read_bytes, self._cursors[slot] = cursor - self._cursors[slot], cursor
                for event in (each for each in events if each["kind"] == "log"):
                    where = {"node": self._name(slot), "rank": event["rank"]}
                    lines += [{**where, "text": text} for text in event["lines"]]
                if not read_bytes:
                    break
            return lines

        slots = [slot for slot in self._handle.nodes if slot not in self._status.waiting]
        return [line for lines in in_parallel(read, slots) for line in lines]

    def follow(self) -> Iterator[Json]:
        """Until the allocation ends."""
        while not self.is_over:
            time.sleep(_FOLLOW_EVERY_S)
            self._status = self._cluster.status(self._handle)
            yield from self.new_lines()
