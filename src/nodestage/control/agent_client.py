"""The flow's connection to one agent: it sends steps, and reads the journal for their replies."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nodestage.clusters import Backend, Handle
from nodestage.control import protocol_v1
from nodestage.control.journal_reader import JournalReader
from nodestage.errors import LeftAlone, NodeLost, NodestageError, Stopped, Unreachable
from nodestage.protocol.codec import Malformed, decode
from nodestage.protocol.events import Event, Heartbeat, Reply
from nodestage.protocol.mailbox import QUIET_AFTER_S, ExitReason, Message
from nodestage.protocol.steps import KeepAlive, Probe, Renew, RunRanks, Step
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline, Interval

R = TypeVar("R")
OnEvent = Callable[[Event], None]

_STATUS_EVERY_S = 0.5


@dataclass
class _Call:
    """One step that is waiting for its reply."""

    step: Step[Any]
    message: Message
    on_event: OnEvent
    silence: Deadline  # since the last event, not counting the time with no connection
    unreachable: Deadline
    suspicion: Deadline  # since the last event
    age: Deadline = field(default_factory=Deadline)
    sent: bool = False
    connection_error: NodestageError | None = None
    over: threading.Event = field(default_factory=threading.Event)
    # The end of the first node's call. Until then, this one's journal is read rarely.
    quiet_until: threading.Event | None = None

    @property
    def is_long(self) -> bool:
        return self.sent and self.age.elapsed_s > QUIET_AFTER_S

    @property
    def is_quiet(self) -> bool:
        return self.quiet_until is not None and not self.quiet_until.is_set()


class AgentClient:
    """Sends steps to one agent, and follows its journal for their replies.

    `ask` takes one step at a time. `tell` may be called meanwhile, from any thread.
    """

    def __init__(
        self, cluster: Backend, handle: Handle, slot: str, caller: str, timing: Timing
    ) -> None:
        self.name = slot  # until the host is known
        self.closed = threading.Event()
        self.suspected = False  # its peers have given it up
        self.reached_at = time.monotonic()
        self.witnesses: list[AgentClient] = []  # the nodes that would notice its loss in training
        self.first: AgentClient | None = None  # the first node's client, unless this is it
        self.unknown_steps: frozenset[type[Step[Any]]] = frozenset()
        self._call: _Call | None = None  # the latest
        self._protocol: int | None = None  # until its first heartbeat is read
        self._training_heard_at = -math.inf
        self._renewal: Renew | None = None  # the last that was sent
        self._cluster = cluster
        self._handle = handle
        self._slot = slot
        self._caller = caller
        self._timing = timing
        self._journal = JournalReader(cluster, handle, slot)
        self._lock = threading.Lock()

    def tell(self, step: Step[None]) -> None:
        """Send a step that gets no reply."""
        self._send(step, step.message(self._caller))

    def keep_alive(self, following: bool) -> None:
        """Send a heartbeat, unless the first node passes its own on to this one."""
        if not self._cluster.held(self._handle, self._slot):
            self.tell(KeepAlive(following=following))

    def renew(self, step: Renew) -> None:
        """Send credentials, unless the agent has these, or is too old to take any."""
        if step != self._renewal and self._protocol != 1:
            self.tell(step)
            self._renewal = step

    def ask(self, step: Step[R], on_event: OnEvent = lambda event: None) -> R:
        """Send a step, pass on the agent's events meanwhile, and return the step's reply."""
        timing = self._timing
        with self._lock:
            call = self._call = _Call(
                step,
                step.message(self._caller),
                on_event,
                Deadline(timing.silence_s),
                Deadline(timing.unreachable_s),
                Deadline(timing.suspect_s),
            )
            try:
                reply = self._await_reply(call)
            finally:
                call.over.set()
        if reply.error:
            raise reply.error.to_error().on(self.name)
        value = reply.value
        if self._protocol == 1:
            value = protocol_v1.translate_reply(step, value)
            if isinstance(step, Probe):
                self.unknown_steps = protocol_v1.unknown_steps(value)
        decoded: R = self._decode(step.reply_type, value)
        return decoded

    def _decode(self, kind: object, value: object) -> Any:
        try:
            return decode(kind, value)
        except Malformed as error:
            raise NodestageError(
                f"its agent is not understood ({error}). "
                "Use the release of nodestage that started the job."
            ).on(self.name) from None

    def _send(self, step: Step[Any], message: Message) -> None:
        if self._protocol == 1:
            message = protocol_v1.translate_message(step, message)
        self._cluster.send(self._handle, self._slot, message)

    def _await_reply(self, call: _Call) -> Reply:
        began = time.monotonic()
        status_check = Interval(_STATUS_EVERY_S, at_once=False)
        loss: NodeLost | None = None
        for _ in Deadline().polls(stop=self.closed):
            while not self.closed.is_set() and (events := self._exchange(call)):
                for event in events:
                    if isinstance(event, Reply) and event.id == call.message.id:
                        return event
                if self._goes_quiet(call):
                    break
            if loss:  # only now, after one more read for what it said last
                raise loss
            if status_check.due():
                loss = self._loss_known_to_cluster()
            loss = loss or self._loss_by_silence(call, began)
            if not loss and self._goes_quiet(call) and call.quiet_until:
                call.quiet_until.wait(self._timing.quiet_s)
        raise Stopped("no longer following this node.").on(self.name)

    def _goes_quiet(self, call: _Call) -> bool:
        """Whether to pause between reads. The nodes tend to end a long step with the first."""
        if self._timing.quiet_s and call.is_long and not call.quiet_until and self.first:
            first_call = self.first._call
            call.quiet_until = first_call.over if first_call else None
        return call.is_quiet

    def _exchange(self, call: _Call) -> list[Event]:
        """Send the message if need be, and return the journal's new events."""
        try:
            if self._protocol and not call.sent:
                self._send(call.step, call.message)
                call.sent = True
            is_relayed = self._timing.resting_s and call.is_long
            held = self._cluster.held(self._handle, self._slot) if is_relayed else None
            batch = self._journal.read(held, quiet=call.is_quiet)
        except NodestageError as error:  # a lapsed login too: the agent is none the worse
            call.connection_error = error
            call.silence.restart()
            return []
        call.unreachable.restart()
        self.reached_at = time.monotonic()
        events: list[Event] = []
        call.sent &= not batch.has_gap  # our reply may have been in it
        for record in batch.records:
            events.append(event := self._decode(Event, record))
            if isinstance(event, Heartbeat):
                self._protocol = event.protocol
            elif not isinstance(event, Reply):
                call.on_event(event)
        if events:
            call.silence.restart()
            call.suspicion.restart()
            if isinstance(call.step, RunRanks):
                self._training_heard_at = time.monotonic()
        return events

    def _loss_known_to_cluster(self) -> NodeLost | None:
        try:
            status = self._cluster.status(self._handle)
        except NodestageError:
            return None
        if not (why := status.gone.get(self._slot)):
            return None
        if (record := status.exits.get(self._slot)) and record.reason is ExitReason.IDLE:
            loss: NodeLost = LeftAlone(f"its agent has ended, as {record.text}.").on(self.name)
        else:
            loss = self._lost(why)
        loss.exit_message = why
        return loss

    def _loss_by_silence(self, call: _Call, began: float) -> NodeLost | None:
        """Raise a loss that is certain. Return one that one more read may yet disprove."""
        if self.suspected and call.suspicion.expired:
            raise self._lost("it has stopped answering. Check that it is up and can be reached.")
        if call.unreachable.expired:
            raise Unreachable(
                f"the node cannot be reached. {call.connection_error}",
                signature=f"{self.name} unreachable",
            ).on(self.name)
        if call.silence.expired and not self._is_heard_by_peers(began):
            limit_s = self._timing.silence_s
            return self._lost(
                f"its agent has been silent for {limit_s:.0f} s. Check that it is up."
            )
        return None

    def _lost(self, why: str) -> NodeLost:
        return NodeLost(f"the node was lost: {why}", signature=f"{self.name} lost").on(self.name)

    def _is_heard_by_peers(self, began: float) -> bool:
        """Whether it has joined an attempt in which a witness still trains without complaint.

        A journal on a shared disk may stall while its node trains on.
        """
        timing, now = self._timing, time.monotonic()
        joined = self._training_heard_at - began > timing.suspect_s
        heard = (now - each._training_heard_at < timing.silence_s / 2 for each in self.witnesses)
        return joined and any(heard)
