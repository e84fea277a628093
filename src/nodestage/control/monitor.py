"""Looking at a live job from any terminal. It changes nothing, and keeps no agent from ending."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from nodestage.clusters import Backend, Handle
from nodestage.control.agent_client import AgentClient
from nodestage.control.journal_reader import JournalReader
from nodestage.errors import NodestageError
from nodestage.protocol.codec import decode
from nodestage.protocol.events import Event, RankOutput
from nodestage.protocol.mailbox import MONITOR
from nodestage.protocol.replies import AgentStatus
from nodestage.protocol.stack_report import StackRecord
from nodestage.protocol.steps import GetStacks, GetStatus, Step
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_parallel, within

R = TypeVar("R")


class Absence(str, enum.Enum):
    """Why a node's agent gave no status."""

    WAITING = "waiting"
    GONE = "gone"
    SILENT = "silent"


@dataclass(frozen=True)
class NodeView:
    name: str
    status: AgentStatus | Absence
    detail: str = ""


@dataclass(frozen=True)
class LogLine:
    node: str | None  # not known of a stored log
    rank: int
    text: str


Choice = Callable[[list[LogLine]], list[LogLine]]


def find_live(cluster: Backend, name: str, timing: Timing) -> JobMonitor | None:
    """Return a monitor of the job's allocation, if an agent of it runs or can still start."""
    for handle in cluster.list():
        if handle.name.startswith(name):
            found = JobMonitor(cluster, handle, timing)
            if not found.is_over:
                return found
    return None


class JobMonitor:
    def __init__(self, cluster: Backend, handle: Handle, timing: Timing) -> None:
        self._cluster = cluster
        self._handle = handle
        self._timing = timing
        self._status = cluster.status(handle)
        self._journals = {slot: JournalReader(cluster, handle, slot) for slot in handle.nodes}

    @property
    def is_over(self) -> bool:
        return set(self._status.gone) == set(self._handle.nodes)

    def _name(self, slot: str) -> str:
        return self._status.hosts.get(slot, slot)

    def _ask(self, slot: str, step: Step[R], limit_s: float) -> R:
        agent = AgentClient(self._cluster, self._handle, slot, MONITOR, self._timing)
        agent.name = self._name(slot)
        try:
            return within(limit_s, lambda: agent.ask(step), "its agent")
        finally:
            agent.closed.set()

    def nodes(self) -> list[NodeView]:
        return in_parallel(self._view, self._handle.nodes)

    def _view(self, slot: str) -> NodeView:
        name = self._name(slot)
        if why := self._status.gone.get(slot):
            return NodeView(name, Absence.GONE, why)
        if why := self._status.waiting.get(slot):
            return NodeView(name, Absence.WAITING, why)
        try:
            return NodeView(name, self._ask(slot, GetStatus(), self._timing.monitor_s))
        except NodestageError as error:
            return NodeView(name, Absence.SILENT, str(error))

    def stacks(self) -> dict[str, list[StackRecord] | None]:
        """Ask each running node where its ranks are. One that does not answer has None."""

        def ask(slot: str) -> list[StackRecord] | None:
            try:
                return self._ask(slot, GetStacks(), 2 * self._timing.call_s)
            except NodestageError:
                return None

        absent = {*self._status.gone, *self._status.waiting}
        slots = [slot for slot in self._handle.nodes if slot not in absent]
        return dict(zip(map(self._name, slots), in_parallel(ask, slots), strict=True))

    def new_lines(self, choose: Choice = list) -> list[LogLine]:
        """Return what the ranks have printed since the last call, if the journals hold it.

        `choose` is applied again and again as a node's lines come in, so the rest is never held.
        """
        slots = [slot for slot in self._handle.nodes if slot not in self._status.waiting]
        found = in_parallel(lambda slot: self._new_lines_of(slot, choose), slots)
        return [line for lines in found for line in lines]

    def _new_lines_of(self, slot: str, choose: Choice) -> list[LogLine]:
        lines: list[LogLine] = []
        limit = Deadline(self._timing.monitor_s)
        while not limit.expired:
            try:
                held = self._cluster.held(self._handle, slot)
                records = self._journals[slot].read(held, quiet=not self.is_over).records
            except NodestageError:
                break
            if not records:
                break
            for event in (decode(Event, record) for record in records):
                if isinstance(event, RankOutput):
                    lines += [LogLine(self._name(slot), event.rank, text) for text in event.lines]
            lines = choose(lines)
        return lines

    def follow(self) -> Iterator[LogLine]:
        """Yield the ranks' lines as they come, until the allocation ends."""
        for _ in Deadline().polls(longest_pause_s=0.3):
            self._status = self._cluster.status(self._handle)
            yield from self.new_lines()
            if self.is_over:
                return
