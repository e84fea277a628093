"""prefect.yaml against a real server and a real process worker."""

import pytest

from support import wait_for, write_tree
from support.deployed import deploy, run_deployment, worker


@pytest.fixture(scope="module")
def deployed(api, tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    deploy("")
    with worker(folder):
        yield {each["name"]: each for each in api.post("/deployments/filter")}


def test_a_failed_run_that_is_retried_resumes_and_copies_nothing(deployed, api, project, web):
    web.files["f"] = b"content"
    project.dataset(f"{web.url}/f").script(
        """
        (checkpoints / "c").write_text(Path(resume).read_text() + "2" if resume else "1")
        if not resume:
            committed(1)
            sys.exit("the first try fails")
        """
    )
    run = run_deployment("train", f"job={project.file}", "fresh=true")
    assert "the first try fails" in api.wait(run)["message"]
    api.retry(run)
    assert api.wait(run)["type"] == "COMPLETED"
    assert (project.output / "checkpoints/0002-000001/c").read_text() == "12"
    assert (web.sent_bytes, project.leftovers()) == (len(b"content"), [])


def test_cancel_from_the_ui_saves_and_cleans_up(deployed, api, project):
    project.dataset(write_tree(project.folder / "source", {"f": "1"})).script(
        """
        (notes / "ready").touch()
        until(Path(env["NODESTAGE_SAVE_FLAG"]).exists)
        (checkpoints / "on-request").write_text("saved")
        """
    )
    run = run_deployment("train", f"job={project.file}")
    project.wait_for_note("ready")
    wait_for(lambda: "job-staging" in api.artifacts(run), 30, "the table, while training runs")
    api.cancel(run)
    assert api.wait(run)["type"] == "CANCELLED"
    wait_for(lambda: not project.leftovers(), 30, "the clean-up")
    assert [commit["name"] for commit in project.commits()] == ["on-request"]


def test_the_schedules_are_there_and_one_fires(deployed, api, project):
    schedules = {name: len(each["schedules"]) for name, each in deployed.items()}
    assert schedules == {"train": 0, "prestage": 1, "sweep": 1}
    project.dataset(write_tree(project.folder / "source", {"f": "1"}))
    path = f"/deployments/{deployed['prestage']['id']}/schedules"
    soon = {"schedule": {"interval": 15}, "parameters": {"job": [str(project.file)]}}
    (schedule,) = api.send("POST", path, [soon])
    try:
        ours = {"id": {"any_": [deployed["prestage"]["id"]]}}
        done = {"state": {"type": {"any_": ["COMPLETED"]}}}
        runs = wait_for(
            lambda: api.post("/flow_runs/filter", deployments=ours, flow_runs=done), 135
        )
    finally:
        api.send("DELETE", f"{path}/{schedule['id']}")
    assert runs[0]["auto_scheduled"]
    assert [(entry / "data/f").read_text() for entry in project.cache_entries()] == ["1"]


@pytest.mark.slow
def test_prestaging_never_overlaps_and_its_event_starts_training(deployed, api, project, web):
    web.files["f"], web.hold_after_bytes = bytes(4 << 20), 1 << 20
    project.dataset(f"{web.url}/f").script("(notes / 'trained').touch()")
    first = api.start("prestage", job=[str(project.file)], then_train=True)
    wait_for(lambda: ("GET", "f") in web.requests, 120, "staging to begin")
    second = api.wait(api.start("prestage", job=str(project.file)))
    assert second["type"] == "CANCELLED" and "concurrency" in second["message"]
    assert not (project.notes / "trained").exists()
    web.hold_after_bytes = None
    assert api.wait(first)["type"] == "COMPLETED"
    project.wait_for_note("trained")
    (run,) = (r for r in api.runs_of("train") if r["parameters"]["job"] == str(project.file))
    assert api.wait(run["id"])["type"] == "COMPLETED" and web.sent_bytes == 4 << 20
