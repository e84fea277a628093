import contextlib
import json
import os
import random
import socket
import ssl
import threading
import time
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import pytest

from nodestage.control.certificate import new_token
from nodestage.errors import NodestageError
from nodestage.node.net import admission, rpc
from nodestage.node.net.server import Server
from nodestage.node.net.tls import tls_context
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.peers import GetIndex
from nodestage.protocol.replies import Interface, Peer
from nodestage.protocol.requests import Request
from nodestage.protocol.steps import Listen, SetPeers, StageAll
from nodestage.protocol.timing import Timing
from support import write_tree

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

TOKEN, OTHER_TOKEN = new_token(), new_token()
DOWNLOAD = b'["download", {}]\n'
CONTENT = b"the bytes of a dataset"


@dataclass(frozen=True)
class Describe(Request[Interface], name="describe"):
    address: str


@dataclass(frozen=True)
class Download(Request[int], name="download"):
    pass


class Site:
    """A server on loopback that sends CONTENT, and callers of every kind."""

    def __init__(self, stack):
        self._stack, self.services, self.heard = stack, rpc.Services(), []
        self.send([CONTENT], len(CONTENT))

    def closing(self, thing):
        return self._stack.enter_context(contextlib.closing(thing))

    def send(self, chunks, size, **how):
        self.services.add(
            Download, lambda asked: self.heard.append(asked) or rpc.WithBody(size, chunks, **how)
        )

    def listen(self, encrypt_data=False, limit_s=10):
        timing = replace(Timing(), quick_call_s=limit_s, long_poll_s=0.01, heartbeat_s=0.01)
        server = Server("127.0.0.1", TOKEN, self.services, timing, encrypt_data)
        self.port = self.closing(server).port
        return self

    def at(self, port):
        """The same callers, for an agent that the test has started."""
        other = Site(self._stack)
        other.port = port
        return other

    def client(self, token=TOKEN, port=None):
        return self.closing(rpc.Client("127.0.0.1", port or self.port, token, 10))

    def plain(self):
        return self.closing(socket.create_connection(("127.0.0.1", self.port), 10))

    def secure(self, context=None):
        context = context or tls_context(TOKEN, server=False)
        return self.closing(context.wrap_socket(self.plain()))

    def tap(self):
        """Return the port of a relay to the server, and all the bytes that pass through it."""

        def copy(source, target):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    seen.extend(data)
                    target.sendall(data)

        def relay():
            with contextlib.suppress(OSError):
                while True:
                    ends = self.closing(listener.accept()[0]), self.plain()
                    for pair in (ends, ends[::-1]):
                        threading.Thread(target=copy, args=pair, daemon=True).start()

        seen, listener = bytearray(), self.closing(socket.create_server(("127.0.0.1", 0)))
        threading.Thread(target=relay, daemon=True).start()
        return listener.getsockname()[1], seen


@pytest.fixture
def site():
    with contextlib.ExitStack() as stack:
        yield Site(stack)


def download(client):
    return b"".join(map(bytes, client.body(client.ask(Download()))))


def answer_to(connection, data):
    """Return all that the server sends before it hangs up."""
    answer = b""
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        connection.sendall(data)
        while more := connection.recv(1 << 16):
            answer += more
    return answer


def test_a_request_gets_none_until_it_is_served_and_then_its_typed_reply(site):
    client = site.listen().client()
    assert client.ask(Describe("127.0.0.1")) is None
    site.services.add(Describe, lambda request: Interface("lo", request.address))
    assert client.ask(Describe("127.0.0.1")) == Interface("lo", "127.0.0.1")


@pytest.mark.parametrize("encrypt_data", [False, True])
def test_a_body_follows_its_reply_and_a_short_file_is_padded(site, tmp_path, encrypt_data):
    (tmp_path / "file").write_bytes(content := os.urandom(1_200_000))
    file, client = site.closing((tmp_path / "file").open("rb")), site.listen(encrypt_data).client()
    site.send([b"a\n", rpc.FileSpan(file, 0, 0), rpc.FileSpan(file, 3, 1_200_000)], 1_200_002)
    for _ in range(2):
        assert download(client) == b"a\n" + content[3:] + bytes(3)


