"""An agent's messages: those in its inbox, and in a large job those that the first node relays.

`protocol/relay.py` describes the relay.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time

from nodestage.node.context import Context
from nodestage.node.journal import Journal
from nodestage.protocol.codec import decode
from nodestage.protocol.mailbox import INBOX, JOURNAL, Message
from nodestage.protocol.relay import RELAY, HeldEvents, RelayNews
from nodestage.protocol.steps import KeepAlive
from nodestage.system.deadline import Deadline, Interval
from nodestage.system.parallel import in_background


def open_inbox(context: Context) -> Inbox:
    if not context.job.timing.resting_s:
        return Inbox(context)
    return RelayedInbox(context) if context.index else RelayingInbox(context)


class Inbox:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._timing = context.job.timing
        self._look = Interval(0)

    @property
    def quiet_s(self) -> float:
        """How long the mailbox may go unused in a long step. The first hears a stop for all."""
        return self._timing.quiet_s if self._context.index else 0.0

    def take(self, period_s: float) -> list[Message]:
        """Return the new messages. The folder is looked into once in `period_s`."""
        self._look.period_s = period_s
        if not self._look.due():
            return []
        inbox = self._context.mailbox / INBOX
        try:
            names = sorted(os.listdir(inbox))
            paths = [inbox / name for name in names if name.endswith(".json") and name[0] != "."]
            messages = [decode(Message, json.loads(path.read_text())) for path in paths]
            for path in paths:
                path.unlink()
        except OSError:
            return []  # training does not depend on the mailbox
        return messages


class RelayingInbox(Inbox):
    """The first node's, which also tends the relay's mailbox."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._folder = context.mailbox / RELAY
        self._journal = Journal(self._folder / JOURNAL, context.journal.scrubber)
        self._journal.hold_s = self._timing.heartbeat_s / 2
        self._tended = Deadline(self._timing.quiet_s)
        self._keep_alive: Message | None = None
        self._rung: set[int] = set()
        self._lock = threading.Lock()
        context.network.serve(HeldEvents, self._answer)
        in_background(self._take_rings, "rings")

    def take(self, period_s: float) -> list[Message]:
        self._tended.restart()
        for message in (messages := super().take(period_s)):
            if message.step == KeepAlive.name:
                self._keep_alive = message
        return messages

    def _take_rings(self) -> None:
        rings = self._folder / INBOX
        while True:
            with contextlib.suppress(OSError):
                for name in filter(str.isdecimal, os.listdir(rings)):
                    (rings / name).unlink()
                    with self._lock:
                        self._rung.add(int(name))
            time.sleep(self._timing.heartbeat_s / 2)

    def _answer(self, held: HeldEvents) -> RelayNews | None:
        """A node gets no answer unless its events reach the disk, and this agent hears the flow."""
        self._journal.emit(held)
        if self._journal.unwritten_s > self._timing.quiet_s or self._tended.expired:
            return None
        with self._lock:
            rung = held.node in self._rung
            self._rung.discard(held.node)
        return RelayNews(rung, self._keep_alive)


class RelayedInbox(Inbox):
    """Another node's, which is rarely looked into for as long as the first node answers."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._answered = Deadline(0)
        self._rung = threading.Event()
        self._keep_alive: Message | None = None
        self._kept_alive: Message | None = None  # the last that was taken
        in_background(self._report, "relay")

    @property
    def quiet_s(self) -> float:
        return self._timing.quiet_s if self._answered.expired else self._timing.resting_s

    def take(self, period_s: float) -> list[Message]:
        if self._rung.is_set():
            self._rung.clear()
            period_s = 0
        before, self._kept_alive = self._kept_alive, (latest := self._keep_alive)
        return ([latest] if latest and latest != before else []) + super().take(period_s)

    def _report(self) -> None:
        context, sent = self._context, 0
        Deadline().wait_for(lambda: context.network.peers)
        first = context.network.dial(0)
        while True:
            written, events = context.journal.held(since=sent)
            if news := first.ask(HeldEvents(context.index, written, events)):
                sent = events[-1]["n"] + 1 if events else sent
                self._keep_alive = news.keep_alive
                if news.rung or self._answered.expired:  # a lost answer may have had a ring in it
                    self._rung.set()
            self._answered = Deadline(self._timing.quiet_s if news else 0)
            time.sleep(self._timing.heartbeat_s)
