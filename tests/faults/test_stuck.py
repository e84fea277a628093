"""Waits that must end, and training that a fault elsewhere must not end."""

import contextlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Fake

import pytest

from nodestage.control import agent_client, allocation
from nodestage.control.plan import plan_training
from nodestage.errors import AttemptFailed, NodeLost, NodestageError, Stopped, TransientError
from nodestage.node import watchdog
from nodestage.node.checkpoints.queue import CheckpointQueue
from nodestage.node.checks import probe
from nodestage.spec import load_job
from nodestage.system.files import Lock
from support import read_tree, wait_for, write_tree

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
            rendezvous = agents.call("a", "begin", place=agents.place, datasets={})
            steps = [
                pool.submit(agents.call, n, "train", rendezvous=rendezvous) for n in agents.nodes
            ]
            yield agents, steps
        finally:
            (project.notes / "go").touch()
            agents.detach()
            agents.is_open = False
            agents.release()


def test_an_agent_whose_disk_stops_answering_exits_and_says_so(project):
    hurried = (
        "import runpy, sys; del sys.argv[0]; sys.path.insert(0, sys.argv[0]);"
        "from nodestage.node import watchdog; watchdog.SUPERVISING_S = 0.5;"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    python = project.folder / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -c "{hurried}" "$@"')
    python.chmod(0o755)
    project.set(cluster={"python": "./python"})
    project.script('os.mkfifo(checkpoints.parent / "reports/progress.json"); time.sleep(600)')
    with training(project) as (_, (step,)):
        with pytest.raises(NodeLost, match=r"^a: .*could not look at its ranks' files"):
            step.result(30)
        assert project.processes() == {}


def test_how_long_a_step_may_stand_still():
    def ends_after(step_s=2, signs=lambda now: 0, steps=("stage",), **state):
        dog = watchdog.Watchdog()
        for now in range(step_s, 25_000, step_s):
            if dog.tick(now, watchdog.Activity(frozenset(steps), signs(now), **state)):
                return now - step_s - 2
        return None

    assert ends_after() == watchdog.STAGING_S
    assert ends_after(leaving=True) == watchdog.LEAVING_S
    assert ends_after(abandoned=True) == watchdog.ABANDONED_S
    assert ends_after(abandoned=True, signs=lambda now: now // 1000) is None
    assert ends_after(abandoned=True, step_s=1000) is None  # the whole job was suspended
    assert ends_after(steps=(), abandoned=True, leaving=True) is None


def test_a_driver_that_never_answers_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(probe, "visible_gpus", lambda: time.sleep(2))
    monkeypatch.setattr(probe, "_DRIVER_S", 0.01)
    with pytest.raises(NodestageError, match="the GPU driver has not answered"):
        probe.check_gpus(Fake(ranks=1), tmp_path)


def test_an_entry_that_changed_after_the_last_look_is_given_up():
    entries = {"a": {"c": {"signature": "s", "files": 1, "written_ns": 1, "still_s": 0}}}
    drain, warnings = CheckpointQueue(1, 1, None), []
    for _ in range(5):
        shares = {"a": {wanted.id: {"stale": True} for wanted in drain.queue}}
        warnings += drain.advance(shares, ended=True)
        drain.consider(entries, exited=True)
    assert (drain.queue, warnings) == ([], ["not kept, as it changed after the ranks ended: c"])


@pytest.mark.parametrize("witness_hears", [True, False])
def test_a_stalled_journal_is_no_loss_while_a_peer_would_know(monkeypatch, witness_hears):
    monkeypatch.setattr(agent_client, "_SILENT_S", 0.3)
    monkeypatch.setattr(agent_client, "_SUSPECT_S", 0.03)
    sent, began = {}, time.monotonic()

    def read(handle, slot, cursor):
        time.sleep(0.01)
        age_s = time.monotonic() - began
        if age_s > 0.9:
            return [{"kind": "reply", "id": sent[slot], "value": "done"}], 0
        return [{"kind": "heartbeat"}] * (age_s < 0.2 or (slot == "a" and witness_hears)), 0

    def send(handle, slot, message):
        sent[slot] = message["id"]

    cluster = Fake(read=read, send=send, status=lambda _: Fake(gone={}))
    a, b = (agent_client.AgentClient(cluster, None, slot, "test") for slot in "ab")
    b.witnesses = [a]
    with ThreadPoolExecutor() as pool:
        _, step = (pool.submit(each.call, "train") for each in (a, b))
    if witness_hears:
        assert step.result() == "done"
    else:
        assert "has been silent" in str(step.exception())


@pytest.mark.usefixtures("api")
def test_a_second_run_that_fails_before_it_follows_leaves_training_alone(project, monkeypatch):
    def fail(*_, **__):
        raise TransientError("the connection broke")

    with training(project.script(WAITS).set(io_retries=0)) as (agents, (step,)):
        project.wait_for_note("a")
        monkeypatch.setattr("nodestage.tasks.run.Run.call", fail)
        with pytest.raises(TransientError):
            project.train()
        (project.notes / "go").touch()
        step.result(30)
        assert agents.call("a", "checkpoint")["status"] == "completed"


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
        agents.call("a", "checkpoint")
        error = AttemptFailed("b: the node was lost.")
        assert type(agents.explain(error)) is AttemptFailed
        (handle,) = (cluster := agents.plan.cluster).list()
        agent_client.AgentClient(cluster, handle, "a", "cancel").post("stop", how="cancel", lost=[])
        assert type(agents.explain(error)) is Stopped
    assert read_tree(project.output)["logs/0001/rank-0.log"] == b"*** ***\n***\n***\n"


@pytest.mark.usefixtures("api")
@pytest.mark.parametrize("late_s", [1, pytest.param(70, marks=pytest.mark.slow)])
def test_a_warm_node_waits_for_one_that_is_still_staging(project, late_s):
    project.dataset(write_tree(project.folder / "source", {"f": "1"})).stage()
    project.set(cluster={"nodes": "a:1,b:1"}).script(WAITS)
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
