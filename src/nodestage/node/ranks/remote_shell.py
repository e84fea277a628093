"""An `ssh` for launchers, which runs a command through the agent on one of the job's nodes.

So the command gets that node's container and variables, and ends with the attempt. It is given no
stdin. For any other host, the real ssh is called.
"""

from __future__ import annotations

import getopt
import json
import os
import queue
import shlex
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import IO, TYPE_CHECKING

from nodestage.node.net import rpc
from nodestage.protocol.codec import Json, encode

if TYPE_CHECKING:  # the client runs once per command, and has to start fast
    from nodestage.node.context import Context
    from nodestage.node.ranks.processes import Ranks

_SSH_OPTIONS = "1246AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
_SSH_FAILED = 255
_READY_S = 30.0


def install(context: Context, run: Path, bundle: str) -> Path:
    """Returns the folder to put first on PATH."""
    folder = run / "bin"
    folder.mkdir(0o700)
    # In a private file and not in a variable: launchers repeat variables in their arguments.
    peers = dict(
        zip((node.name for node in context.job.nodes), encode(context.network.peers), strict=True)
    )
    (folder / "peers.json").write_text(json.dumps({"token": context.secrets.token, "peers": peers}))
    command = shlex.join([sys.executable, bundle, "ssh", str(folder)])
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "ssh").chmod(0o700)
    return folder


class Server:
    def __init__(self, ranks: Ranks, cwd: Path, env: dict[str, str]) -> None:
        self._ranks = ranks
        self._cwd = cwd
        self._env = env
        self._outputs: dict[str, queue.Queue[list[object]]] = {}

    def answer(self, request: Json) -> Json:
        """The first request with an id starts its command. Each gets what has happened since."""
        if request["id"] not in self._outputs:
            output = self._outputs[request["id"]] = queue.Queue(1000)
            threading.Thread(target=self._run, args=(request["run"], output), daemon=True).start()
        output, events = self._outputs[request["id"]], []
        try:
            events.append(output.get(timeout=2))
            while len(events) < 100:
                events.append(output.get_nowait())
        except queue.Empty:
            pass
        return {"events": events}

    def _run(self, command: str, output: queue.Queue[list[object]]) -> None:
        def relay(fd: int, pipe: IO[bytes]) -> None:
            with pipe:
                while data := os.read(pipe.fileno(), 1 << 16):
                    output.put([fd, data.decode("latin-1")])

        try:
            guest = self._ranks.start_guest(command, self._cwd, self._env)
        except OSError as error:
            output.put([2, f"{error}\n"])
            output.put([0, _SSH_FAILED])
            return
        errors = threading.Thread(target=relay, args=(2, guest.stderr), daemon=True)
        errors.start()
        assert guest.stdout is not None
        relay(1, guest.stdout)
        errors.join()
        code = guest.wait()
        output.put([0, code if code >= 0 else 128 - code])


def find_peer(host: str, peers: Json) -> Json | None:
    """Launchers drop the user and the domain from names."""
    for shorten in (
        lambda name: name,
        lambda name: name.rpartition("@")[2],
        lambda name: name.rpartition("@")[2].partition(".")[0] if name[:1].isalpha() else name,
    ):
        found = [peer for name, peer in peers.items() if shorten(name) == shorten(host)]
        if len(found) == 1:
            return dict(found[0])
    return next((peer for peer in peers.values() if peer["address"] == host), None)


def main(folder: str, arguments: list[str]) -> int:
    known = json.loads(Path(folder, "peers.json").read_text())
    try:
        host, *rest = getopt.getopt(arguments, _SSH_OPTIONS)[1]
        words = getopt.getopt(rest, _SSH_OPTIONS)[1]  # options may follow the host too
    except (getopt.GetoptError, ValueError):
        host, words = "", []
    if words and (peer := find_peer(host, known["peers"])):
        return _follow(rpc.Client(peer["address"], peer["port"], known["token"]), host, words)
    path = os.pathsep.join(each for each in os.get_exec_path() if each != folder)
    if real := shutil.which("ssh", path=path):
        os.execv(real, [real, *arguments])
    print(f"ssh: {host} is not one of this job's nodes", file=sys.stderr)
    return _SSH_FAILED


def _follow(client: rpc.Client, host: str, words: list[str]) -> int:
    request = {"service": "shell", "id": os.urandom(16).hex(), "run": " ".join(words)}
    heard_at = time.monotonic()
    while time.monotonic() - heard_at < _READY_S:
        answer = client.exchange(request) or {}
        if "events" not in answer:  # out of reach, or a moment behind the head in starting
            time.sleep(0.05)
            continue
        heard_at = time.monotonic()
        for fd, content in answer["events"]:
            if fd == 0:
                return int(content)
            stream = (sys.stdout if fd == 1 else sys.stderr).buffer
            stream.write(content.encode("latin-1"))
            stream.flush()
    print(f"ssh: the agent on {host} does not answer", file=sys.stderr)
    return _SSH_FAILED
