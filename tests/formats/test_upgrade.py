"""The last release, taken from git's history, starts a job. This version takes it over."""

import os
import subprocess
import sys

import pytest

from nodestage.control.plan import plan_training
from nodestage.spec import load_job
from support import wait_for, write_tree
from support.release import unpack_release

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("api")]

SCRIPT = """
    if resume:
        (notes / f"resumed-{node}").write_text(Path(resume).read_text())
        sys.exit(0)
    print("training on", node)
    (notes / f"ready-{node}").touch()
    flag = Path(env["NODESTAGE_SAVE_FLAG"])
    until(lambda: flag.exists() or (notes / "go").exists())
    if node == "a":
        (checkpoints / "step-1").write_text("saved")
    if flag.exists():
        time.sleep(600)
"""
# Local nodes have no queue. So that release's flow hands its agents what ours would after one.
HANDING_OVER = """
import os
if text := os.environ.pop("TEST_SECRETS", None):
    from nodestage import wire
    wire.Secrets.dumps = lambda self: open(os.environ["TEST_HANDED"], "w").close() or text
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The variables under which `python -m nodestage` is that release."""
    env = unpack_release(tmp_path_factory.mktemp("release"))
    subprocess.run([sys.executable, "-c", "import nodestage.wire"], env=env, check=True)
    return env


@pytest.fixture
def running(project, release, request):
    """The release's agents in mid-training, with their flow killed."""
    project.dataset(write_tree(project.folder / "source", {"f": "1"}))
    project.set(cluster={"nodes": "a:1,b:1"}).script(SCRIPT, stop_grace=1)
    env = {**os.environ, **release}
    if getattr(request, "param", None) == "with our secrets":
        hook = write_tree(project.folder / "hook", {"sitecustomize.py": HANDING_OVER})
        env["PYTHONPATH"] += f":{hook}"
        plan = plan_training(load_job(str(project.file), training=True))
        env["TEST_SECRETS"] = plan.request.secrets.dumps()
        env["TEST_HANDED"] = str(project.notes / "handed")
    flow = project.start("run", "job.yaml", env=env)
    for node in "ab":
        project.wait_for_note(f"ready-{node}")
    flow.kill()
    return project


def test_its_live_job_is_watched_and_followed_to_the_end(running):
    _, status = running.cli("status", "job.yaml", "--stacks")
    assert (status["state"], status["attempt"], status["undrained"]) == ("training", 1, [])
    assert "run.py" in status["stacks"]
    lines = running.cli("logs", "job.yaml")[1]["lines"]
    assert [line["text"] for line in lines] == ["training on a", "training on b"]
    flow = running.start("run", "job.yaml")
    wait_for(lambda: "already running" in flow.log.read_text(), 120)
    (running.notes / "go").touch()
    code, result = running.finish(flow)
    assert (code, result["checkpoint"]) == (0, f"{running.output}/checkpoints/0001-000001/step-1")
    assert result["report"] == f"{running.output}/report.html"
    assert running.leftovers() == []


@pytest.mark.parametrize("running", ["with our secrets"], indirect=True)
def test_its_live_job_is_cancelled_and_resumed_with_nothing_read_again(running):
    assert (running.notes / "handed").exists()
    assert running.cli("cancel", "job.yaml")[1]["was_running"]
    copies = [node["datasets"]["data"] for node in running.train()["nodes"]]
    assert [(copy["origin_bytes"], copy["peer_bytes"]) for copy in copies] == [(0, 0)] * 2
    assert [(running.notes / f"resumed-{node}").read_text() for node in "ab"] == ["saved"] * 2