@pytest.mark.parametrize("encrypt_data", [False, True])
def test_the_rest_of_a_body_never_passes_for_the_next(site, encrypt_data):
    client = site.listen(encrypt_data).client()
    next(client.body(client.ask(Download()) - 5))
    assert client.ask(Download()) is None
    assert download(client) == CONTENT
    site.send([bytes(1 << 20)], 1 << 20)
    next(client.body(client.ask(Download())))
    site.send([CONTENT], len(CONTENT))
    assert download(client) == CONTENT


@pytest.mark.parametrize(
    ("encrypt_data", "is_control"), [(False, False), (False, True), (True, False)]
)
def test_only_data_is_ever_in_the_clear(site, encrypt_data, is_control):
    site.send([CONTENT], len(CONTENT), is_control=is_control)
    port, seen = site.listen(encrypt_data).tap()
    assert download(site.client(port=port)) == CONTENT
    assert b"download" not in seen
    assert (CONTENT in seen) == (not encrypt_data and not is_control)


def test_another_run_s_agent_hears_no_request(site):
    assert (site.listen().client(OTHER_TOKEN).ask(Download()), site.heard) == (None, [])
    trusting = tls_context.__wrapped__(OTHER_TOKEN, server=True)
    trusting.verify_mode = ssl.CERT_NONE
    listener = site.closing(socket.create_server(("127.0.0.1", 0)))
    client = site.client(port=listener.getsockname()[1])
    (asking := threading.Thread(target=client.ask, args=(Download(),))).start()
    with pytest.raises(ssl.SSLError, match="ALERT"):
        trusting.wrap_socket(listener.accept()[0], server_side=True)
    asking.join()


@pytest.mark.parametrize("has_certificate", [False, True])
def test_a_caller_without_the_run_s_key_is_not_heard(site, has_certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if has_certificate:
        context = tls_context.__wrapped__(OTHER_TOKEN, server=False)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    assert (answer_to(site.listen().secure(context), DOWNLOAD), site.heard) == (b"", [])
    assert download(site.client()) == CONTENT


def test_a_stranger_s_bytes_get_nothing(site):
    site.listen()
    noise = random.Random(0).randbytes(1 << 20)
    for data in (DOWNLOAD * 2, b"GET / HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n", b"0" * 32, noise):
        assert answer_to(site.plain(), data) == b""
    assert len(answer_to(site.plain(), b"\x16\x03\x01\xff\xff" + noise)) <= 7  # a TLS alert
    assert site.heard == [] and download(site.client()) == CONTENT


def test_a_ticket_is_good_once_and_only_for_what_was_asked_over_tls(site):
    control, data = site.listen().secure(), site.plain()
    control.sendall(DOWNLOAD)
    _, mark, ticket = json.loads(control.recv(1000))
    assert answer_to(site.plain(), ticket[::-1].encode()) == b""
    data.sendall(ticket.encode() + DOWNLOAD)
    expected = mark.encode() + CONTENT
    assert site.closing(data.makefile("rb")).read(len(expected)) == expected
    assert answer_to(site.plain(), ticket.encode()) == b""
    control.close()
    assert (answer_to(data, DOWNLOAD), len(site.heard)) == (b"", 1)


def test_a_peer_s_malformed_or_oversized_message_ends_only_its_connection(site, monkeypatch):
    monkeypatch.setattr(rpc, "LONGEST_LINE", 200_000)
    site.services.add(Describe, site.heard.append)
    client = site.listen().client()
    assert client.ask(Describe("first")) is None
    lines = [b"", b"\xff", b"7", b"[[], {}]", b'["describe", {"address": 1}]', b'["download", 1]']
    for line in (*lines, b"[" * 100_000, DOWNLOAD.strip() + b" " * 200_000):
        assert answer_to(site.secure(), line + b"\n") == b""
    assert site.heard == [Describe("first")] and download(client) == CONTENT


@pytest.mark.parametrize("start", [b"a", b"\x16\x03\x01\x10\x00"])
def test_a_caller_that_drips_bytes_is_dropped_at_the_limit(site, start):
    connection = site.listen(limit_s=0.2).plain()
    connection.sendall(start)
    with pytest.raises(ConnectionError):
        for _ in range(25):
            time.sleep(0.1)
            connection.sendall(b"\x01")


def test_a_crowd_of_silent_callers_holds_few_threads_and_keeps_no_peer_out(site, monkeypatch):
    monkeypatch.setattr(admission, "MOST_UNPROVEN", 20)
    early = site.listen(limit_s=25).client()
    assert download(early) == CONTENT
    before, crowd = threading.active_count(), [site.plain() for _ in range(30)]
    assert download(site.client()) == download(early) == CONTENT
    assert crowd[0].recv(1) == b"" and threading.active_count() <= before + 22


def test_many_nodes_that_are_slow_to_be_heard_wait_their_turn(site, monkeypatch):
    monkeypatch.setattr(admission, "MOST_UNPROVEN", 20)
    monkeypatch.setattr(admission, "_GRACE_S", 0)
    target = "127.0.0.1", site.listen(limit_s=25).port
    nodes = [socket.create_connection(target, 10, (f"127.0.0.{n}", 0)) for n in range(2, 27)]
    time.sleep(0.2)
    for node in nodes:
        with tls_context(TOKEN, server=False).wrap_socket(node) as secure:
            secure.sendall(b'["unknown", {}]\n')
            assert json.loads(secure.recv(100))[0] is None


def test_the_certificate_holds_whatever_a_node_s_clock_says(site):
    shown = site.listen().secure().getpeercert()
    assert ssl.cert_time_to_seconds(shown["notBefore"]) < 0
    assert ssl.cert_time_to_seconds(shown["notAfter"]) > datetime(9000, 1, 1).timestamp()


def test_a_token_of_the_last_release_is_refused_with_what_to_do():
    with pytest.raises(NodestageError, match=r"An earlier release .* run it with one release"):
        Server("127.0.0.1", "0f" * 32, rpc.Services(), Timing(), False)


def listening_ports(pid):
    links = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(descriptor))
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()]
    own = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
    return [int(row[1].partition(":")[2], 16) for row in own]


