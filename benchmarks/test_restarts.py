"""How soon training goes on after a fault, beside torchrun; and the coordinator at 512 nodes."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from nodestage.control.certificate import new_token
from nodestage.node.attempt.coordinator import Coordinator
from nodestage.node.checkpoints.claim import Claimed, JobBasis
from nodestage.node.context import Context
from nodestage.protocol.job import Location, NetworkChoice, Node, ResolvedJob, Secrets
from support.records import training

pytestmark = pytest.mark.timeout(1800)

CRASHES = 5
# Each start notes when it has its checkpoint. The first rank then saves and crashes.
CRASHER = """\
import os, sys, time
from pathlib import Path
notes, folder, rank = Path(sys.argv[1]), Path(sys.argv[2]), os.environ["RANK"]
if sys.argv[3] == "torch":
    import torch
saved = sorted(folder.glob("step-*.pt"))
state = saved and saved[-1].read_bytes()
start = len(list(notes.glob("crashed-*")))
(notes / f"running-{start}-{rank}").write_text(repr(time.time()))
assert len(saved) >= bool(start)
while start < int(sys.argv[4]):
    if rank == "0":
        (folder / f"step-{start}.pt").write_bytes(os.urandom(10_000_000))
        time.sleep(4 + int(os.environ["WORLD_SIZE"]) / 8)
        (notes / f"crashed-{start}").write_text(repr(time.time()))
        os._exit(1)
    time.sleep(100)
"""


def _gaps(notes):
    def last(pattern):
        return max(float(path.read_text()) for path in notes.glob(pattern))

    gaps = [last(f"running-{n + 1}-*") - last(f"crashed-{n}") for n in range(CRASHES)]
    for path in notes.iterdir():
        path.unlink()
    return gaps


def _ours(project, nodes, imports):
    command = ["python", "crasher.py", str(project.notes), "{checkpoints}", imports, str(CRASHES)]
    project.script("", command=command, restarts=CRASHES, checkpoint_settle=1)
    (project.folder / "code/crasher.py").write_text(CRASHER)
    names = ",".join(f"n{n}:1" for n in range(nodes))
    project.set(cluster={"nodes": names}, output=f"out-{nodes}")
    assert project.attempt().status == "completed"
    return _gaps(project.notes)


@pytest.mark.parametrize("imports", ["torch", "nothing"])
def test_crash_to_running(project, figures, imports):
    for gap_s in _ours(project, 1, imports):
        figures.note("nodestage", gap_s)
    (folder := project.folder / "saved").mkdir()
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--max-restarts={CRASHES}"]
    script = [project.folder / "code/crasher.py", project.notes, folder, imports, str(CRASHES)]
    subprocess.run([*torchrun, *script], check=True, capture_output=True)
    for gap_s in _gaps(project.notes):
        figures.note("torchrun", gap_s)


def test_crash_to_running_on_many_nodes(project, figures):
    for nodes in (2, 32):
        for gap_s in _ours(project, nodes, "nothing"):
            figures.note(f"{nodes} nodes", gap_s)


def test_coordinator_of_512_nodes(tmp_path, figures):
    """Another process plays the nodes over TLS, at their real pace, through one sharded save."""
    nodes = [Node(f"n{n}", 8, "/", 8) for n in range(512)]
    network = NetworkChoice([], None, None)
    job = ResolvedJob("j", nodes, {}, 0, 0, network, [], 0, None, None, None, training())
    secrets = Secrets(new_token(), {}, Location(str(tmp_path / "out")), {}, {})
    context = Context(tmp_path, job, "n0", "127.0.0.1", "run", secrets)
    output = context.open_output()
    coordinator = Coordinator(context, output, "here", JobBasis({}, None), set(), Claimed(1), None)
    player = [sys.executable, Path(__file__).with_name("replayed_nodes.py")]
    with subprocess.Popen(
        [*player, str(coordinator.rendezvous.port), "512"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdin.write(secrets.token.encode())
        process.stdin.close()
        marks = [(time.process_time(), time.monotonic()) for _ in process.stdout]
    assert process.returncode == 0 and len(output.commits(1)[0].files) == 4096
    (cpu_0, at_0), (cpu_1, at_1), (cpu_2, at_2) = marks
    figures.note("cores between saves", (cpu_1 - cpu_0) / (at_1 - at_0))
    figures.note("cores with a save a minute", (cpu_2 - cpu_0) / (at_2 - at_0))
    figures.note("seconds", at_2 - at_0)
