"""`output` on a real SFTP server, through fsspec."""

import getpass
import os
import signal
import subprocess
from pathlib import Path

import pytest

from nodestage.output.folder import Output
from nodestage.protocol.job import Location
from nodestage.system.parallel import in_parallel
from support import free_ports, wait_for
from support.servers import running

pytestmark = pytest.mark.services


@pytest.fixture
def sftp(tmp_path):
    """The options that log in, and a function that cuts every connection."""
    (port,), key = free_ports(1), tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    os.makedirs("/run/sshd", exist_ok=True)
    settings = [f"Port {port}", "ListenAddress 127.0.0.1", f"HostKey {key}", "PidFile none"]
    settings += [f"AuthorizedKeysFile {key}.pub", "StrictModes no", "Subsystem sftp internal-sftp"]
    (tmp_path / "sshd_config").write_text("\n".join([*settings, "MaxStartups 100", "UsePAM yes"]))
    log = tmp_path / "sshd.log"
    with running(["/usr/sbin/sshd", "-De", "-f", tmp_path / "sshd_config"], log) as server:
        wait_for(lambda: "listening" in log.read_text(), what=log.read_text)

        def cut(pid=server.pid):
            for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                cut(child)
                os.kill(int(child), signal.SIGKILL)

        login = {"port": port, "username": getpass.getuser(), "key_filename": str(key)}
        yield login | {"allow_agent": False, "look_for_keys": False}, cut


def test_callers_do_not_share_a_connection_and_a_cut_one_is_made_anew(sftp, tmp_path):
    options, cut = sftp
    output = Output(Location(f"sftp://127.0.0.1{tmp_path}/out", options))

    def write_and_read(number):
        output.ask(lambda: output.store.put(f"a/b/{number}", bytes([number]) * 100_000))
        return output.ask(lambda: output.store.get(f"a/b/{number}"))[-1]

    assert in_parallel(write_and_read, range(24), 8) == list(range(24))
    cut()
    assert write_and_read(99) == 99


def test_a_job_saves_resumes_and_starts_afresh(project, sftp, api):
    script = """
        (checkpoints / (name := "second" if resume else "first")).mkdir()
        (checkpoints / name / "weights").write_bytes(bytes(3_000_000))
        if not resume:
            committed(len(list(output.glob("checkpoints/*.json"))) or 1)
            sys.exit(1)
    """
    project.script(script, restarts=1).set(
        output=f"sftp://127.0.0.1{project.output}", output_options=sftp[0]
    )
    assert project.train()["checkpoint"].endswith("0002-000001/second")
    assert project.train(fresh=True)["checkpoint"].endswith("0004-000001/second")
    earlier = project.output / "earlier/before-0003/checkpoints"
    assert (earlier / "0001-000001/first/weights").stat().st_size == 3_000_000
