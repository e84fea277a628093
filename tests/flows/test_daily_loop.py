"""Running a job again and again: edits, trials, packages, curves, and what Prefect is told."""

import base64
import json
import runpy
import subprocess
import time
import uuid

import prefect.flow_engine
import pytest
from prefect import flow, get_client
from prefect.flow_engine import run_flow

from nodestage import JobError, NodestageError
from nodestage.blocks import NodestageCluster, NodestageJob
from nodestage.flows import prestage, train
from nodestage.system.files import remove_tree
from support import ROOT, read_tree, wait_for, write_tree
from support.deployed import cancel_and_kill
from support.wheels import from_folder, write_wheel

pytestmark = pytest.mark.usefixtures("api")


def test_a_finished_job_says_everywhere_that_nothing_ran_and_what_differs(project, api):
    script = """
        logged = json.dumps({"step": 1, "lr": float(sys.argv[1])})
        (checkpoints / "m.jsonl").write_text(logged + "\\n")
        (checkpoints / "c").write_text("1")
    """
    project.script(script, "{params.lr}", params={"lr": "0.5"}, env={"HF_TOKEN": "first-token"})
    git = ["git", "-C", project.folder / "code", "-c", "user.name=a", "-c", "user.email=a@b"]
    for arguments in ("init -q", "add .", "commit -qm one"):
        subprocess.run([*git, *arguments.split()], check=True)
    assert project.train()["earlier"] is None
    claim = json.loads((project.output / "records/0001.claim.json").read_text())
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert claim["setup"]["code"]["commit"] == commit

    (project.folder / "code/run.py").touch()
    project.set(train={"env": project.job["train"]["env"] | {"HF_TOKEN": "second-token"}})
    assert project.train()["earlier"]["differences"] == []

    project.script(script + "    # edited", "{params.lr}", params={"lr": "0.5"})
    result = project.train(lr=0.25, nodes="a:1,b:1")
    earlier, run = result["earlier"], api.latest_run()
    changes = ["code (run.py)", "params.lr (0.5, now 0.25)", "nodes (a:1, now a:1,b:1)"]
    assert (earlier["differences"], earlier["nodes"]) == (changes, {"a": 1})
    assert (result["status"], result["metrics"]) == ("completed", {"lr": 0.5})
    assert all(text in earlier["message"] for text in ("Nothing ran", "--fresh", *changes))
    assert api.state(run)["message"] == earlier["message"]
    wait_for(lambda: earlier["message"] in api.log(run))
    shown = " ".join(api.artifacts(run)["job-results"].split())
    assert earlier["message"] in shown and "| Attempt | Nodes | Ranks |" in shown
    assert "| 1 | 1 | 1 |" in shown and commit[:10] in shown

    again = project.train(resume_from="c", params={"lr": 0.25})
    assert (again["earlier"], again["metrics"]) == (None, {"lr": 0.25})
    run = api.latest_run()
    wait_for(lambda: f"changed since the last attempt: {'; '.join(changes[:2])}" in api.log(run))


def test_packages_are_installed_once_passed_between_nodes_and_shared_by_trials(project, api):
    write_wheel(index := project.folder / "wheels", "lacking")
    script = """
        import lacking, subprocess
        (notes / f"{sys.argv[1]}-{node}").write_bytes(subprocess.check_output(["run-lacking"]))
    """
    project.script(
        script, "{params.n}", params={"n": 1}, requirements=from_folder(index, "lacking")
    )
    project.set(cluster={"nodes": "a:1,b:1"}, output="out/{params.n}").train()
    run = api.latest_run()
    log = wait_for(lambda: "report: " in (log := api.log(run)) and log)
    assert "installed for the nodes: lacking 1.0" in log and log.count("from peers") == 1

    remove_tree(index)
    purged, kept = project.cache_entries()
    remove_tree(purged / "data/lacking")
    project.train(params={"n": 2})
    assert read_tree(project.notes) == {f"{n}-{at}": b"I am 1.0\n" for n in "12" for at in "ab"}
    assert project.cache_entries()[-1] == kept and project.leftovers() == []

    project.set(train={"requirements": from_folder(project.notes, "absent")})
    with pytest.raises(NodestageError, match=r"(?s)cannot be installed.*absent"):
        project.train(params={"n": 3})
    assert not list(project.output.glob("3/records/*"))


def test_a_writable_dataset_takes_new_files_and_its_cached_copy_does_not(project):
    source = write_tree(project.folder / "source", {"train/data.arrow": "rows"})
    script = """
        train = Path(sys.argv[1], "train")
        assert os.listdir(train) == ["data.arrow"] and train.stat().st_mode & 0o200
        (train / "cache-1.arrow").write_text((train / "data.arrow").read_text())
        (train / "data.arrow").unlink()
    """
    project.dataset(source, writable=True).script(script, "{data}")
    assert project.attempt().status == "completed"
    (entry,) = project.cache_entries()
    assert read_tree(entry / "data") == read_tree(source)


