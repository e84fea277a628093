"""What a rank's log costs to upload and to read, beside the last release."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from nodestage.node.attempt.log_uploader import LogUploader
from nodestage.node.ranks.rank_log import RankLog
from nodestage.node.ranks.workspace import Workspace
from nodestage.output.folder import Output
from nodestage.protocol.job import Location
from support import ROOT
from support.release import unpack_release

pytestmark = pytest.mark.timeout(1800)

LINE = b"step 1234, loss 0.5678".ljust(99) + b"\n"
# The kernel's figure for a child would include the memory of the process that forked it.
WITH_PEAK = """\
import re, sys
from nodestage.cli import main
code = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
sys.exit(code)
"""


def test_memory_to_read_a_log(project, figures, tmp_path):
    def peak_mb(flags, env=()):
        command = [sys.executable, "-c", WITH_PEAK, "logs", project.file, "--attempt=1", *flags]
        with (tmp_path / "shown").open("wb") as shown:
            pipes = {"stdout": shown, "stderr": subprocess.PIPE}
            done = subprocess.run(command, env=os.environ | dict(env), check=True, **pipes)
        with (tmp_path / "shown").open("rb") as shown:
            assert LINE.strip() in shown.read(1000)
        return int(done.stderr.split()[-1]) * 1024 / 1e6

    project.script("")
    shutil.copytree(ROOT / "tests/formats/0.1.0/output", project.output)
    for size_mb in (1, 217):
        (project.output / "logs/0001/rank-0.log").write_bytes(LINE * 10_000 * size_mb)
        for flags in (["--tail=2"], [], ["--json"]):
            figures.note(" ".join([f"{size_mb} MB", *flags]), peak_mb(flags))
    figures.note(
        "217 MB --tail=2, release", peak_mb(["--tail=2"], unpack_release(tmp_path / "old"))
    )


@pytest.mark.parametrize("minutes", [30, 600])
def test_bytes_to_upload_a_log(s3, figures, tmp_path, minutes):
    """30 MB are printed evenly, and go to a bucket once for each minute."""

    def count(path, file):
        sent.append(file.stat().st_size)
        put(path, file)

    workspace = Workspace(tmp_path / "run", "job", 1)
    log = RankLog(workspace.logs / "rank-0.log", lambda: False, 1, 8)
    output = Output(Location(f"s3://bucket/log-{minutes}", s3.options))
    sent, put, output.store.put = [], output.store.put, count
    journal = SimpleNamespace(notice=lambda text, warning: pytest.fail(text))
    uploader = LogUploader(workspace, [log], output, 1, journal)
    for _ in range(minutes):
        log.write(LINE * (300_000 // minutes))
        uploader.upload()
    figures.note("copies sent while it runs", sum(sent) / log.size_bytes)
    log.close()
    uploader.upload(last=True)
    figures.note("copies sent in all", sum(sent) / log.size_bytes)
    is_whole = output.store.get("logs/0001/rank-0.log") == LINE * 300_000
    assert is_whole and output.names("logs/0001") == ["rank-0.log"]
