"""Calls between agents: a request as one line of JSON, its reply as another, then any bytes.

Requests and replies always travel over TLS, on which both ends show the run's certificate.

Unless the job encrypts its data, a body travels on a second, plain connection to the same port,
where the kernel can send files by itself. The caller opens it with a ticket, which came with a
reply and is good once. Nothing but that ticket is ever read from it. Each body on it begins with a
random mark that came with its reply, by which the caller knows the server and the body.
"""

from __future__ import annotations

import contextlib
import io
import json
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

from nodestage.node.net.tls import shut_down, tls_context
from nodestage.protocol.codec import Malformed, decode, encode
from nodestage.protocol.requests import Request

R = TypeVar("R")
Q = TypeVar("Q", bound=Request[Any])

TICKET_LENGTH = 32
LONGEST_LINE = 64 << 20
BUFFER_BYTES = 512 << 10  # it stays in a core's cache from the socket to the file


class FileSpan(NamedTuple):
    """Some of a file, which the kernel sends by itself. What the file lacks is sent as zeros."""

    file: BinaryIO
    offset: int
    length: int


Body = Iterable[bytes | FileSpan]


class WithBody(Generic[R]):
    """A reply, and bytes to send after it. The reply must tell the caller how many to read.

    With `is_control` they are encrypted whatever the job says. That is for bytes that the caller
    acts on, and does not merely store.
    """

    def __init__(self, reply: R, chunks: Body, *, is_control: bool = False) -> None:
        self.reply = reply
        self.chunks = chunks
        self.is_control = is_control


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

    def answer(self, line: bytes) -> tuple[object, WithBody[Any] | None]:
        """Return the encoded reply and its body. A request that has no handler yet gets None."""
        name, fields = _parse(tuple[str, object], line)
        if name not in self._handlers:
            return None, None
        reply = self.call(decode(self._handlers[name][0], fields))
        if isinstance(reply, WithBody):
            return encode(reply.reply), reply
        return encode(reply), None


def _parse(kind: object, line: bytes) -> Any:
    try:
        return decode(kind, json.loads(line))
    except RecursionError:
        raise Malformed("nested too deeply") from None


class _Link(NamedTuple):
    connection: socket.socket
    reader: io.BufferedReader


class Client:
    """One connection to a server, made on first use and again after a failure."""

    def __init__(
        self, address: str, port: int, token: str, timeout_s: float, connect_s: float | None = None
    ) -> None:
        self.own_address = ""  # the one by which this host was last seen to reach the peer
        self._peer = (address, port)
        self._timeout_s = timeout_s
        self._connect_s = connect_s or timeout_s
        self._tls = tls_context(token, server=False)
        self._control: _Link | None = None
        self._data: _Link | None = None
        self._body: _Link | None = None  # the one of those that has the last reply's body
        self._unread_bytes = 0
        self._buffer = memoryview(b"")

    def ask(self, request: Request[R]) -> R | None:
        """Return the reply, or None if the peer is out of reach or does not serve this yet."""
        answer = self._exchange([request.name, encode(request)])
        reply: R | None = None if answer is None else decode(request.reply_type, answer)
        return reply

    def _exchange(self, request: object) -> object:
        """Return the peer's answer, or None if it cannot be reached just now."""
        if self._unread_bytes:
            self.close()
        try:
            self._body = control = self._control or self._open_control()
            control.connection.sendall(json.dumps(request).encode() + b"\n")
            line = control.reader.readline(LONGEST_LINE)
            answer: object
            answer, mark, ticket = _parse(tuple[object, str, str], line)
            if mark:
                self._body = data = self._data or self._open_data(ticket)
                if data.reader.read(len(mark)) != mark.encode():
                    raise ConnectionError
        except (OSError, ValueError):
            self.close()
            return None
        return answer

    def _open_control(self) -> _Link:
        with socket.create_connection(self._peer, self._connect_s) as plain:
            plain.settimeout(self._timeout_s)
            self.own_address = plain.getsockname()[0]
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            secure = self._tls.wrap_socket(plain, do_handshake_on_connect=False)
        self._control = link = _Link(secure, secure.makefile("rb"))
        secure.do_handshake()
        return link

    def _open_data(self, ticket: str) -> _Link:
        plain = socket.create_connection(self._peer, self._timeout_s)
        self._data = link = _Link(plain, plain.makefile("rb"))
        plain.sendall(ticket.encode())
        return link

    def body(self, size_bytes: int) -> Iterator[memoryview]:
        """Yield the next bytes after a reply, in one buffer that each step overwrites.

        Raises ConnectionError if they do not come.
        """
        self._buffer = self._buffer or memoryview(bytearray(BUFFER_BYTES))
        while size_bytes:
            self._unread_bytes, link = size_bytes, self._body
            try:
                count = link.reader.readinto(self._buffer[:size_bytes]) if link else 0
            except (OSError, ValueError) as error:
                raise ConnectionError from error
            if not count:
                raise ConnectionError
            self._unread_bytes = size_bytes = size_bytes - count
            yield self._buffer[:count]

    def interrupt(self) -> None:
        """End a read that is under way. Call it from another thread."""
        for link in filter(None, (self._control, self._data)):
            shut_down(link.connection)

    def close(self) -> None:
        for link in filter(None, (self._control, self._data)):
            with contextlib.suppress(OSError):
                link.reader.close()
                link.connection.close()
        self._control = self._data = self._body = None
        self._unread_bytes = 0