def test_curves_are_shown_while_the_script_runs(project, api):
    script = """
        def log(step, loss):
            with open(checkpoints / "log.jsonl", "a") as file:
                print(json.dumps({"step": step, "train/loss": loss, "<b>": -1}), file=file)
        log(1, 7.125)
        until((notes / "seen").exists)
        log(2, 3.375)
    """

    def curves():
        url = api.artifacts(api.latest_run()).get("curvy-curves", ",")
        return base64.b64decode(url.partition(",")[2]).decode()

    process = project.set(name="curvy").script(script).start("run", "job.yaml")
    wait_for(lambda: "train 7.125" in curves(), 120, process.log.read_text)
    (project.notes / "seen").touch()
    assert project.finish(process)[1]["metrics"] == {"train/loss": 3.375, "<b>": -1}
    assert "train 3.375" in curves() and "&lt;b&gt;" in curves()
    assert "train 3.375" in (project.output / "report.html").read_text()


def test_a_traceback_is_logged_once_and_checkpoints_and_failures_are_events(
    project, api, monkeypatch
):
    events = []
    monkeypatch.setattr(
        "nodestage.tasks.announce.emit_event",
        lambda name, _, payload: events.append((name, payload)),
    )
    script = """
        (checkpoints / "c").write_text("1")
        committed(1)
        def deep_inside():
            raise ValueError("the cause")
        deep_inside()
    """
    with pytest.raises(NodestageError, match="in deep_inside"):
        project.script(script).train()
    run = api.latest_run()
    log = wait_for(lambda: "Finished in state Failed" in (log := api.log(run)) and log)
    assert log.count("in deep_inside") == 1 and "ValueError: the cause" in log.splitlines()[-2]
    assert "in deep_inside" in api.state(run)["message"]
    (saved, what), (failed, why) = events
    assert (saved, failed) == ("nodestage.checkpoint.committed", "nodestage.job.failed")
    assert (what["name"], what["attempt"], what["output"]) == ("c", 1, str(project.output))
    assert why["error"].endswith("ValueError: the cause")


def test_a_cancel_is_seen_through_after_prefect_has_killed_the_flow(project, api):
    script = """
        (notes / "ready").touch()
        until(Path(env["NODESTAGE_SAVE_FLAG"]).exists)
        until((notes / "killed").exists)
        (checkpoints / "slow").write_text("saved")
    """
    process = project.script(script, stop_grace=200).start("run", "job.yaml")
    project.wait_for_note("ready")
    run = cancel_and_kill(api, process)
    (project.notes / "killed").touch()
    log = wait_for(lambda: "the nodes are released" in (log := api.log(run)) and log, 120)
    url = f"{project.output}/checkpoints/0001-000001/slow"
    assert f"is kept: {url}" in log and url in api.artifacts(run)["job-results"]
    assert 'class="status cancelled"' in (project.output / "report.html").read_text()
    assert project.leftovers() == []


def test_a_bad_job_has_an_artifact_and_a_typed_name_is_kept(project, api):
    project.dataset(write_tree(project.folder / "source", {"f": "1"})).set(name="named")
    with pytest.raises(JobError):
        project.train()
    assert "a job needs this block" in str(api.artifacts(api.latest_run()))

    with get_client(sync_client=True) as client:
        parameters = {"job": str(project.file)}
        run = client.create_flow_run(prestage, name="low-lr", parameters=parameters)
    run_flow(prestage, flow_run=run, parameters=parameters)
    assert api.get(f"/flow_runs/{run.id}")["name"] == "low-lr"


def test_a_job_and_its_cluster_are_blocks_or_a_mapping(project, api):
    project.script("(notes / node).touch()")
    assert api.get("/block_types/slug/nodestage-cluster")["name"] == "nodestage cluster"
    cluster = project.job["cluster"] | {"nodes": "ours:1"}
    NodestageCluster(text=json.dumps(cluster)).save("ours", overwrite=True)
    job = project.job | {"cluster": "prefect.blocks.nodestage-cluster.ours"}
    NodestageJob(text=json.dumps(job), folder=str(project.folder)).save("kept", overwrite=True)
    assert train("prefect.blocks.nodestage-job.kept")["name"] == "kept"
    assert (project.notes / "ours").exists()

    cluster["scratch"], job["train"]["code"] = project.scratch, project.folder / "code"
    result = train(job | {"cluster": cluster, "output": project.output})
    assert result["earlier"]["differences"] == []


def test_a_lease_that_the_server_has_forgotten_ends_none_of_our_flows(api):
    @flow(name="nodestage-leased")
    def leased():
        keep = prefect.flow_engine.maintain_concurrency_lease
        with keep(uuid.uuid4(), 300, raise_on_lease_renewal_failure=True):
            wait_for(lambda: "slots are no longer reserved" in api.log(api.latest_run()))
            time.sleep(0.5)
        return "went on"

    assert leased() == "went on"


def test_the_example_s_trials_share_one_copy_and_are_compared(project, api):
    example = ROOT / "examples/trials"
    write_tree(project.folder / "trials", {p.name: p.read_text() for p in example.glob("*.*")})
    job = project.folder / "trials/job.yaml"
    job.write_text(f"{job.read_text()}cluster: {json.dumps(project.job['cluster'])}\n")
    rows = runpy.run_path(str(example / "search.py"))["search"](str(job), [0.001, 1e200, 0.1])
    assert [row["lr"] for row in rows] == [0.1, 0.001, 1e200]
    assert rows[0]["loss"] < rows[1]["loss"] and "OverflowError" in rows[2]["result"]
    assert len(list(job.parent.glob("scratch/*/*/datasets/*"))) == 1
    assert api.post("/artifacts/filter", artifacts={"key": {"any_": ["trials"]}})
