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


def status(rows, agents, hosts=(), running_s=999, **keys):
    handle, spec = Handle("train-x", "train-x-1", tuple(agents), "digest"), Cluster(**keys)
    run = RunFolder(agents, LaunchRecord("7"), False, log="", age_s=999, hosts=dict(hosts))
    return status_of(spec, spec.timing, handle, run, read_squeue(rows, "ours"), running_s)


@pytest.mark.parametrize("rows", ["", "7|another job|p|1|9:00|CANCELLED|9:00|n1|None"])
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
    assert status(f"7|ours|p|1|9:00|{state}|9:00|n1|None", {"a": ALIVE}).ending is ending


def test_a_state_that_we_do_not_know_is_quoted():
    found = status("7|ours|p|1|9:00|BRAND_NEW|9:00|n1|None", {"a": AgentFiles(9, 99)})
    assert found.gone == {"a": "Slurm job 7 ended as BRAND_NEW."}


def test_an_agent_s_exit_record_is_passed_on():
    record = ExitRecord(ExitReason.IDLE, "no work")
    agents = {
        "idle": AgentFiles(9, 1, 0, json.dumps(encode(record))),
        "damaged": AgentFiles(9, 1, 1, '{"reason": '),
    }
    assert status("7|ours|p|1|9:00|RUNNING|9:00|n1|None", agents).exits == {"idle": record}


def test_a_short_time_scale_does_not_take_a_slower_job_s_agent_for_dead():
    assert status("", {"a": AgentFiles(9, still_s=5)}, time_scale=0.05).gone == {}


@pytest.mark.parametrize(("scale", "saving_s"), [(0.25, 75), (1, 300), (10, 3000)])
def test_the_time_to_save_follows_the_time_scale(scale, saving_s):
    found = status("7|ours|p|1|9:00|RUNNING|10:00:00|n1|None", {"a": ALIVE}, time_scale=scale)
    assert found.usable_s == 36000 - saving_s


def test_a_node_that_slurm_takes_out_of_the_job_is_gone_and_the_others_keep_their_names():
    hosts = {"slot-1": "n1", "slot-2": "n2", "slot-3": "n3"}
    agents = {"slot-1": ALIVE, "slot-2": AgentFiles(9, 99), "slot-3": AgentFiles(9, 99)}
    found = status("7|ours|p|2|9:00|RUNNING|9:00|n[1,3]|None", agents, hosts)
    assert (list(found.gone), found.hosts) == (["slot-2"], hosts)


@pytest.mark.parametrize(("held", "gone"), [("n1", ["b"]), ("n[1-2]", []), ("n1,other-name", [])])
def test_so_is_one_that_still_writes_to_the_shared_disk_unless_its_name_is_an_alias(held, gone):
    rows, hosts = f"7|ours|p|2|9:00|RUNNING|9:00|{held}|None", {"a": "n1", "b": "n2"}
    assert list(status(rows, {"a": ALIVE, "b": ALIVE}, hosts).gone) == gone


@pytest.mark.parametrize(
    ("running_s", "late"), [(299, []), (3000, ["plain"]), (4000, ["plain", "importing"])]
)
def test_importing_an_image_has_a_limit_of_its_own(running_s, late):
    agents = {"plain": AgentFiles(None, 0), "importing": AgentFiles(None, 0, has_image=True)}
    found = status("7|ours|p|2|9:00|RUNNING|9:00|n[1-2]|None", agents, running_s=running_s)
    assert list(found.gone) == late
