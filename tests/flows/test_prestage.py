import pytest
from prefect import flow

from nodestage import NodestageError
from nodestage.flows import prestage
from support import read_tree, wait_for, write_tree

pytestmark = pytest.mark.usefixtures("api")


def stage_task(api):
    run = api.latest_run()
    name, ended = "stage data on a", ("COMPLETED", "FAILED")
    found = wait_for(
        lambda: [t for t in api.tasks(run) if t["name"] == name and t["state_type"] in ended]
    )
    return found[0]["state_type"], found[0]["run_count"]


def test_a_transient_error_is_retried_by_the_task(project, web, api):
    web.files["f"], web.faults = b"content", [503] * 6
    result = prestage.with_options(flow_run_name="mine")(str(project.dataset(f"{web.url}/f").file))
    assert api.get(f"/flow_runs/{api.latest_run()}")["name"] == "mine"
    assert read_tree(result["nodes"][0]["datasets"]["data"]["path"]) == {"f": b"content"}
    assert stage_task(api) == ("COMPLETED", 2)


def test_a_permanent_error_is_not(project, web, api):
    with pytest.raises(NodestageError, match=r"^a: Cannot read .*/f: the server answered 404"):
        prestage(str(project.dataset(f"{web.url}/f").file))
    assert (stage_task(api), web.requests) == (("FAILED", 1), [("HEAD", "f"), ("GET", "f")])
    assert project.leftovers() == []


def test_nodes_stage_side_by_side(project, web):
    web.files.update({f"set/{n}": b"x" for n in range(3)})
    web.hold_after_bytes = 0
    project.set(cluster={"nodes": 3}).dataset(f"{web.url}/set/")
    process = project.start("stage", "job.yaml")
    wait_for(lambda: {("GET", f"set/{n}") for n in range(3)} <= set(web.requests), 120)
    web.hold_after_bytes = None
    nodes = project.finish(process)[1]["nodes"]
    assert [node["datasets"]["data"]["origin_bytes"] for node in nodes] == [1, 1, 1]


def test_nodes_never_hold_different_bytes(project):
    project.dataset(write_tree(project.folder / "source", {"f": "old"}), immutable=True).stage()
    write_tree(project.folder / "source", {"f": "new"})
    project.set(cluster={"nodes": "b"}).stage_together()
    with pytest.raises(NodestageError, match=r"different copies of data \(a against b\)"):
        prestage(str(project.set(cluster={"nodes": "a,b"}).file))


def test_in_a_user_s_flow_one_bad_job_stops_no_other(project):
    project.dataset(write_tree(project.folder / "source", {"f": "1"}), keep=False)

    @flow
    def nightly():
        return prestage([str(project.folder / "missing.yaml"), str(project.file)])

    with pytest.raises(NodestageError, match=r"missing\.yaml"):
        nightly()
    assert len(project.cache_entries()) == 1
    assert prestage("") == {"status": "completed", "jobs": []}
