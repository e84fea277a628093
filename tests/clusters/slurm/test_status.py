"""An allocation's status, from its folder and from `squeue`'s rows, with no cluster at hand."""

import json

import pytest

from nodestage.clusters import Handle
from nodestage.clusters.slurm.queue import read_squeue
from nodestage.clusters.slurm.status import status_of
from nodestage.clusters.transport.answers import AgentFiles, LaunchRecord, RunFolder
from nodestage.protocol.codec import encode
from nodestage.protocol.endings import Ending
from nodestage.protocol.mailbox import ExitReason, ExitRecord
from nodestage.spec.cluster import Cluster

ALIVE = AgentFiles(9, still_s=1)


def status(rows, agents, **keys):
    handle = Handle("train-x", "train-x-1", tuple(agents), "digest")
    run = RunFolder(agents, LaunchRecord("7"), launcher_alive=False, log="", age_s=999)
    return status_of(Cluster(kind="slurm", **keys), handle, run, read_squeue(rows, "ours"), 999)


@pytest.mark.parametrize("rows", ["", "7|another job|CANCELLED|9:00|n1|None"])
def test_a_job_that_slurm_has_forgotten_or_whose_id_is_another_s(rows):
    agents = {"alive": ALIVE, "silent": AgentFiles(9, 99), "killed": AgentFiles(9, 99, 137)}
    found = status(rows, agents)
    assert found.gone == {"silent": "its Slurm job has ended.", "killed": "its agent was killed"}
    assert (found.waiting, found.ending) == ({}, None)


@pytest.mark.parametrize(
    ("state", "ending"),
    [
        ("CANCELLED", Ending.CANCELLED),
        ("PREEMPTED", Ending.INTERRUPTED),
        ("SUSPENDED", Ending.INTERRUPTED),
        ("TIMEOUT", Ending.INTERRUPTED),
        ("RUNNING", None),
        ("NODE_FAIL", None),
    ],
)
def test_slurm_s_state_gives_the_ending(state, ending):
    assert status(f"7|ours|{state}|9:00|n1|None", {"a": ALIVE}).ending is ending


def test_a_state_that_we_do_not_know_is_quoted():
    found = status("7|ours|BRAND_NEW|9:00|n1|None", {"a": AgentFiles(9, 99)})
    assert found.gone == {"a": "Slurm job 7 ended as BRAND_NEW."}


def test_an_agent_s_exit_record_is_passed_on():
    record = ExitRecord(ExitReason.IDLE, "no work")
    agents = {
        "idle": AgentFiles(9, 1, 0, json.dumps(encode(record))),
        "damaged": AgentFiles(9, 1, 1, '{"reason": '),
    }
    assert status("7|ours|RUNNING|9:00|n1|None", agents).exits == {"idle": record}


def test_a_short_time_scale_does_not_take_a_slower_job_s_agent_for_dead():
    assert status("", {"a": AgentFiles(9, still_s=5)}, time_scale=0.05).gone == {}


@pytest.mark.parametrize(("scale", "saving_s"), [(0.25, 75), (1, 300), (10, 3000)])
def test_the_time_to_save_follows_the_time_scale(scale, saving_s):
    found = status("7|ours|RUNNING|10:00:00|n1|None", {"a": ALIVE}, time_scale=scale)
    assert found.usable_s == 36000 - saving_s
