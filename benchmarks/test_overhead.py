"""What nodestage adds to Prefect's own cost, with a Prefect server already running."""

import subprocess
import sys
import time

import pytest

from support import write_tree
from support.project import NODESTAGE

pytestmark = pytest.mark.timeout(3600)

EMPTY_FLOW = "from prefect import flow\n@flow\ndef empty(): pass\nempty()"


def timed(*command):
    def run():
        subprocess.run(command, check=True, capture_output=True)

    return run


def test_overhead_of_commands(project, figures):
    project.set(cluster={"nodes": "a:2,b:1"}, train={"model": "resnet50"}, output="out")
    runners = {
        "import_flow": timed(sys.executable, "-c", "from prefect import flow"),
        "help": timed(*NODESTAGE, "--help"),
        "plan": timed(*NODESTAGE, "plan", project.dataset("s3://bucket/images.tar").file),
    }
    figures.race(runners)


def test_overhead_of_a_warm_job(project, api, figures):
    """From the command's start until the last rank runs. The empty flow is timed to its exit."""
    project.dataset(write_tree(project.folder / "source", {f"{n}": "x" for n in range(100)}))
    project.set(train={"command": ["sh", "-c", f"touch {project.notes}/$RANK"]}, output="out")

    def until_ranks_run(nodes):
        def run():
            project.set(cluster={"nodes": nodes})
            began = time.time()
            timed(*NODESTAGE, "run", project.file, "--fresh")()
            return max((project.notes / str(n)).stat().st_mtime for n in range(nodes)) - began

        return run

    until_ranks_run(64)()
    runners = {"empty_flow": timed(sys.executable, "-c", EMPTY_FLOW)}
    figures.race({**runners, "1_node": until_ranks_run(1), "64_nodes": until_ranks_run(64)})
