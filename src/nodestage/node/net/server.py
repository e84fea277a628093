"""An agent's one port. `rpc.py` describes what is said on it."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import socket
import ssl
import threading
from collections.abc import Iterator

from nodestage.node.net import rpc
from nodestage.node.net.admission import Caller, Unproven
from nodestage.node.net.tls import shut_down, tls_context
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline

_BACKLOG = 4096
_TLS_HANDSHAKE = b"\x16"  # the first byte of a client's hello
_SHORTAGE_PAUSE_S = 0.1


class Server:
    """Answers the run's agents on a free port, with a thread for each connection."""

    def __init__(
        self, address: str, token: str, services: rpc.Services, timing: Timing, encrypt_data: bool
    ) -> None:
        self._tls = tls_context(token, server=True)
        self._services = services
        self._timing = timing
        self._encrypt_data = encrypt_data
        self._unproven = Unproven()
        self._tickets: dict[bytes, queue.SimpleQueue[socket.socket]] = {}
        self._closed = threading.Event()
        self._listener = socket.create_server((address, 0), backlog=_BACKLOG)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_all, daemon=True, name="serve").start()

    def close(self) -> None:
        """Take no more connections."""
        self._closed.set()
        shut_down(self._listener)

    def _accept_all(self) -> None:
        with self._listener:
            while not self._closed.is_set():
                try:
                    self._accept()
                except (OSError, RuntimeError):  # no descriptor or thread is to be had just now
                    self._closed.wait(_SHORTAGE_PAUSE_S)

    def _accept(self) -> None:
        connection, (address, _) = self._listener.accept()
        self._unproven.add(caller := Caller(connection, address))
        try:
            threading.Thread(target=self._serve, args=(caller,), daemon=True).start()
        except RuntimeError:
            self._unproven.remove(caller)
            connection.close()
            raise

    def _serve(self, caller: Caller) -> None:
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
            stack.callback(lambda: caller.connection.close())
            try:
                ticket = self._greet(caller, Deadline(self._timing.quick_call_s))
            finally:
                self._unproven.remove(caller)
            caller.connection.settimeout(self._timing.idle_connection_s)
            if isinstance(caller.connection, ssl.SSLSocket):
                self._answer_all(caller.connection, stack)
            elif awaited := self._tickets.pop(ticket, None):
                awaited.put(caller.connection)
                stack.pop_all()

    def _greet(self, caller: Caller, deadline: Deadline) -> bytes:
        """Make the caller's connection a verified TLS one, or else return what may be a ticket."""
        plain = caller.connection
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.settimeout(deadline.remaining_s)
        if plain.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
            plain.settimeout(deadline.remaining_s)  # `ssl` applies it to the handshake as a whole
            caller.connection = secure = self._tls.wrap_socket(
                plain, server_side=True, do_handshake_on_connect=False
            )
            secure.do_handshake()
            return b""
        ticket = b""
        while len(ticket) < rpc.TICKET_LENGTH:
            plain.settimeout(deadline.remaining_s)
            if not (more := plain.recv(rpc.TICKET_LENGTH - len(ticket))):
                break
            ticket += more
        return ticket

    def _answer_all(self, control: ssl.SSLSocket, stack: contextlib.ExitStack) -> None:
        lines = stack.enter_context(control.makefile("rb"))
        data: socket.socket | None = None
        while (line := lines.readline(rpc.LONGEST_LINE)).endswith(b"\n"):
            reply, body = self._services.answer(line)
            if body is None or body.is_control or self._encrypt_data:
                _send_reply(control, reply)
                _send_body(control, body.chunks if body else ())
                continue
            mark = _random_text()
            if data is None:
                data = stack.enter_context(self._invite(control, reply, mark))
            else:
                _send_reply(control, reply, mark)
            data.sendall(mark.encode())
            _send_body(data, body.chunks)

    def _invite(self, control: ssl.SSLSocket, reply: object, mark: str) -> socket.socket:
        """Send the reply with a ticket, and return the data connection that shows it."""
        ticket, arrival = _random_text(), queue.SimpleQueue[socket.socket]()
        self._tickets[ticket.encode()] = arrival
        try:
            _send_reply(control, reply, mark, ticket)
            return arrival.get(timeout=self._timing.quick_call_s)
        except queue.Empty:
            raise TimeoutError from None
        finally:
            self._tickets.pop(ticket.encode(), None)


def _random_text() -> str:
    return os.urandom(rpc.TICKET_LENGTH // 2).hex()


def _send_reply(control: ssl.SSLSocket, reply: object, mark: str = "", ticket: str = "") -> None:
    control.sendall(json.dumps([reply, mark, ticket]).encode() + b"\n")


def _send_body(connection: socket.socket, chunks: rpc.Body) -> None:
    for chunk in chunks:
        if isinstance(chunk, rpc.FileSpan):
            # For TLS, `sendfile` would copy in pieces of 8 KiB.
            by_kernel = chunk.length > 0 and not isinstance(connection, ssl.SSLSocket)
            for piece in _pieces(chunk, connection.sendfile(*chunk) if by_kernel else 0):
                connection.sendall(piece)
        else:
            connection.sendall(chunk)


def _pieces(span: rpc.FileSpan, sent: int) -> Iterator[bytes]:
    """Yield the rest of a span, with zeros for what the file lacks."""
    while sent < span.length:
        size = min(span.length - sent, rpc.BUFFER_BYTES)
        piece = os.pread(span.file.fileno(), size, span.offset + sent) or bytes(size)
        sent += len(piece)
        yield piece
