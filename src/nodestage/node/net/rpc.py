"""How agents talk, with no orchestrator between them: a JSON line out, and one back.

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
from collections.abc import Callable, Iterator
from typing import Any

from nodestage.protocol.codec import Json

# In an answer, this key holds chunks of bytes to send after the line.
BODY = "body"
_TIMEOUT_S = 10.0
_NONCE_BYTES = 32
_LONGEST_LINE = 64 << 20
_CHUNK_BYTES = 1 << 20


def _proof(token: str, nonce: bytes) -> bytes:
    return hmac.digest(token.encode(), nonce, "sha256")


def serve(address: str, token: str, answer: Callable[[Json], Json]) -> socketserver.TCPServer:
    """Listen on a free port until the process ends."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = 6 * _TIMEOUT_S  # a caller may be busy writing what it was sent
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with contextlib.suppress(OSError, ValueError):
                nonce = os.urandom(_NONCE_BYTES)
                self.wfile.write(nonce)
                expected = _proof(token, nonce)
                if not hmac.compare_digest(self.rfile.read(len(expected)), expected):
                    return
                while line := self.rfile.readline(_LONGEST_LINE):
                    reply = dict(answer(json.loads(line)))
                    body = reply.pop(BODY, ())
                    self.wfile.write(json.dumps(reply).encode() + b"\n")
                    for chunk in body:
                        self.wfile.write(chunk)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 1024

    server = Server((address, 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True, name="serve").start()
    return server


class Client:
    def __init__(self, address: str, port: int, token: str, timeout_s: float = _TIMEOUT_S) -> None:
        self.own_address = ""  # the one by which this host was last seen to reach the peer
        self._peer = (address, port)
        self._timeout_s = timeout_s
        self._token = token
        self._stream: Any = None
        self._socket: socket.socket | None = None

    def exchange(self, request: Json) -> Json | None:
        """The peer's answer, or None if it cannot be reached just now."""
        try:
            if self._stream is None:
                connection = self._socket = socket.create_connection(self._peer, self._timeout_s)
                self._stream = connection.makefile("rwb")
                self.own_address = connection.getsockname()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._stream.write(_proof(self._token, self._stream.read(_NONCE_BYTES)))
            self._stream.write(json.dumps(request).encode() + b"\n")
            self._stream.flush()
            answer: Json = json.loads(self._stream.readline(_LONGEST_LINE))
        except (OSError, ValueError):
            self.close()
            return None
        return answer

    def body(self, size_bytes: int) -> Iterator[bytes]:
        """The next bytes of what follows an answer. Raises ConnectionError if they do not come."""
        while size_bytes:
            try:
                data: bytes = self._stream.read1(min(size_bytes, _CHUNK_BYTES))
            except (OSError, ValueError) as error:
                raise ConnectionError from error
            if not data:
                raise ConnectionError
            size_bytes -= len(data)
            yield data

    def interrupt(self) -> None:
        """From another thread: end a read that is under way."""
        if connection := self._socket:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for each in filter(None, (self._stream, self._socket)):
            with contextlib.suppress(OSError):
                each.close()
        self._stream = self._socket = None
