"""Calls between agents: a request as one line of JSON, its reply as another, then any bytes.

A caller must prove that it holds the run's token.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO, Generic, NamedTuple, TypeVar

from nodestage.protocol.codec import decode, encode
from nodestage.protocol.requests import Request

if TYPE_CHECKING:  # the remote shell's client has to start fast
    from nodestage.protocol.timing import Timing

R = TypeVar("R")
Q = TypeVar("Q", bound=Request[Any])

_NONCE_BYTES = 32
_LONGEST_LINE = 64 << 20
_BUFFER_BYTES = 512 << 10  # it stays in a core's cache from the socket to the file


def _proof(token: str, nonce: bytes) -> bytes:
    return hmac.digest(token.encode(), nonce, "sha256")


class FileSpan(NamedTuple):
    """Some of a file, which the kernel sends by itself. What the file lacks is sent as zeros."""

    file: BinaryIO
    offset: int
    length: int


Body = Iterable[bytes | FileSpan]


class WithBody(Generic[R]):
    """A reply, and bytes to send after it. The reply must tell the caller how many to read."""

    def __init__(self, reply: R, chunks: Body) -> None:
        self.reply = reply
        self.chunks = chunks


class Services:
    """The requests that a server answers, each with its handler."""

    def __init__(self) -> None:
        self._handlers: dict[str, tuple[type[Request[Any]], Callable[[Any], object]]] = {}

    def add(self, kind: type[Q], handler: Callable[[Q], object]) -> None:
        """Answer with what `handler` returns: the request's reply, a `WithBody` of it, or None.

        It replaces any earlier handler, and is called in one thread for each connection.
        """
        self._handlers[kind.name] = kind, handler

    def call(self, request: Request[Any]) -> Any:
        """Return what the request's handler returns."""
        return self._handlers[request.name][1](request)

    def answer(self, line: bytes) -> tuple[object, Body]:
        """Return the encoded reply and its body. A request that has no handler yet gets None."""
        name, fields = json.loads(line)
        if name not in self._handlers:
            return None, ()
        reply = self.call(decode(self._handlers[name][0], fields))
        if isinstance(reply, WithBody):
            return encode(reply.reply), reply.chunks
        return encode(reply), ()


def listen(address: str, token: str, services: Services, timing: Timing) -> socketserver.TCPServer:
    """Answer requests on a free port, until the process ends."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = timing.idle_connection_s
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with contextlib.suppress(OSError, ValueError):
                nonce = os.urandom(_NONCE_BYTES)
                self.wfile.write(nonce)
                expected = _proof(token, nonce)
                if not hmac.compare_digest(self.rfile.read(len(expected)), expected):
                    return
                while line := self.rfile.readline(_LONGEST_LINE):
                    reply, body = services.answer(line)
                    self.wfile.write(json.dumps(reply).encode() + b"\n")
                    for chunk in body:
                        if isinstance(chunk, FileSpan):
                            sent = self.connection.sendfile(*chunk)
                            chunk = bytes(chunk.length - sent)
                        self.wfile.write(chunk)

    class ThreadedServer(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 1024

    server = ThreadedServer((address, 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True, name="serve").start()
    return server


class Client:
    """One connection to a server, made on first use and again after a failure."""

    def __init__(self, address: str, port: int, token: str, timeout_s: float) -> None:
        self.own_address = ""  # the one by which this host was last seen to reach the peer
        self._peer = (address, port)
        self._timeout_s = timeout_s
        self._token = token
        self._stream: Any = None
        self._buffer = memoryview(b"")
        self._socket: socket.socket | None = None

    def ask(self, request: Request[R]) -> R | None:
        """Return the reply, or None if the peer is out of reach or does not serve this yet."""
        answer = self._exchange([request.name, encode(request)])
        reply: R | None = None if answer is None else decode(request.reply_type, answer)
        return reply

    def _exchange(self, request: object) -> object:
        """Return the peer's answer, or None if it cannot be reached just now."""
        try:
            if self._stream is None:
                connection = self._socket = socket.create_connection(self._peer, self._timeout_s)
                self._stream = connection.makefile("rwb")
                self.own_address = connection.getsockname()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._stream.write(_proof(self._token, self._stream.read(_NONCE_BYTES)))
            self._stream.write(json.dumps(request).encode() + b"\n")
            self._stream.flush()
            answer: object = json.loads(self._stream.readline(_LONGEST_LINE))
        except (OSError, ValueError):
            self.close()
            return None
        return answer

    def body(self, size_bytes: int) -> Iterator[memoryview]:
        """Yield the next bytes after a reply, in one buffer that each step overwrites.

        Raises ConnectionError if they do not come.
        """
        self._buffer = self._buffer or memoryview(bytearray(_BUFFER_BYTES))
        while size_bytes:
            try:
                count = self._stream.readinto(self._buffer[:size_bytes])
            except (OSError, ValueError) as error:
                raise ConnectionError from error
            if not count:
                raise ConnectionError
            size_bytes -= count
            yield self._buffer[:count]

    def interrupt(self) -> None:
        """End a read that is under way. Call it from another thread."""
        if connection := self._socket:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for each in filter(None, (self._stream, self._socket)):
            with contextlib.suppress(OSError):
                each.close()
        self._stream = self._socket = None
