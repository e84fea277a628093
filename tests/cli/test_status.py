"""The JSON and the text of `nodestage status`, for each kind of answer."""

import time
from types import SimpleNamespace as Fake

from nodestage.cli.status import InferredState, LiveJob, StoredJob
from nodestage.control.monitor import Absence, NodeView
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.replies import Activity, AgentState, AgentStatus, CoordinatorStatus


def test_a_job_in_the_queue_is_not_said_to_lack_a_flow():
    job = LiveJob([NodeView("a", Absence.WAITING, "no GPUs"), NodeView("b", Absence.GONE, "why")])
    assert job.to_json() == {
        "running": True,
        "followed": False,
        "state": "waiting",
        "nodes": [
            {"name": "a", "detail": "no GPUs", "state": "waiting"},
            {"name": "b", "detail": "why", "state": "gone"},
        ],
    }
    head, nodes = filter(None, job.lines("job"))
    assert head == "job: waiting" and "a     waiting  no GPUs" in nodes


def test_a_job_that_nothing_follows_is_pointed_out():
    lines = list(filter(None, LiveJob([NodeView("a", Absence.SILENT, "why")]).lines("job")))
    assert lines[0] == "job: running" and lines[-1].startswith("No flow follows it")


def test_only_a_recorded_result_has_an_end_and_only_a_started_job_a_reason():
    usual = {"attempt", "checkpoint", "state"}
    assert set(StoredJob(InferredState.NOT_STARTED).to_json()) == usual
    assert set(StoredJob(InferredState.LOST, "why", 1).to_json()) == {*usual, "reason"}
    ended = StoredJob(AttemptStatus.COMPLETED, None, 2, "c", Fake(training=None, ended_at=5.0))
    assert set(ended.to_json()) == {*usual, "reason", "training", "ended_at"}
    assert list(filter(None, ended.lines("job"))) == ["job: completed (attempt 2)", "checkpoint: c"]


def test_a_live_job_shows_its_checkpoint_s_age_and_what_is_held_back():
    held = ["step-9: b has none of it"]
    coordinator = CoordinatorStatus(1, "out/c", [], 0, None, None, time.time() - 7200, held)
    activity = Activity(AgentState.TRAINING, coordinator=coordinator)
    agent = AgentStatus("job", "", [], None, None, True, False, True, activity=activity)
    job = LiveJob([NodeView("a", agent)])
    assert 7200 <= job.to_json()["checkpoint_age_s"] < 7260 and job.to_json()["not_whole"] == held
    assert list(filter(None, job.lines("job")))[2:] == [
        "checkpoint: out/c (saved 2 h 0 min ago)",
        "held back: step-9: b has none of it",
    ]
