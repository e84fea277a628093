import contextlib
import itertools
import json
import subprocess
from types import SimpleNamespace

import pytest

from nodestage.control.certificate import new_token
from nodestage.node.net import rpc
from nodestage.node.net.server import Server
from nodestage.node.ranks import remote_shell
from nodestage.protocol.codec import encode
from nodestage.protocol.remote_shell import RunCommand, ShellConfig, ShellHost
from nodestage.protocol.timing import Timing

COMMAND = "echo ran >> count; echo one; sleep 0.1; echo two; echo oh >&2; exit 7"


@pytest.fixture
def shell(tmp_path):
    def start_shell(command, env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(["sh", "-c", command], cwd=tmp_path, **pipes)

    ranks = SimpleNamespace(start_shell=start_shell)
    return lambda attempt: remote_shell.Server(ranks, {}, attempt, 0.5)


@pytest.fixture
def ssh(tmp_path):
    """Runs COMMAND in attempt 2, through an agent that answers with the given function."""

    def run(answer):
        token, services = new_token(), rpc.Services()
        services.add(RunCommand, answer)
        with contextlib.closing(Server("127.0.0.1", token, services, Timing(), False)) as server:
            config = ShellConfig(token, 2, {"b": ShellHost("127.0.0.1", server.port)}, 10, 30)
            (tmp_path / "peers.json").write_text(json.dumps(encode(config)))
            return remote_shell.main(str(tmp_path), ["b", COMMAND])

    return run


def test_no_output_or_exit_code_is_lost_with_a_connection(ssh, shell, tmp_path, capfd):
    def lose_every_other(request):
        answer = server.answer(request)
        if answer.events and next(is_lost):
            raise ConnectionResetError
        return answer

    server, is_lost = shell(2), itertools.cycle([True, False])
    assert ssh(lose_every_other) == 7
    assert tuple(capfd.readouterr()) == ("one\ntwo\n", "oh\n")
    assert (tmp_path / "count").read_text() == "ran\n"


def test_a_node_that_is_still_in_the_last_attempt_is_waited_for(ssh, shell, tmp_path):
    servers = itertools.chain([shell(1)], itertools.repeat(shell(2)))
    assert ssh(lambda request: next(servers).answer(request)) == 7
    assert (tmp_path / "count").read_text() == "ran\n"
