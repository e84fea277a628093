"""A pipe to a process in a pod, through the API server's `exec`."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from nodestage.clusters.kubernetes.api import Api, Forbidden
from nodestage.errors import NodestageError, TransientError

_STDIN, _STDOUT, _STDERR, _STATUS = range(4)


class ExecPipe:
    """A pipe to a process in a pod.

    It connects on the first read, because the channel's reads have a time limit and the client's
    handshake has none.
    """

    def __init__(self, api: Api, pod: str, container: str, command: list[str]) -> None:
        self._pod = pod
        self._open = lambda: api.execute(pod, container, command)
        self._socket: Any = None
        self._opened_or_closed = threading.Event()
        self._said = b""
        self._refusal: NodestageError | None = None

    def write(self, data: bytes) -> None:
        self._opened_or_closed.wait()
        try:
            self._socket.send_binary(bytes([_STDIN]) + data)
        except Exception as error:
            raise BrokenPipeError from error

    def read(self) -> bytes:
        try:
            if not self._opened_or_closed.is_set():
                opened = self._open()
                if self._opened_or_closed.is_set():  # closed meanwhile
                    opened.shutdown()
                self._socket = opened
                self._opened_or_closed.set()
            while frame := self._socket.recv():
                if frame[0] == _STDOUT and frame[1:]:
                    return bytes(frame[1:])
                if frame[0] in (_STDERR, _STATUS):
                    self._said = (self._said + frame[1:])[-1000:]
        except NodestageError as error:
            self._refusal = error
        except Exception as error:
            self._said += str(error).encode()
        return b""

    def close(self) -> None:
        self._opened_or_closed.set()
        if self._socket:
            with contextlib.suppress(Exception):
                self._socket.abort()
            self._socket.shutdown()

    def failure(self) -> NodestageError:
        said = self._refusal or self._said.decode(errors="replace").strip() or "closed"
        if isinstance(self._refusal, Forbidden):
            return Forbidden(f"This account may not exec into pods. {said}")
        return TransientError(f"The connection to the pod {self._pod} failed: {said}")