def test_training_agents_have_one_port_each_and_bad_callers_do_their_job_no_harm(site, project):
    def call_them(agents):
        for node in agents.nodes:
            project.wait_for_note(node)
        pids = {argv[4]: pid for pid, argv in project.processes().items() if argv[2:3] == ["agent"]}
        token, asked = agents.plan.request.secrets.token, f'["{GetIndex.name}", {{}}]\n'.encode()
        outsider = tls_context.__wrapped__(OTHER_TOKEN, server=False)
        outsider.verify_mode = ssl.CERT_NONE
        for index, node in enumerate(agents.nodes):
            (port,) = listening_ports(pids[node])
            agent = site.at(port)
            assert answer_to(agent.plain(), asked * 4) == b""
            assert answer_to(agent.secure(outsider), asked) == b""
            for line in (b"\xff\n", asked.replace(b"{}", b"1"), bytes(rpc.LONGEST_LINE)):
                assert answer_to(agent.secure(tls_context(token, server=False)), line) == b""
            assert agent.client(token).ask(GetIndex()) == index

    def meanwhile(agents):
        try:
            call_them(agents)
        finally:
            (project.notes / "go").touch()

    script = "(notes / node).touch(); until((notes / 'go').exists)"
    project.set(cluster={"nodes": "a:1,b:1"}).script(script, restarts=0)
    assert project.attempt(meanwhile).status is AttemptStatus.COMPLETED


@pytest.mark.parametrize("encrypt_data", [False, True])
def test_the_job_s_key_decides_whether_data_crosses_in_the_clear(site, project, encrypt_data):
    project.dataset(write_tree(project.folder / "source", {"a-file-name": CONTENT.decode()}))
    project.set(cluster={"nodes": "a:1,b:1", "encrypt_data": encrypt_data})
    with project.agents() as agents:
        heard = agents.ask_all(lambda _: Listen())
        taps = [site.at(each.port).tap() for each in heard]
        peers = [Peer(n, "lo", "127.0.0.1", port) for n, (port, _) in enumerate(taps)]
        agents.ask_all(lambda _: SetPeers(peers))
        copies = [each["data"] for each in agents.ask_all(lambda _: StageAll())]
    seen = b"".join(bytes(each) for _, each in taps)
    assert sum(copy.peer_bytes for copy in copies) == len(CONTENT)
    assert (CONTENT in seen) == (not encrypt_data) and b"a-file-name" not in seen
