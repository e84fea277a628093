"""A channel to a real remote helper, in a child process."""

import math
import os
import re
import signal
import sys
import time

import pytest

from nodestage.clusters import Handle
from nodestage.clusters.transport import channel as channels
from nodestage.clusters.transport import openssh, remote_helper
from nodestage.clusters.transport.answers import AgentFiles, LaunchRecord
from nodestage.clusters.transport.channel import BOOTSTRAP, Channel, ProcessPipe
from nodestage.clusters.transport.host_state import HostState
from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline
from support import write_tree

REFUSED = "me@far: Permission denied (keyboard-interactive)."
DOWN = "ssh: connect to host far port 22: Connection refused"


def channel_to(program, timing):
    def connect():
        command = [sys.executable, "-I", "-c", program]
        return ProcessPipe(command, None, lambda code, said: NodestageError(f"{code}: {said}"))

    return Channel("far", connect, timing)


@pytest.fixture
def channel():
    channel = channel_to(BOOTSTRAP, Timing())
    yield channel
    channel.close()


def helper_pid(channel):
    return int(channel.call(remote_helper.run, ["sh", "-c", "echo $PPID"], 30)["out"])


def test_bytes_arrive_whole_and_a_closed_channel_opens_again(channel, tmp_path):
    data = bytes(range(256)) * 5000
    for name, content in (("large", data), ("empty", b"")):
        channel.call(remote_helper.put, str(tmp_path / name), content)
        assert (tmp_path / name).read_bytes() == content
        channel.close()


def test_errors_at_the_far_end_are_permanent_or_transient(channel, tmp_path):
    with pytest.raises(NodestageError, match=r"on far: .*No such file") as caught:
        channel.call(remote_helper.put, str(tmp_path / "no/folder"), b"x")
    assert not isinstance(caught.value, TransientError)
    with pytest.raises(TransientError, match="timed out"):
        channel.call(remote_helper.run, ["sleep", "30"], timeout_s=0.1)


def test_a_helper_that_cannot_start_is_quoted():
    with pytest.raises(NodestageError, match="1: no way"):
        channel_to("exit('no way')", Timing()).call(remote_helper.exists, "/")


@pytest.mark.parametrize(("said", "most_tries"), [(REFUSED, 5), (DOWN, 50)])
def test_logins_that_keep_failing_get_rarer(monkeypatch, said, most_tries):
    now, tries = [0.0], []
    monkeypatch.setattr(channels, "Deadline", lambda s=math.inf: Deadline(s, lambda: now[0]))

    def connect():
        tries.append(now[0])
        raise openssh.explain_exit("far", 255, said)

    channel = Channel("far", connect, Timing())
    for now[0] in range(int(Timing().outage_s)):
        with pytest.raises(NodestageError, match=re.escape(said)):
            channel.call(remote_helper.exists, "/")
    assert 4 < len(tries) <= most_tries and tries[1] < Timing().unreachable_s


def test_a_frozen_helper_is_replaced():
    channel = channel_to(BOOTSTRAP, Timing(answer_s=1))
    os.kill(frozen := helper_pid(channel), signal.SIGSTOP)
    with pytest.raises(TransientError, match="far gave no answer for 1 s"):
        channel.call(remote_helper.exists, "/")
    assert helper_pid(channel) != frozen
    channel.close()


def test_a_run_s_folder_is_read_into_types(channel, tmp_path):
    state = HostState(channel, str(tmp_path), "slurm", Timing())
    handle = Handle("name", "name-1", ("new", "exiting", "ended", "old"), "digest")
    assert state.inspect(handle, handle.nodes) is None
    files = {
        "launch.json": '{"job": "7", "borrowed": false}',
        "launch.log": "",
        "hosts": "new n1\nexiting n2\nended n",  # still being written
        "nodes/new/agent.log": "loading",
        "nodes/exiting/journal.jsonl": "{}\n",
        "nodes/exiting/exit": "",  # the shell has opened it, and not yet written the code
        "nodes/ended/journal.jsonl": "{}\n",
        "nodes/ended/exit": "127\n",
        "nodes/ended/agent.log": "no python\n",
        "nodes/old/journal.jsonl": "{}\n",
    }
    folder = write_tree(tmp_path / state.folder(handle), files)
    os.utime(folder / "nodes/old/journal.jsonl", (0, time.time() - 3600))
    run = state.inspect(handle, handle.nodes)
    assert (run.launch, run.launcher_alive, run.log) == (LaunchRecord("7"), False, "")
    assert run.hosts == {"new": "n1", "exiting": "n2"}
    assert run.agents["new"] == AgentFiles(None, 0, log="loading")
    assert run.agents["ended"].exit_message().startswith("its agent ended with code 127: no python")
    alive = [node for node, agent in run.agents.items() if agent.is_alive(Timing().scaled(10))]
    assert alive == ["exiting"]
