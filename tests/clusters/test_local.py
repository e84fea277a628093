import dataclasses
import subprocess
import sys

import pytest

from nodestage.control.plan import plan_training, plan_upkeep
from nodestage.errors import NodeLost
from nodestage.protocol.steps import ListCache
from nodestage.spec import load_job
from support import read_tree, write_tree
from support.contract import SECRET, Contract


class TestLocal(Contract):
    @pytest.fixture
    def plan(self, project):
        project.set(cluster={"nodes": "a:2,b:1"})
        project.dataset("s3://bucket/x", storage_options={"secret": SECRET})
        yield plan_upkeep(load_job(str(project.file), training=False), "stage")
        assert project.leftovers() == []

    @pytest.fixture
    def kill(self, project):
        return lambda handle, node: project.kill_agent(node)


def test_a_node_needs_nothing_installed(project):
    bare = project.folder / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    source = write_tree(project.folder / "source", {"f": b"content"})
    project.set(cluster={"python": "bare/bin/python"}).dataset(f"local://{source}")
    assert read_tree(project.stage().path) == {"f": b"content"}


def test_an_agent_that_cannot_start_is_quoted(project):
    python = write_tree(project.folder, {"python": "#!/bin/sh\necho no libpython >&2"}) / "python"
    python.chmod(0o755)
    with pytest.raises(NodeLost, match=r"a did not start: .*no libpython"):
        project.set(cluster={"python": "./python"}).step(ListCache())
    assert project.leftovers() == []


def test_nodes_get_their_own_share_of_the_visible_gpus(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,7")
    project.set(cluster={"nodes": "a:2,b:1", "gpus": True}).script("")
    plan = plan_training(load_job(str(project.file), training=True))
    first, second = plan.cluster.render(plan.request).splitlines()
    assert "CUDA_VISIBLE_DEVICES=2,3 " in first and "CUDA_VISIBLE_DEVICES=7 " in second
    staging = dataclasses.replace(
        plan.request, job=dataclasses.replace(plan.request.job, training=None)
    )
    assert "CUDA" not in plan.cluster.render(staging)
