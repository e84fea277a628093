"""An `ssh` for launchers, which runs a command through the agent on one of the job's nodes.

So the command gets that node's container and variables, and ends with the attempt. It is given no
stdin. For any other host, the real ssh is called.
"""

from __future__ import annotations

import contextlib
import functools
import getopt
import json
import os
import queue
import shlex
import shutil
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING

from nodestage.node.net import rpc
from nodestage.protocol.codec import decode, encode
from nodestage.protocol.remote_shell import (
    RunCommand,
    ShellAnswer,
    ShellConfig,
    ShellExit,
    ShellHost,
    ShellOutput,
)
from nodestage.system.deadline import Deadline

if TYPE_CHECKING:  # the client runs once per command, and has to start fast
    from nodestage.node.context import Context
    from nodestage.node.ranks.processes import Ranks

_SSH_OPTIONS = "1246AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
_SSH_FAILED = 255
_CONFIG_FILE = "peers.json"
_MOST_QUEUED, _MOST_IN_AN_ANSWER = 1000, 100

_Events = queue.Queue[ShellOutput | ShellExit]


def install(context: Context, run: Path, bundle: str, attempt: int) -> Path:
    """Write the `ssh` program, and return the folder to put first on PATH."""
    folder, timing = run / "bin", context.job.timing
    folder.mkdir(0o700)
    pairs = zip(context.job.nodes, context.network.peers, strict=True)
    hosts = {node.name: ShellHost(peer.address, peer.port) for node, peer in pairs}
    config = ShellConfig(
        context.secrets.token, attempt, hosts, timing.quick_call_s, timing.peer_silence_s
    )
    # In a private file and not in a variable: launchers repeat variables in their arguments.
    (folder / _CONFIG_FILE).write_text(json.dumps(encode(config)))
    command = shlex.join([sys.executable, bundle, "ssh", str(folder)])
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "ssh").chmod(0o700)
    return folder


class _Command:
    """One command's events. An answer may be lost, so each stays until the asker says it has it."""

    def __init__(self) -> None:
        self.events = _Events(_MOST_QUEUED)
        self._lock = threading.Lock()  # a request whose connection broke may still be waiting
        self._sent: list[ShellOutput | ShellExit] = []
        self._received = 0

    def events_after(self, received: int, hold_s: float) -> list[ShellOutput | ShellExit]:
        with self._lock:
            if received > self._received:
                self._sent, self._received = self._sent[received - self._received :], received
            if not self._sent:
                with contextlib.suppress(queue.Empty):
                    self._sent = [self.events.get(timeout=hold_s)]
                    while len(self._sent) < _MOST_IN_AN_ANSWER:
                        self._sent.append(self.events.get_nowait())
            return self._sent


class Server:
    """Runs launchers' commands on this node, and holds their output until it is asked for."""

    def __init__(self, ranks: Ranks, env: dict[str, str], attempt: int, hold_s: float) -> None:
        self._ranks = ranks
        self._env = env
        self._attempt = attempt
        self._hold_s = hold_s  # how long a request waits for the command to do something
        self._commands: dict[str, _Command] = {}

    def answer(self, request: RunCommand) -> ShellAnswer | None:
        """Return None for another attempt's request: this node may be behind in a restart."""
        if request.attempt != self._attempt:
            return None
        command = self._commands.setdefault(request.id, new := _Command())
        if command is new:
            arguments = request.command, command.events
            threading.Thread(target=self._run, args=arguments, daemon=True).start()
        return ShellAnswer(command.events_after(request.received, self._hold_s))

    def _run(self, command: str, events: _Events) -> None:
        def relay(fd: int, pipe: IO[bytes]) -> None:
            with pipe:
                while data := os.read(pipe.fileno(), 1 << 16):
                    events.put(ShellOutput(fd, data.decode("latin-1")))

        try:
            shell = self._ranks.start_shell(command, self._env)
        except OSError as error:
            events.put(ShellOutput(2, f"{error}\n"))
            events.put(ShellExit(_SSH_FAILED))
            return
        errors = threading.Thread(target=relay, args=(2, shell.stderr), daemon=True)
        errors.start()
        assert shell.stdout is not None
        relay(1, shell.stdout)
        errors.join()
        code = shell.wait()
        events.put(ShellExit(code if code >= 0 else 128 - code))


def find_host(wanted: str, hosts: dict[str, ShellHost]) -> ShellHost | None:
    """Return the node that a launcher means, which may have dropped the user and the domain."""
    for shorten in (
        lambda name: name,
        lambda name: name.rpartition("@")[2],
        lambda name: name.rpartition("@")[2].partition(".")[0] if name[:1].isalpha() else name,
    ):
        found = [host for name, host in hosts.items() if shorten(name) == shorten(wanted)]
        if len(found) == 1:
            return found[0]
    return next((host for host in hosts.values() if host.address == wanted), None)


def main(folder: str, arguments: list[str]) -> int:
    """Act as `ssh` with these arguments, and return its exit code."""
    config = decode(ShellConfig, json.loads(Path(folder, _CONFIG_FILE).read_text()))
    try:
        name, *rest = getopt.getopt(arguments, _SSH_OPTIONS)[1]
        words = getopt.getopt(rest, _SSH_OPTIONS)[1]  # options may follow the host too
    except (getopt.GetoptError, ValueError):
        name, words = "", []
    if words and (host := find_host(name, config.hosts)):
        client = rpc.Client(host.address, host.port, config.token, config.call_s)
        request = RunCommand(os.urandom(16).hex(), " ".join(words), config.attempt)
        with contextlib.closing(client):
            return _follow(client, name, request, Deadline(config.silence_s))
    path = os.pathsep.join(each for each in os.get_exec_path() if each != folder)
    if real := shutil.which("ssh", path=path):
        os.execv(real, [real, *arguments])
    print(f"ssh: {name} is not one of this job's nodes", file=sys.stderr)
    return _SSH_FAILED


def _follow(client: rpc.Client, name: str, request: RunCommand, silence: Deadline) -> int:
    """Run the command on that node, print its output, and return its exit code."""
    # There is no answer while the node is out of reach, or a moment behind the first in starting.
    while answer := silence.wait_for(functools.partial(client.ask, request)):
        for event in answer.events:
            if isinstance(event, ShellExit):
                return event.code
            stream = (sys.stdout if event.fd == 1 else sys.stderr).buffer
            stream.write(event.data.encode("latin-1"))
            stream.flush()
        request = replace(request, received=request.received + len(answer.events))
        silence.restart()
    print(f"ssh: the agent on {name} does not answer", file=sys.stderr)
    return _SSH_FAILED
