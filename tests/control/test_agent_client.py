import collections
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Fake

import pytest

from nodestage.clusters import Status
from nodestage.clusters.transport import remote_helper
from nodestage.control import agent_client
from nodestage.control.agent_client import AgentClient
from nodestage.errors import LeftAlone, NodeLost, NodestageError
from nodestage.node import journal
from nodestage.protocol.attempt import Rendezvous
from nodestage.protocol.codec import encode
from nodestage.protocol.events import PROTOCOL, Heartbeat, Notice, Reply
from nodestage.protocol.mailbox import JOURNAL, ExitReason, ExitRecord
from nodestage.protocol.steps import FindFreePort, RunRanks
from nodestage.protocol.timing import Timing
from nodestage.system.redaction import Scrubber
from support import wait_for

HEARTBEAT = encode(Heartbeat(PROTOCOL))


@pytest.fixture
def small_journal(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "FILE_BYTES", 1000)
    return journal.Journal(tmp_path / JOURNAL, Scrubber([]))


def test_a_journal_stays_small_and_a_reader_that_keeps_up_misses_nothing(tmp_path, small_journal):
    seen, cursor = [], 0
    for number in range(200):
        small_journal.emit(Notice(str(number)))
        small_journal.flush()
        while number % 10 == 9 and (found := remote_helper.read(str(tmp_path), cursor, 0))[0]:
            seen += [int(event["text"]) for event in found[0] if "text" in event]
            cursor = found[1]
    assert seen == list(range(200))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2200


def test_a_step_is_asked_again_if_its_reply_has_left_the_journal(tmp_path, small_journal):
    def send(handle, slot, message):
        small_journal.emit(Reply(message.id, len(asked)))
        for _ in range(0 if asked else 200):
            small_journal.emit(Heartbeat(PROTOCOL))
            small_journal.flush()
        asked.append(message)

    asked = []
    small_journal.emit(Heartbeat(PROTOCOL))
    cluster = Fake(send=send, read=lambda *to: remote_helper.read(str(tmp_path), to[2], 1))
    assert AgentClient(cluster, None, "a", "test", Timing()).ask(FindFreePort()) == 1


def test_a_quiet_journal_gathers_its_events_until_one_is_awaited(tmp_path):
    quiet = journal.Journal(tmp_path / JOURNAL, Scrubber([]))
    quiet.hold_s = 600
    quiet.emit(Heartbeat(PROTOCOL))
    quiet.flush()
    cursor = remote_helper.read(str(tmp_path), 0, 0)[1]
    quiet.emit(Notice("held"))
    assert remote_helper.read(str(tmp_path), cursor, 0.1)[0] == []
    quiet.emit(Reply("id", 1))
    assert len(remote_helper.read(str(tmp_path), cursor, 30)[0]) == 2


def test_in_a_long_step_a_journal_is_read_rarely_until_the_first_node_is_done(monkeypatch):
    monkeypatch.setattr(agent_client, "QUIET_AFTER_S", 0)
    sent, reads, done = {}, collections.Counter(), threading.Event()

    def read(handle, slot, cursor, wait):
        time.sleep(0.005)
        reads[slot] += 1
        return [encode(Reply(sent[slot], 1)) if done.is_set() else HEARTBEAT], 0

    def send(handle, slot, message):
        sent[slot] = message.id

    cluster = Fake(read=read, send=send, status=lambda _: Status({}))
    a, b = (AgentClient(cluster, None, slot, "test", Timing(quiet_s=600)) for slot in "ab")
    b.first = a
    with ThreadPoolExecutor() as pool:
        pool.submit(a.ask, FindFreePort())
        wait_for(lambda: reads["a"])
        asked = pool.submit(b.ask, FindFreePort())
        wait_for(lambda: "b" in sent and reads["a"] > 50)
        read_by_then = reads["b"]
        done.set()
    assert asked.result() == 1 and read_by_then <= 3


@pytest.mark.parametrize("witness_hears", [True, False])
def test_a_stalled_journal_is_no_loss_while_a_peer_would_know(witness_hears):
    sent, began = {}, time.monotonic()

    def read(handle, slot, cursor, wait):
        time.sleep(0.01)
        age_s = time.monotonic() - began
        if age_s > 1.8:
            return [encode(Reply(sent[slot], {"failures": []}))], 0
        return [HEARTBEAT] * (age_s < 0.4 or (slot == "a" and witness_hears)), 0

    def send(handle, slot, message):
        sent[slot] = message.id

    cluster = Fake(read=read, send=send, status=lambda _: Status({}))
    a, b = (AgentClient(cluster, None, slot, "test", Timing().scaled(0.015)) for slot in "ab")
    b.witnesses = [a]
    with ThreadPoolExecutor() as pool:
        _, step = (pool.submit(each.ask, RunRanks(Rendezvous(1, "", 0))) for each in (a, b))
    if witness_hears:
        assert step.result().failures == []
    else:
        assert "has been silent" in str(step.exception())


@pytest.mark.parametrize(
    ("reason", "error"), [(ExitReason.IDLE, LeftAlone), (ExitReason.STUCK, NodeLost)]
)
def test_only_an_agent_that_exited_when_idle_was_left_alone(reason, error):
    status = Status({"a": "it ended"}, exits={"a": ExitRecord(reason, "whatever it says")})
    cluster = Fake(read=lambda *_: ([], 0), status=lambda _: status)
    with pytest.raises(NodeLost) as caught:
        AgentClient(cluster, None, "a", "test", Timing()).ask(FindFreePort())
    assert type(caught.value) is error


def test_an_agent_of_a_later_release_is_named_as_such():
    cluster = Fake(read=lambda *_: ([{"n": 0, "kind": "from the future"}], 0))
    with pytest.raises(NodestageError, match="release of nodestage that started the job"):
        AgentClient(cluster, None, "a", "test", Timing()).ask(FindFreePort())
