"""Starting `python -m nodestage` by a fork, as its imports are most of what a short command costs.

The command has a session of its own, takes signals and exits as it would from a shell.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

_FLOWS = ("run", "stage", "sweep")
_parents = {}  # by whether they have loaded the flows: their variables, socket and process
_starting = threading.Lock()


def _parent_for(command):
    """Return the socket of a process that did this command's imports, with the same variables."""
    flows = command in _FLOWS and "PREFECT_API_URL" in os.environ
    env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    if flows in _parents and _parents[flows][0] != env:
        _, requests, process = _parents.pop(flows)
        requests.close()
        process.wait()
    if flows not in _parents:
        requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        program = [sys.executable, "-P", Path(__file__).with_name("preloaded.py")]
        with theirs:
            process = subprocess.Popen(
                [*program, str(theirs.fileno()), *["flows"] * flows],
                cwd="/",
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,  # as a command's is, since Python asks only once
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        process.stdout.close()
        _parents[flows] = env, requests, process
    return _parents[flows][1]


class ForkedCommand:
    """What the tests use of `subprocess.Popen`, with stdout a pipe."""

    def __init__(self, arguments, folder, stderr):
        self.args, self.returncode = [os.fspath(each) for each in arguments], None
        self._printed = b""
        self._status, status = socket.socketpair(type=socket.SOCK_SEQPACKET)
        read, write = os.pipe()
        self.stdout = os.fdopen(read, "rb", buffering=0)
        request = json.dumps([self.args, str(folder)]).encode()
        with _starting, status:
            fds = [write, stderr.fileno(), status.fileno()]
            socket.send_fds(_parent_for(self.args[0]), [request], fds)
        os.close(write)
        self.pid = int(self._status.recv(64))

    def _await(self, source, timeout_s):
        (readable := select.poll()).register(source, select.POLLIN)
        if not readable.poll(timeout_s and timeout_s * 1000):
            raise subprocess.TimeoutExpired(self.args, timeout_s)

    def wait(self, timeout=None):
        if self.returncode is None:
            self._await(self._status, timeout)
            with self._status:
                self.returncode = int(self._status.recv(64))
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def communicate(self, timeout=None):
        began = time.monotonic()

        def left_s():
            return timeout and max(timeout - (time.monotonic() - began), 0)

        while not self.stdout.closed:
            self._await(self.stdout, left_s())
            self._printed += (more := self.stdout.read(1 << 16))
            if not more:
                self.stdout.close()
        self.wait(left_s())
        return self._printed, None

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            if self.poll() is None:
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
