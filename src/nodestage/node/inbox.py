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
        """How long the mailbox may go unused in a long step.

        The first node has no such pause, so a request to stop reaches the coordinator at once.
        """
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
    """The first node's inbox. It also writes the others' events, and tells them of messages."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._folder = context.mailbox / RELAY
        self._journal = Journal(self._folder / JOURNAL, context.journal.scrubber)
        self._journal.hold_s = self._timing.heartbeat_s / 2
        self._since_take = Deadline(self._timing.quiet_s)
        self._keep_alive: Message | None = None
        self._with_messages: set[int] = set()  # the nodes that have yet to be told
        self._lock = threading.Lock()
        context.network.serve(HeldEvents, self._answer)
        in_background(self._take_notes, "relay")

    def take(self, period_s: float) -> list[Message]:
        self._since_take.restart()
        for message in (messages := super().take(period_s)):
            if message.step == KeepAlive.name:
                self._keep_alive = message
        return messages

    def _take_notes(self) -> None:
        """Keep reading the relay's inbox, for the nodes that have a message."""
        inbox = self._folder / INBOX
        while True:
            with contextlib.suppress(OSError):
                for name in filter(str.isdecimal, os.listdir(inbox)):
                    (inbox / name).unlink()
                    with self._lock:
                        self._with_messages.add(int(name))
            time.sleep(self._timing.heartbeat_s / 2)

    def _answer(self, held: HeldEvents) -> RelayNews | None:
        """Queue a node's events and return its news, or None if the disk or this agent stalls."""
        self._journal.emit(held)
        if self._journal.unwritten_s > self._timing.quiet_s or self._since_take.expired:
            return None
        with self._lock:
            has_message = held.node in self._with_messages
            self._with_messages.discard(held.node)
        return RelayNews(has_message, self._keep_alive)


class RelayedInbox(Inbox):
    """Any other node's inbox. It is rarely looked into for as long as the first node answers."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._answered = Deadline(0)
        self._look_now = threading.Event()
        self._keep_alive: Message | None = None
        self._last_taken: Message | None = None
        in_background(self._report, "relay")

    @property
    def quiet_s(self) -> float:
        return self._timing.quiet_s if self._answered.expired else self._timing.resting_s

    def take(self, period_s: float) -> list[Message]:
        if self._look_now.is_set():
            self._look_now.clear()
            period_s = 0
        latest = self._keep_alive
        relayed = [latest] if latest and latest != self._last_taken else []
        self._last_taken = latest
        return relayed + super().take(period_s)

    def _report(self) -> None:
        context, sent = self._context, 0
        Deadline().wait_for(lambda: context.network.peers)
        first = context.network.dial(0)
        while True:
            written, events = context.journal.held(since=sent)
            if news := first.ask(HeldEvents(context.index, written, events)):
                sent = events[-1]["n"] + 1 if events else sent
                self._keep_alive = news.keep_alive
                if news.has_message or self._answered.expired:  # a lost answer may have said so
                    self._look_now.set()
            self._answered = Deadline(self._timing.quiet_s if news else 0)
            time.sleep(self._timing.heartbeat_s)
