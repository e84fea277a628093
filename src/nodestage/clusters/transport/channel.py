"""Calling a remote helper through one long-lived pipe, which is reopened when it breaks.

Calls from many threads share the pipe. All state lives in the far side's files, so a broken pipe
loses nothing: the caller asks again.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import json
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar

from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.answers import Answer
from nodestage.errors import NodestageError, TransientError, explain
from nodestage.protocol.codec import decode
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline

_SOURCE = Path(remote_helper.__file__).read_bytes()
# For `python -c`.
BOOTSTRAP = f"import sys; exec(sys.stdin.buffer.read({len(_SOURCE)}))"

_CHUNK_BYTES = 1 << 16

P = ParamSpec("P")
R = TypeVar("R")


class LoginRefused(NodestageError):
    """A host turned the login down. Sites lock accounts, or ban addresses, that keep trying."""


def retry_pause_s(error: NodestageError, failing_s: float, timing: Timing) -> float:
    """How long to leave a host alone, when connecting to it has failed for `failing_s`."""
    if isinstance(error, LoginRefused):
        return min(failing_s + timing.connect_s, timing.outage_s / 2)
    return max(min(failing_s / 8, timing.connect_s), timing.heartbeat_s)


class Pipe(Protocol):
    """A far process's standard input and output."""

    def write(self, data: bytes) -> None:
        """Write all of it. Raises OSError once the pipe is broken."""

    def read(self) -> bytes:
        """Wait for some bytes. Returns none once the pipe is broken or closed."""

    def close(self) -> None:
        """Close the pipe, and wake a blocked `read` or `write`."""

    def failure(self) -> NodestageError:
        """Return the error that says why a closed pipe ended."""


class ProcessPipe:
    """A pipe to a child process, such as `ssh`."""

    def __init__(
        self,
        command: list[str],
        env: dict[str, str] | None,
        diagnose: Callable[[int, str], NodestageError],
    ) -> None:
        """Start the command. `diagnose` makes an error from its exit code and its stderr."""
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
    """The requests and answers on one pipe, until it breaks."""

    def __init__(self, pipe: Pipe) -> None:
        self.greeted: Future[None] = Future()
        self.ended: Future[NodestageError] = Future()
        self.chunks_moved = 0  # a progress marker
        self._pipe = pipe
        self._ids = itertools.count()
        self._answers: dict[int, Future[Answer]] = {}
        self._writing = threading.Lock()
        self._ending = threading.Lock()
        threading.Thread(target=self._listen, daemon=True, name="channel").start()

    def _listen(self) -> None:
        pending = b""
        with contextlib.suppress(OSError, ValueError):
            while data := self._pipe.read():
                self.chunks_moved += 1
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    if self.greeted.done():
                        answer = decode(Answer, json.loads(line))
                        self._answers.pop(answer.id).set_result(answer)
                    elif line + b"\n" == remote_helper.GREETING:
                        self.greeted.set_result(None)
        self.end()

    def end(self, error: NodestageError | None = None) -> None:
        with self._ending:
            if not self.ended.done():
                self._pipe.close()
                self.ended.set_result(error or self._pipe.failure())

    def send(self, *parts: bytes) -> None:
        """Write from a thread of its own, since a cut connection blocks a write for ever."""

        def write() -> None:
            with self._writing, contextlib.suppress(OSError):
                for part in parts:
                    for at in range(0, len(part), _CHUNK_BYTES):
                        self._pipe.write(part[at : at + _CHUNK_BYTES])
                        if at:  # a short write only shows that a buffer had room
                            self.chunks_moved += 1

        threading.Thread(target=write, daemon=True, name="send").start()

    def ask(self, method: str, args: dict[str, Any], idle_s: float) -> Future[Answer]:
        """Send a request. The argument `data` follows it as plain bytes."""
        id_ = next(self._ids)
        answer = self._answers[id_] = Future()
        request = {
            "id": id_,
            "method": method,
            "args": {name: value for name, value in args.items() if name != "data"},
            "size": len(args["data"]) if "data" in args else None,
            "idle_s": idle_s,
        }
        self.send(json.dumps(request).encode() + b"\n", args.get("data", b""))
        return answer


class Channel:
    """Calls the remote helper's methods on one host, and connects whenever it has to."""

    def __init__(self, host: str, connect: Callable[[], Pipe], timing: Timing) -> None:
        self._host = host
        self._connect = connect
        self._timing = timing
        self._lock = threading.Lock()
        self._session: _Session | None = None
        # The last failure to connect. Callers get it again for a while, with no new try.
        self._failure: tuple[Deadline, NodestageError] | None = None
        self._failing: Deadline | None = None  # since the first failure in a row

    def call(self, method: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a function of `remote_helper` on the host, and return its value as JSON has it."""
        timing, named = self._timing, inspect.signature(method).bind(*args, **kwargs).arguments
        limit_s = timing.answer_s + named.get("timeout_s", 0)
        if "data" in named:
            limit_s += timing.connect_s  # to store or unpack it, with nothing on the pipe
        session = self._open()
        answer = self._await(
            session, session.ask(method.__name__, named, timing.command_s), limit_s
        )
        if answer.error:
            raise explain(answer.error.to_exception(), f"on {self._host}")
        value: R = answer.value
        return value

    def _open(self) -> _Session:
        with self._lock:
            if self._session and not self._session.ended.done():
                return self._session
            if self._failure and not self._failure[0].expired:
                raise self._failure[1]
            try:
                session = _Session(self._connect())
                session.send(_SOURCE)
                self._await(session, session.greeted, self._timing.connect_s)
            except (NodestageError, OSError) as caught:
                error = explain(caught, f"Cannot connect to {self._host}")
                self._failing = self._failing or Deadline()
                pause_s = retry_pause_s(error, self._failing.elapsed_s, self._timing)
                self._failure = (Deadline(pause_s), error)
                raise error from None
            self._session, self._failing = session, None
            return session

    def _await(self, session: _Session, answer: Future[R], limit_s: float) -> R:
        """Wait for the answer, and end the session if nothing moves on its pipe for `limit_s`."""
        # Other calls' answers show that the pipe works, but this one may still be stuck.
        silence, in_all = Deadline(limit_s), Deadline(20 * limit_s)
        while not answer.done():
            if session.ended.done():
                error = session.ended.result()
                raise TransientError(str(error)) if session.greeted.done() else error
            silence.restart_on_progress(session.chunks_moved)
            if silence.expired or in_all.expired:
                session.end(TransientError(f"{self._host} gave no answer for {limit_s:.0f} s."))
            either: list[Future[Any]] = [answer, session.ended]
            wait(either, 1, "FIRST_COMPLETED")
        return answer.result()

    def close(self) -> None:
        if session := self._session:
            session.end(TransientError(f"The connection to {self._host} was closed."))
