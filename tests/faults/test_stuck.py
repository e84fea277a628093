"""Waits that must end, and training that a fault elsewhere must not end."""

import contextlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodestage.control import agent_client, allocation
from nodestage.control.plan import plan_training
from nodestage.errors import AttemptFailed, NodeLost, NodestageError, TransientError
from nodestage.node.checks import gpu_checks
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.steps import AwaitResult, ClaimOutput, RunRanks, Stop
from nodestage.protocol.timing import Timing
from nodestage.spec import load_job
from nodestage.system.files import Lock
from support import read_tree, wait_for, write_tree
from support.lab import QUICK, QUICK_TIMING

WAITS = """
    (notes / node).write_text(str(time.time()))
    until((notes / "go").exists)
"""


@contextlib.contextmanager
def training(project):
    """Real agents without Prefect. Yields them, and each node's `train` step."""
    agents = allocation.Allocation(plan_training(load_job(str(project.file), training=True)))
    with ThreadPoolExecutor() as pool:
        try:
            agents.open()
            rendezvous = agents.ask("a", ClaimOutput(agents.place, {}))
            steps = [pool.submit(agents.ask, n, RunRanks(rendezvous)) for n in agents.nodes]
            yield agents, steps
        finally:
            (project.notes / "go").touch()
            agents.detach()
            agents.is_open = False
            agents.release()


def test_an_agent_whose_disk_stops_answering_exits_and_says_so(project):
    hurried = (
        "import runpy, sys; del sys.argv[0]; sys.path.insert(0, sys.argv[0]);"
        "from nodestage.node import watchdog;"
        "watchdog.Workload.limit_s = lambda w, _: 99 - 98.5 * w.supervising;"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    python = project.folder / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -c "{hurried}" "$@"')
    python.chmod(0o755)
    project.set(cluster={"python": "./python"})
    project.script('os.mkfifo(Path.cwd().parent / "reports/progress.json"); time.sleep(600)')
    with training(project) as (_, (step,)):
        with pytest.raises(NodeLost, match=r"^a: .*could not look at its ranks' files"):
            step.result(30)
        assert project.processes() == {}


def test_a_driver_that_never_answers_is_named(monkeypatch):
    monkeypatch.setattr(gpu_checks, "ask_driver", lambda: time.sleep(2))
    with pytest.raises(NodestageError, match="the GPU driver has not answered"):
        gpu_checks.driver_of_node(Timing(gpu_driver_s=0.01))


@pytest.mark.usefixtures("api")
def test_a_second_run_that_fails_before_it_follows_leaves_training_alone(project, monkeypatch):
    def fail(*_, **__):
        raise TransientError("the connection broke")

    with training(project.script(WAITS).set(io_retries=0)) as (agents, (step,)):
        project.wait_for_note("a")
        monkeypatch.setattr("nodestage.tasks.gang.GangNode.ask", fail)
        with pytest.raises(TransientError):
            project.train()
        (project.notes / "go").touch()
        step.result(30)
        assert agents.ask("a", AwaitResult()).status == "completed"


def test_a_failure_during_a_cancel_is_a_cancel_and_inherited_secrets_are_masked(
    project, monkeypatch
):
    monkeypatch.setenv("WANDB_API_KEY", "planted-in-the-shell")
    key = "-----BEGIN KEY-----\nplanted-on-a-line-of-its-own\n-----END KEY-----"
    body = "\n    print(env['WANDB_API_KEY'], env['SSH_KEY'])" + WAITS
    with training(project.script(body, env={"SSH_KEY": key})) as (agents, (step,)):
        project.wait_for_note("a")
        (project.notes / "go").touch()
        step.result(30)
        agents.ask("a", AwaitResult())
        error = AttemptFailed("b: the node was lost.")
        assert not agents.evidence_on(error).cancelled
        (handle,) = (cluster := agents.plan.cluster).list()
        other = agent_client.AgentClient(cluster, handle, "a", "cancel", Timing())
        other.tell(Stop(StopKind.CANCEL))
        assert agents.evidence_on(error).cancelled
    assert read_tree(project.output)["logs/0001/rank-0.log"] == b"*** ***\n"


@pytest.mark.usefixtures("api")
@pytest.mark.parametrize(
    ("keys", "late_s"),
    [({}, 1), pytest.param(QUICK, QUICK_TIMING.idle_exit_s + 3, marks=pytest.mark.services)],
)
def test_a_warm_node_waits_for_one_that_is_still_staging(project, keys, late_s):
    project.dataset(write_tree(project.folder / "source", {"f": "1"})).stage()
    project.set(cluster={"nodes": "a:1,b:1", **keys}).script(WAITS)
    (project.notes / "go").touch()
    own = project.scratch / f"b/nodestage-{os.geteuid()}"
    own.mkdir(0o700, parents=True)

    def let_b_stage():
        with lock:
            wait_for((own / "runs").exists)
            time.sleep(late_s)
            return time.time()

    (lock := Lock(own / "lock")).acquire()
    with ThreadPoolExecutor() as pool:
        released = pool.submit(let_b_stage)
        assert project.train()["status"] == "completed"
    assert min(float((project.notes / node).read_text()) for node in "ab") > released.result()
