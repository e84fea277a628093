"""What TLS costs between two agents: for data, for a call, and for many nodes that call at once."""

import contextlib
import itertools
import multiprocessing
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from nodestage.control.certificate import new_token
from nodestage.node.net import rpc
from nodestage.node.net.server import Server
from nodestage.protocol.requests import Request
from nodestage.protocol.timing import Timing
from nodestage.system.checksums import crc32

PIECE_BYTES, PIECES, NODES = 16 << 20, 128, 512
TOKEN = new_token()


@dataclass(frozen=True)
class GetPiece(Request[int], name="piece"):
    pass


@dataclass(frozen=True)
class GetCpu(Request[float], name="cpu"):
    pass


def _serve(path, encrypt_data, pipe):
    with path.open("rb") as file:
        services, span = rpc.Services(), rpc.FileSpan(file, 0, PIECE_BYTES)
        services.add(GetPiece, lambda _: rpc.WithBody(PIECE_BYTES, [span]))
        services.add(GetCpu, lambda _: time.process_time())
        pipe.send(Server("127.0.0.1", TOKEN, services, Timing(), encrypt_data).port)
        pipe.recv()


@pytest.fixture
def piece(tmp_path):
    (tmp_path / "piece").write_bytes(os.urandom(PIECE_BYTES))
    return tmp_path / "piece"


@contextlib.contextmanager
def _server(piece, encrypt_data):
    """Run a server in another process, and yield a function that makes clients of it."""
    ours, theirs = multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork")
    (process := fork.Process(target=_serve, args=(piece, encrypt_data, theirs))).start()
    port = ours.recv()
    try:
        yield lambda: contextlib.closing(rpc.Client("127.0.0.1", port, TOKEN, 10))
    finally:
        ours.send(None)
        process.join()


def test_tls_for_data(piece, figures):
    """One stream, from the page cache to a receiver that checksums it and writes nothing."""
    expected, size_gb = crc32(piece.read_bytes()), PIECE_BYTES * PIECES / 1e9
    for name in ("plain", "tls") * 3:
        with _server(piece, name == "tls") as dial, dial() as client:
            sender, receiver, began = client.ask(GetCpu()), time.process_time(), time.monotonic()
            for _ in range(PIECES):
                found = 0
                for chunk in client.body(client.ask(GetPiece())):
                    found = crc32(chunk, found)
                assert found == expected
            figures.note(f"{name}, GB/s", size_gb / (time.monotonic() - began))
            figures.note(f"{name}, receiver s/GB", (time.process_time() - receiver) / size_gb)
            figures.note(f"{name}, sender s/GB", (client.ask(GetCpu()) - sender) / size_gb)


def test_tls_handshakes(piece, figures, monkeypatch):
    """Every node of a large job makes its first call to the first node, all at once."""

    def from_its_own_address(target, limit_s):  # so many from one address would be a crowd
        high, low = divmod(next(numbers), 250)
        return connect(target, limit_s, (f"127.1.{high}.{low + 1}", 0))

    connect, numbers = socket.create_connection, itertools.count()
    monkeypatch.setattr(socket, "create_connection", from_its_own_address)
    for _ in range(3):
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(NODES) as pool:
            dial = stack.enter_context(_server(piece, False))
            meter, *clients = (stack.enter_context(dial()) for _ in range(NODES + 1))
            before, began = meter.ask(GetCpu()), time.monotonic()
            assert all(pool.map(lambda client: client.ask(GetCpu()), clients))
            figures.note("seconds", time.monotonic() - began)
            figures.note("server ms a first call", (meter.ask(GetCpu()) - before) * 1000 / NODES)
            before = meter.ask(GetCpu())
            assert all(client.ask(GetCpu()) for client in clients)
            figures.note("server ms a later call", (meter.ask(GetCpu()) - before) * 1000 / NODES)
