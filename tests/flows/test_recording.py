"""What a run leaves to read: its report in `output`, and its artifacts and log on the server."""

import json
import os
import threading
from unittest.mock import Mock

import pytest
from prefect.blocks.system import Secret
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import PREFECT_API_URL, temporary_settings

from nodestage import JobError, NodestageError
from nodestage.flows import prestage
from nodestage.report.observer import observed_by
from nodestage.tasks.jobs import read_job
from support import wait_for, write_tree

HIDDEN = "from-a-block-0123"


def test_a_failed_run_shows_its_failure_and_keeps_a_block_s_secret(project, api):
    Secret(value=HIDDEN).save("story", overwrite=True)
    project.set(name="My <b>job").dataset(write_tree(project.folder / "source", {"f": "123"}))
    project.script(
        """
        (notes / "given").write_text(env["PLAIN"])
        (checkpoints / "c").write_text("1")
        committed(1)
        sys.exit(f"<i>gave up</i> with {env['PLAIN']}")
        """,
        env={"PLAIN": "${prefect.blocks.secret.story}"},
        restarts=1,
    )
    with pytest.raises(NodestageError):
        project.train()
    run = api.latest_run()
    page, found = (project.output / "report.html").read_text(), api.artifacts(run)

    assert (project.notes / "given").read_text() == HIDDEN
    assert api.get(f"/flow_runs/{run}")["name"] == "train My <b>job"
    assert page == (project.output / "logs/0002/report.html").read_text()
    assert page.count("&lt;i&gt;gave up&lt;/i&gt; with ***") == 3  # at the top, and each attempt
    assert json.loads(found["my-b-job-staging"])[0]["From source"] == "3 B"
    assert "<i>gave up</i> with ***" in found["my-b-job-failure"]
    assert f"{project.output}/checkpoints/0001-000001/c" in found["my-b-job-results"]
    wait_for(lambda: "Finished in state Failed" in api.log(run).rpartition("report: ")[2])
    assert "Traceback" not in api.log(run) and "state Completed" not in api.log(run)
    assert HIDDEN not in page + json.dumps(found) + api.log(run)


def test_a_missing_block_is_named_with_its_line(project, api):
    project.dataset("s3://b/k", storage_options={"key": "${prefect.blocks.secret.absent}"})
    with pytest.raises(JobError, match=r"line \d+: datasets.data.*no block secret/absent"):
        prestage(str(project.file))


def test_a_server_that_refuses_a_block_is_no_traceback(project, api, web):
    web.status = 403
    project.dataset("s3://b/k", storage_options={"key": "${prefect.blocks.secret.key}"})
    with (
        temporary_settings({PREFECT_API_URL: f"{web.url}/api"}),
        pytest.raises(JobError, match=r"did not give the block secret/key \(.*403"),
    ):
        read_job(str(project.file), training=False)


def test_no_report_or_artifact_fails_or_holds_up_a_run(project, api, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(SyncPrefectClient, "create_artifact", lambda *_, **__: release.wait(300))
    os.makedirs(project.output / "report.html/in-the-way")
    try:
        result = project.script("").train()
        assert any(thread.name == "artifacts" for thread in threading.enumerate())
    finally:
        release.set()
    assert (result["status"], result["report"], project.leftovers()) == ("completed", None, [])


def test_training_goes_on_when_the_log_and_the_display_raise(project, api, monkeypatch):
    broken = Mock(side_effect=OSError("no space left on device"))
    for module in ("log", "gang"):
        monkeypatch.setattr(f"nodestage.tasks.{module}.get_run_logger", broken)
    display = Mock(
        **{name: Mock(side_effect=OSError) for name in ("began", "progress", "staged", "line")}
    )
    project.dataset(write_tree(project.folder / "source", {"f": "1"}))
    project.script('print("a line"), (checkpoints / "c").write_text("1"), committed(1)')
    with observed_by(display):
        assert project.train()["status"] == "completed"
    assert all(each.called for each in (broken, display.began, display.staged, display.line))
    assert [commit["name"] for commit in project.commits()] == ["c"]
