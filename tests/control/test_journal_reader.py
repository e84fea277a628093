"""A real journal, read through the relay and without it."""

import threading
from types import SimpleNamespace as Fake

from hypothesis import given, settings
from hypothesis import strategies as st

from nodestage.clusters.slurm.relay import RelayReader
from nodestage.clusters.transport import remote_helper
from nodestage.control.journal_reader import JournalReader
from nodestage.node.journal import Journal
from nodestage.protocol.codec import encode
from nodestage.protocol.events import Heartbeat, Notice
from nodestage.protocol.mailbox import JOURNAL
from nodestage.protocol.relay import HeldEvents
from nodestage.protocol.timing import Timing
from nodestage.system.redaction import Scrubber
from support import wait_for


class Node:
    def __init__(self, folder):
        self.journal = Journal(folder / JOURNAL, Scrubber([]))
        self.journal.hold_s = 600
        self.reports, self.seen = [], []
        self.beats, self.heard, self.has_hole = set(), set(), False
        self.said = self.sent = self.own_reads = 0

        def read_own(handle, slot, cursor, wait):
            self.own_reads += 1
            return remote_helper.read(str(folder), cursor, 0)

        self.reader = JournalReader(Fake(read=read_own), None, "b")
        self.relay = RelayReader(
            lambda cursor: (self.reports[cursor:], len(self.reports)),
            Timing(heartbeat_s=0, quiet_s=600),
        )
        self.say()
        self.write()

    def say(self):
        self.journal.emit(Notice(str(self.said)))
        self.said += 1

    def write(self):
        self.say()
        self.journal.flush()

    def report_without_an_answer(self):
        self.reports.append(encode(HeldEvents(1, *self.journal.held(since=self.sent))))

    def report(self):
        self.report_without_an_answer()
        self.sent = self.said

    def report_that_is_lost(self):
        self.sent, self.has_hole = self.said, True

    def beat(self):
        self.journal.emit(Heartbeat())
        self.beats.add(self.said)
        self.said += 1

    def _read(self, held, quiet):
        while (batch := self.reader.read(held, quiet=quiet)).records:
            assert not batch.has_gap
            self.seen += [int(record["text"]) for record in batch.records if "text" in record]
            self.heard |= {record["n"] for record in batch.records if "text" not in record}

    def read(self):
        self._read(self.relay.held(1), False)

    def read_quietly(self):
        self._read(self.relay.held(1), True)

    def read_without_the_relay(self):
        self._read(None, True)


ACTS = [act for name, act in vars(Node).items() if name[0] != "_"]


@settings(max_examples=100)
@given(st.lists(st.sampled_from(ACTS), max_size=25))
def test_each_event_comes_once_and_in_order_by_either_way(tmp_path_factory, acts):
    node = Node(tmp_path_factory.mktemp("mailbox"))
    for act in (*acts, Node.beat, Node.report, Node.read_quietly):
        act(node)
    assert node.said - 1 in node.heard
    if node.has_hole:
        node.write()
        node.read()
    assert node.seen == [number for number in range(node.said) if number not in node.beats]


def test_a_journal_is_not_read_while_the_relay_has_its_news(tmp_path):
    node = Node(tmp_path)
    node.read()
    node.own_reads = 0
    for _ in range(5):
        node.say()
        node.report()
        node.read_quietly()
    assert (node.seen[-1], node.own_reads) == (6, 0)


def test_what_the_relay_has_of_a_node_that_fell_silent_does_not_count():
    reports = [encode(Heartbeat()), encode(HeldEvents(1, 0, []))]
    relay = RelayReader(lambda cursor: (reports[cursor:], 2), Timing(quiet_s=1))
    assert relay.held(1) and not relay.held(2)
    wait_for(lambda: not relay.held(1))


def test_a_read_of_the_relay_that_stalls_holds_up_no_node_for_good():
    thawed, reports = threading.Event(), [encode(HeldEvents(1, 0, []))]
    relay = RelayReader(lambda cursor: thawed.wait() and (reports[cursor:], 1), Timing(quiet_s=1))
    assert not relay.held(1)
    thawed.set()
    wait_for(lambda: relay.held(1))


def test_a_journal_writes_what_it_holds_once_its_hold_is_shortened(tmp_path):
    node = Node(tmp_path)
    node.say()
    node.journal.hold_s = 0.01
    node.say()
    wait_for(lambda: node.journal.held(since=0) == (node.said, []))
