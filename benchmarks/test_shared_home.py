"""What a training job asks of Slurm and of the shared home. Run by benchmarks/run.

The agents, the batch script and the flow's side are real, and all run on the lab's login host.
Slurm's commands are stand-ins that count their calls. inotify counts the files and folders that
are opened, renamed or removed in `cluster.shared`.
"""

import collections
import ctypes
import os
import struct
import sys
import time

import pytest

from support import wait_for, write_tree
from support.slurm_lab import SRUN

pytestmark = [pytest.mark.lab, pytest.mark.timeout(3600)]

SETTLE_S, WINDOW_S = 20, 120
OPEN, CLOSE, MOVED_TO, DELETE, OVERFLOW = 0x20, 0x18, 0x80, 0x200, 0x4000
NOTE = '#!/bin/bash\ntouch "$CALLS/${0##*/}-$$"\n'
SLURM = {
    "srun": SRUN,
    "scontrol": '#!/bin/bash\nseq -f n%g "$NODES"',  # `show hostnames` asks no controller
    "sbatch": f"{NOTE}(setsid bash start.sh >launch.log 2>&1; touch $CALLS/over) >&- 2>&- & echo 7",
    "squeue": NOTE
    + """[ -e "$CALLS/over" ] && exit
        name=$(sed -n 's/^#SBATCH --job-name=//p' "$SHARED"/*/slurm/*/*/start.sh)
        echo "7|$name|p|$NODES|UNLIMITED|RUNNING|UNLIMITED|n[1-$NODES]|None" """,
    "scancel": NOTE,
}


def count_uses(folder, seconds):
    """Return the count for each path."""
    libc = ctypes.CDLL(None)
    watcher, watched, uses = libc.inotify_init1(os.O_NONBLOCK), {}, collections.Counter()
    for path in [folder, *filter(os.path.isdir, folder.rglob("*"))]:
        # Closes are watched only so that two opens in a row are not merged into one event.
        watch = libc.inotify_add_watch(watcher, bytes(path), OPEN | CLOSE | MOVED_TO | DELETE)
        assert watch > 0
        watched[watch] = path
    end = time.monotonic() + seconds
    with open(watcher, "rb", buffering=0) as events:
        while time.monotonic() < end:
            time.sleep(0.2)
            data, at = events.read(1 << 22) or b"", 0
            while at < len(data):
                watch, mask, _, size = struct.unpack_from("iIII", data, at)
                assert not mask & OVERFLOW
                name = data[at + 16 : at + 16 + size].rstrip(b"\0").decode()
                if name and mask & ~CLOSE & 0xFFF:  # a folder's parent names it too
                    uses[watched[watch] / name] += 1
                at += 16 + size
    return uses


@pytest.mark.parametrize("nodes", [8, 32, 64])
def test_requests_in_training(project, figures, monkeypatch, nodes):
    tools, shared, calls = (project.folder / name for name in ("tools", "shared", "calls"))
    for tool in write_tree(tools, SLURM).iterdir():
        tool.chmod(0o755)
    for folder in (calls, *(project.scratch / f"n{n + 1}" for n in range(nodes))):
        folder.mkdir(parents=True)
    path = f"{tools}:{os.environ['PATH']}"
    for name, value in {"PATH": path, "CALLS": calls, "NODES": nodes, "SHARED": shared}.items():
        monkeypatch.setenv(name, str(value))
    keys = {"kind": "slurm", "nodes": nodes, "shared": str(shared), "python": sys.executable}
    project.set(cluster={**keys, "scratch": f"{project.scratch}/$SLURMD_NODENAME", "time_scale": 5})
    go = project.notes / "go"
    rank = f"touch {project.notes}/$RANK; until [ -e {go} ]; do echo at work; sleep 2; done"
    project.script("").set(train={"command": ["sh", "-c", rank]})

    def measure(agents):
        try:
            wait_for(lambda: len(os.listdir(project.notes)) == nodes, 600)
            time.sleep(SETTLE_S)
            before = len(os.listdir(calls))
            uses = count_uses(next(shared.glob("*/slurm")), WINDOW_S)
            figures.note("uses of the home a second", uses.total() / WINDOW_S)
            first = next(shared.glob("*/slurm/*/*/nodes")) / agents.handle.nodes[0]
            others = (
                count
                for path, count in uses.items()
                if first.parent in path.parents and not path.is_relative_to(first)
            )
            figures.note("of those, in the other nodes' mailboxes", sum(others) / WINDOW_S)
            figures.note("commands a minute", (len(os.listdir(calls)) - before) * 60 / WINDOW_S)
        finally:
            go.touch()

    assert project.attempt(measure).error is None
    for command in ("sbatch", "srun", "squeue"):
        figures.note(f"{command} in all", len(list(calls.glob(f"{command}-*"))))
