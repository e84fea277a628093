"""The graph that Prefect's UI draws of a run."""

import pytest

from nodestage import NodestageError
from support import wait_for


def edges_of(api, tasks):
    """Each task's name, with the names of the tasks that lead to it."""
    run = api.latest_run()
    wait_for(
        lambda: sum(t["state_type"] in ("COMPLETED", "FAILED") for t in api.tasks(run)) >= tasks
    )
    graph = dict(api.get(f"/flow_runs/{run}/graph-v2")["nodes"])
    assert len(graph) == tasks
    return [
        (task["label"], {graph[parent["id"]]["label"] for parent in task["parents"]})
        for task in sorted(graph.values(), key=lambda task: task["start_time"])
    ]


def test_each_node_s_tasks_form_a_chain_and_the_edges_are_linear_in_the_nodes(project, api):
    project.set(cluster={"nodes": "a:1,b:1,c:1"}).script("").train()
    expected = {
        "allocate": set(),
        "connect": {f"probe {node}" for node in "abc"},
        "inspect output": {"connect"},
        "claim output": {f"stage nothing on {node}" for node in "abc"},
        "report": {f"clean {node}" for node in "abc"},
    }
    for node in "abc":
        expected |= {
            f"probe {node}": {"allocate"},
            f"stage nothing on {node}": {f"probe {node}", "inspect output"},
            f"train {node}": {f"stage nothing on {node}", "claim output"},
            f"checkpoint {node}": {f"train {node}"},
            f"clean {node}": {f"checkpoint {node}"},
        }
    assert dict(edges_of(api, 20)) == expected


def test_a_lost_node_restarts_after_the_clean_up_and_a_crash_in_place(project, api):
    script = """
        if env["NODESTAGE_ATTEMPT"] == "1" and rank:
            os.kill(os.getppid(), 9)
        time.sleep(600) if env["NODESTAGE_ATTEMPT"] == "1" else sys.exit(3)
    """
    with pytest.raises(NodestageError, match="exited with code 3"):
        project.set(cluster={"nodes": "a:1,b:1"}).script(script, restarts=2).train()
    edges = edges_of(api, 34)
    trains = [parents for name, parents in edges if name == "train a"]
    assert ["checkpoint a" in parents for parents in trains] == [False, False, True]
    first, second = (parents for name, parents in edges if name == "allocate")
    assert not first and "clean a" in second
    assert all("train a" in parents for name, parents in edges if name == "checkpoint a")
    assert all(parents == {"checkpoint a"} for name, parents in edges if name == "clean a")


def test_a_display_that_fails_does_not_end_training(project, api):
    from nodestage.report.observer import Observer, observed_by

    class Broken(Observer):
        def line(self, text, warning=False):
            raise OSError("the terminal has gone")

    with observed_by(Broken()):
        assert project.script("print('a line'); time.sleep(1)").train()["status"] == "completed"
