"""The lab's three nodes, with the pace and the relay of a large job."""

import dataclasses

import pytest

from nodestage.clusters import open_cluster
from nodestage.control.monitor import find_live
from nodestage.control.release import cancel
from nodestage.errors import NodestageError, Stopped
from nodestage.protocol.replies import AgentState
from nodestage.protocol.timing import Timing
from nodestage.spec import load_job
from support import wait_for

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("api")]

COUNTS = """
    note(f"ready-{node}")
    for step in range(10_000):
        print(f"step {step} of {node}.")
        if asked_to_save():
            break
        time.sleep(0.5)
    (checkpoints / f"saved-{node}").write_text("x")
"""


@pytest.fixture
def cluster(monkeypatch):
    usual = Timing.sharing_a_disk

    def as_a_large_job(timing, nodes):
        return dataclasses.replace(usual(timing, 8), resting_s=600 if nodes > 2 else 0)

    monkeypatch.setattr(Timing, "sharing_a_disk", as_a_large_job)
    return {"kind": "slurm", "login": "login", "shared": "/mnt/shared", "nodes": "n1:1,n2:1,n3:1"}


def wait_for_a_relayed_line(lab, api):
    """Wait until the run's log has a line of n3's that its own journal still lacks."""
    (journal,) = lab.shared.glob("nodestage-runs-*/slurm/*/*/nodes/n3/journal.jsonl")

    def relayed():
        shown = api.log(api.latest_run()).count("of n3.")
        return shown > journal.read_text().count("of n3.") + 10

    wait_for(relayed, 120)


def test_lines_and_messages_pass_while_the_mailboxes_rest(job, lab, api):
    running = job.script(COUNTS).begin()
    wait_for_a_relayed_line(lab, api)
    edited = load_job(str(job.file), ["cluster.nodes=1"], training=True)
    cluster, timing = open_cluster(edited), dataclasses.replace(edited.cluster.timing, monitor_s=60)
    monitor = find_live(cluster, "", timing)
    before = api.log(api.latest_run()).count("of n3.")
    lines = [line.text for line in monitor.new_lines() if line.node == "n3"]
    assert len(lines) >= before and lines == [f"step {n} of n3." for n in range(len(lines))]
    assert [view.status.activity.state for view in monitor.nodes()] == [AgentState.TRAINING] * 3

    wait_for_a_relayed_line(lab, api)
    assert cancel(cluster, "", timing) and isinstance(running.exception(), Stopped)
    saved = {file["path"] for commit in job.commits() for file in commit["files"]}
    assert saved == {"saved-n1", "saved-n2", "saved-n3"}
    printed = job.stored("logs/0001/rank-2.log").count("\n")
    wait_for(lambda: api.log(api.latest_run()).count("of n3.") == printed)


def test_with_the_first_node_lost_the_others_use_their_own_mailboxes(job, lab, api):
    job.tidy = False
    running = job.script(COUNTS, restarts=0).begin()
    wait_for_a_relayed_line(lab, api)
    lab.control("crash", "n1")
    try:
        with pytest.raises(NodestageError, match="n1") as caught:
            running.result(300)
    finally:
        lab.control("boot", "n1")
    assert "n2:" not in str(caught.value) and "n3:" not in str(caught.value)
    printed = job.stored("logs/0001/rank-2.log").count("\n")
    wait_for(lambda: api.log(api.latest_run()).count("of n3.") == printed)
    wait_for(lambda: not lab.user("squeue", "-h"), 120, "the job to end")
