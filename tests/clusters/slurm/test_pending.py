"""Which pending jobs are given up. The reasons are those of Slurm's job_state_reason.c."""

import pytest

from nodestage.clusters.slurm.pending import why_never
from nodestage.clusters.slurm.queue import read_partitions, read_squeue, read_working_nodes
from nodestage.clusters.slurm.settings import option_of, settings_for
from nodestage.spec.cluster import Cluster

PARTITIONS = read_partitions(
    "CLUSTER: x\nshort|1-infinite|30:00|3\nwide|4-2K|infinite|4000\nlong|1-2|2-00:00:00|8\n"
)


def verdict(reason, partitions="short", nodes=1, time="10:00", has_lasted=False):
    job = read_squeue(f"8|x|{partitions}|{nodes}|{time}|PENDING|{time}||{reason}", None)
    return why_never(job, PARTITIONS, has_lasted)


@pytest.mark.parametrize(
    "reason",
    [
        *("None", "Priority", "Resources", "InvalidAccount", "InvalidQOS", "PartitionNodeLimit"),
        *("PartitionDown", "QOSMaxGRESPerUser", "QOSMaxJobsPerUserLimit", "AssocGrpGRESMinutes"),
        "PartitionConfig",
        *("MaxGRESPerAccount", "JobHeldUser", "ReqNodeNotAvail, UnavailableNodes:n[1-2]"),
    ],
)
def test_what_may_pass_is_waited_for(reason):
    assert verdict(reason, has_lasted=True) is None


@pytest.mark.parametrize(
    "reason",
    [
        *("QOSMaxGRESPerNode", "QOSMaxGRESPerJob", "QOSMaxWallDurationPerJobLimit", "QOSMinGRES"),
        *("AssocMaxCpuPerNode", "AssocMaxNodeMinutesPerJob", "QOSMinCpuNotSatisfied"),
    ],
)
def test_a_limit_on_one_job_is_final_unless_another_partition_may_take_it(reason):
    assert verdict(reason) == reason
    assert verdict(reason, "short,long", has_lasted=True) is None


@pytest.mark.parametrize("reason", ["PartitionTimeLimit", "BadConstraints", "AccountNotAllowed"])
def test_a_reason_that_slurm_may_take_back_has_to_last(reason):
    assert (verdict(reason), verdict(reason, has_lasted=True)) == (None, reason)


@pytest.mark.parametrize(
    ("partitions", "nodes", "time", "said"),
    [
        ("short", 4, "10:00", "partition short gives a job at most 3 node(s)"),
        ("long", 3, "10:00", "partition long gives a job at most 2 node(s)"),
        ("wide", 3, "UNLIMITED", "partition wide takes no job of under 4 nodes"),
        ("short,long", 3, "1:00:00", "at most 30 min; partition long gives a job at most 2"),
        ("short,long", 2, "1:00:00", None),
        ("wide", 2000, "9-00:00:00", None),
        ("hidden", 9, "9-00:00:00", None),
    ],
)
def test_a_job_must_fit_one_of_its_partitions(partitions, nodes, time, said):
    found = verdict("PartitionNodeLimit", partitions, nodes, time)
    assert said in found if said else found is None


def test_any_part_of_a_heterogeneous_job_can_doom_it():
    rows = "7+0|x|a|1|1:00|PENDING|1:00||Priority\n7+1|x|a,b|1|1:00|PENDING|1:00||"
    job = read_squeue(f"{rows}DependencyNeverSatisfied", None)
    assert why_never(job, {}, False) == "DependencyNeverSatisfied"


def test_only_nodes_in_service_are_held_out_for():
    rows = "a|idle\nb|mix-\nc|alloc\nd|idle*\ne|drain\nf|down*\ng|idle~\nh|maint\ni|drng\n"
    assert read_working_nodes(rows) == {"a", "b", "c"}


@pytest.mark.parametrize("words", ["--clusters=x", "--cluster x", "-M x", "--hold -Mx --mem=1"])
def test_an_option_is_found_however_it_is_written(words):
    assert option_of(Cluster(sbatch_args=words), "clusters", "M") == "x"


def test_upkeep_s_keys_beat_the_arguments_that_it_inherits():
    upkeep = {"partition": "transfer", "time": "30:00"}
    spec = Cluster(kind="slurm", nodes=1, sbatch_args="-p gpu --time=9:00:00 -A lab", upkeep=upkeep)
    options = ("partition", "p"), ("time", "t"), ("account", "A")
    found = [[option_of(settings_for(spec, up), *o) for o in options] for up in (False, True)]
    assert found == [["gpu", "9:00:00", "lab"], ["transfer", "30", "lab"]]
