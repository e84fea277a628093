"""The near end of a channel: one long-lived pipe to a courier, reopened when it breaks.

Calls from many threads share the pipe. All state lives in the far side's files, so a broken pipe
loses nothing: the caller asks again.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Protocol

from nodestage.clusters.transport import remote_helper
from nodestage.errors import NodestageError, TransientError, explain

_SOURCE = Path(remote_helper.__file__).read_bytes()
# For `python -c`.
BOOTSTRAP = f"import sys; exec(sys.stdin.buffer.read({len(_SOURCE)}))"

_CONNECT_S = 30.0
_ANSWER_S = 15.0
_PAUSE_AFTER_FAILURE_S = 2.0
_CHUNK_BYTES = 1 << 16


class Pipe(Protocol):
    """A far process's standard input and output."""

    def write(self, data: bytes) -> None:
        """Raises OSError once broken."""

    def read(self) -> bytes:
        """Blocks. Empty once broken or closed."""

    def close(self) -> None:
        """Also wakes a blocked `read` or `write`."""

    def failure(self) -> NodestageError:
        """Why it ended, once it is closed."""


class ProcessPipe:
    def __init__(
        self,
        command: list[str],
        env: dict[str, str] | None,
        diagnose: Callable[[int, str], NodestageError],
    ) -> None:
        """`diagnose` is given the exit code and the end of stderr."""
        # In a session of its own, so that Ctrl-C leaves the way open for the clean-up.
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._process: Any = subprocess.Popen(
            command, env=env, bufsize=0, start_new_session=True, **pipes
        )
        self._diagnose = diagnose
        self._said: collections.deque[bytes] = collections.deque(maxlen=10)
        self._listener = threading.Thread(target=self._listen, daemon=True, name="stderr")
        self._listener.start()

    def _listen(self) -> None:
        with self._process.stderr as stderr:
            for line in stderr:
                self._said.append(line)

    def write(self, data: bytes) -> None:
        with contextlib.suppress(ValueError):  # closed meanwhile
            while data:
                data = data[self._process.stdin.write(data) :]

    def read(self) -> bytes:
        data: bytes = self._process.stdout.read(_CHUNK_BYTES)
        if not data:
            self._process.stdout.close()
        return data

    def close(self) -> None:
        self._process.stdin.close()
        try:
            self._process.wait(0.5)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def failure(self) -> NodestageError:
        self._listener.join(1)
        said = b"".join(self._said.copy()).decode(errors="replace").strip()
        return self._diagnose(self._process.returncode, said)


class _Session:
    """One pipe's life."""

    def __init__(self, pipe: Pipe) -> None:
        self.greeted: Future[Any] = Future()
        self.ended: Future[NodestageError] = Future()
        self.moved_at = time.monotonic()
        self._pipe = pipe
        self._ids = itertools.count()
        self._answers: dict[int, Future[Any]] = {}
        self._writing = threading.Lock()
        self._ending = threading.Lock()
        threading.Thread(target=self._listen, daemon=True, name="channel").start()

    def _listen(self) -> None:
        pending = b""
        with contextlib.suppress(OSError, ValueError):
            while data := self._pipe.read():
                self.moved_at = time.monotonic()
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    if self.greeted.done():
                        answer = json.loads(line)
                        self._answers.pop(answer["id"]).set_result(answer)
                    elif line + b"\n" == remote_helper.GREETING:
                        self.greeted.set_result(None)
        self.end()

    def end(self, error: NodestageError | None = None) -> None:
        with self._ending:
            if not self.ended.done():
                self._pipe.close()
                self.ended.set_result(error or self._pipe.failure())

    def send(self, *parts: bytes) -> None:
        """From a thread of its own, since a cut connection blocks a write for ever."""

        def write() -> None:
            with self._writing, contextlib.suppress(OSError):
                for part in parts:
                    for at in range(0, len(part), _CHUNK_BYTES):
                        self._pipe.write(part[at : at + _CHUNK_BYTES])
                        if at:  # a short write only shows that a buffer had room
                            self.moved_at = time.monotonic()

        threading.Thread(target=write, daemon=True, name="send").start()

    def ask(self, errand: str, args: dict[str, Any], data: bytes | None) -> Future[Any]:
        id_ = next(self._ids)
        answer = self._answers[id_] = Future()
        size = None if data is None else len(data)
        request = {"id": id_, "errand": errand, "args": args, "size": size}
        self.send(json.dumps(request).encode() + b"\n", data or b"")
        return answer


class Channel:
    def __init__(self, host: str, connect: Callable[[], Pipe]) -> None:
        self._host = host
        self._connect = connect
        self._lock = threading.Lock()
        self._session: _Session | None = None
        self._refusal: tuple[float, NodestageError] | None = None

    def call(self, errand: Callable[..., Any], data: bytes | None = None, **args: Any) -> Any:
        """Run one of the courier's functions on the far side."""
        session = self._open()
        patience_s = _ANSWER_S + args.get("timeout_s", 0) + (0 if data is None else _CONNECT_S)
        answer = self._await(session, session.ask(errand.__name__, args, data), patience_s)
        if error := answer.get("error"):
            cause = TimeoutError(error["message"]) if error["slow"] else _as_os_error(error)
            raise explain(cause, f"on {self._host}")
        return answer["value"]

    def _open(self) -> _Session:
        with self._lock:
            if self._session and not self._session.ended.done():
                return self._session
            if self._refusal and time.monotonic() < self._refusal[0]:
                raise self._refusal[1]
            try:
                session = _Session(self._connect())
                session.send(_SOURCE)
                self._await(session, session.greeted, _CONNECT_S)
            except (NodestageError, OSError) as caught:
                error = explain(caught, f"Cannot connect to {self._host}")
                self._refusal = (time.monotonic() + _PAUSE_AFTER_FAILURE_S, error)
                raise error from None
            self._session = session
            return session

    def _await(self, session: _Session, answer: Future[Any], patience_s: float) -> Any:
        began = time.monotonic()
        while not answer.done():
            if session.ended.done():
                error = session.ended.result()
                raise TransientError(str(error)) if session.greeted.done() else error
            now = time.monotonic()
            # Other calls' answers show that the pipe lives, but one errand may still be stuck.
            if now - max(began, session.moved_at) > patience_s or now - began > 20 * patience_s:
                session.end(TransientError(f"{self._host} gave no answer for {patience_s:.0f} s."))
            wait([answer, session.ended], 1, "FIRST_COMPLETED")
        return answer.result()

    def close(self) -> None:
        if session := self._session:
            session.end(TransientError(f"The connection to {self._host} was closed."))


def _as_os_error(error: dict[str, Any]) -> OSError:
    cause = OSError(error["message"])
    cause.errno = error["errno"]
    return cause
