import contextlib
from dataclasses import dataclass

import pytest

from nodestage.node.net import rpc
from nodestage.protocol.replies import Interface
from nodestage.protocol.requests import Request
from nodestage.protocol.timing import Timing


@dataclass(frozen=True)
class Describe(Request[Interface], name="describe"):
    address: str


@dataclass(frozen=True)
class Download(Request[int], name="download"):
    pass


@pytest.fixture
def services():
    return rpc.Services()


@pytest.fixture
def dial(services):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(rpc.listen("127.0.0.1", "right", services, Timing()))
        stack.callback(server.shutdown)
        yield lambda token="right": stack.enter_context(
            contextlib.closing(rpc.Client(*server.server_address, token, 10))
        )


def test_a_request_gets_none_until_it_is_served_and_then_its_typed_reply(services, dial):
    client = dial()
    assert client.ask(Describe("127.0.0.1")) is None
    services.add(Describe, lambda request: Interface("lo", request.address))
    assert client.ask(Describe("127.0.0.1")) == Interface("lo", "127.0.0.1")


def test_a_body_follows_its_reply_on_a_connection_that_stays_usable(services, dial):
    services.add(Download, lambda request: rpc.WithBody(5, [b"ab", b"\ncd"]))
    client = dial()
    for _ in range(2):
        assert b"".join(map(bytes, client.body(client.ask(Download())))) == b"ab\ncd"


def test_a_caller_without_the_token_is_not_heard(services, dial):
    heard = []
    services.add(Download, lambda request: heard.append(request) or 0)
    assert (dial("wrong").ask(Download()), heard) == (None, [])
    assert (dial().ask(Download()), heard) == (0, [Download()])
