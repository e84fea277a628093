"""What the remote back ends would submit, with no cluster at hand."""

import ast
import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from nodestage.clusters import shell
from nodestage.clusters.kubernetes.pods import overlay
from nodestage.clusters.slurm.queue import read_grants, read_squeue
from nodestage.clusters.transport import remote_helper
from nodestage.control.dry_run import as_text, describe
from nodestage.control.plan import plan_training, plan_upkeep
from nodestage.spec import load_job
from support import write_tree
from support.slurm_lab import SRUN


def plan_of(project, **cluster):
    project.job["cluster"] = {"nodes": "a:2,b:1", **cluster}
    project.dataset("/data/it's here").script("", "line\nbreak")
    return plan_training(load_job(str(project.file), training=True))


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0")).filter(lambda t: "$" not in t)
)
def test_text_stays_text_in_a_shell_word(text):
    command = f"printf %s {shell.word(f'~/{text}/${{A}}$(B)`C`')}"
    done = subprocess.run(
        ["sh", "-c", command], env={"HOME": "/h", "A": "1 *"}, capture_output=True
    )
    assert done.stdout.decode() == f"/h/{text}/1 *$(B)`C`"


def test_the_remote_helper_is_written_for_old_pythons():
    tree = ast.parse(Path(remote_helper.__file__).read_text(), feature_version=(3, 6))
    imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert imported == {"typing"}


def run_script(project, plan, **env):
    """Run a batch script under a stand-in `srun`. Returns the run's folder, and the calls."""
    run = project.folder / "slurm/name/run"
    folders = [run / "nodes" / node for node in plan.request.slots]
    for folder in (*folders, project.folder / "bundles" / plan.request.bundle.digest):
        folder.mkdir(parents=True)
    (write_tree(project.folder, {"srun": SRUN}) / "srun").chmod(0o755)
    env |= {"PATH": f"{project.folder}:{os.defpath}", "CALLS": str(project.notes)}
    script = plan.cluster.render(plan.request)
    subprocess.run(["bash", "-c", script], cwd=run, env=env, check=True)
    return run, [path.read_text().split("\0") for path in project.notes.glob("srun-*")]


def test_like_nodes_share_one_srun_and_each_finds_its_own_mailbox(project):
    plan = plan_of(project, kind="slurm", nodes="z:1,a:2,m[1-30]:1", python="echo")
    run, calls = run_script(project, plan)
    assert sorted(words[1] for words in calls) == ["--nodes=1", "--nodes=31"]
    for node in plan.request.slots:
        assert (run / "nodes" / node / "agent.log").read_text().endswith(f"/{node} {node} auto\n")
        assert (run / "nodes" / node / "exit").read_text() == "0\n"


def test_a_warning_that_reaches_only_the_task_is_passed_to_the_agent(project):
    agent = "#!/bin/sh\ntrap 'sleep 0.2; exit 7' TERM\nsleep 0.3; kill $PPID; sleep 1"
    (python := write_tree(project.folder, {"python": agent}) / "python").chmod(0o755)
    run, _ = run_script(project, plan_of(project, kind="slurm", nodes="a:1", python=str(python)))
    assert (run / "nodes/a/exit").read_text() == "7\n"


def test_a_floor_of_cpus_comes_with_no_count_of_tasks(project):
    plan = plan_of(project, kind="slurm", nodes="a:5,b:4", gpus=False)
    script = plan.cluster.render(plan.request)
    assert "#SBATCH --mincpus=5" in script and "#SBATCH --ntasks" not in script


def test_pyxis_options_go_on_srun(project):
    keys = {"container_runtime": "pyxis", "image": "nvcr.io#nvidia/pytorch:25.06-py3"}
    keys |= {"nodes": "a:2,b:2,c:2,d:1", "python": "echo", "mounts": ["/a:/b:ro"]}
    plan = plan_of(project, kind="slurm", scratch="$DISK/$SLURMD_NODENAME", **keys)
    (project.folder / "disk/b").mkdir(parents=True)
    run, calls = run_script(project, plan, DISK=str(disk := project.folder / "disk"))
    steps = {words[0]: words for words in calls if f"--container-image={keys['image']}" in words}
    assert set(steps) == {"--nodelist=a,c", "--nodelist=b", "--nodelist=d"}
    bundle = project.folder / "bundles" / plan.request.bundle.digest
    mounts = f"--container-mounts={run}:{run},{bundle}:{bundle},/a:/b:ro,{disk}/b:{disk}/b,"
    assert any(word.startswith(mounts) for word in steps["--nodelist=b"])
    assert {"--gres=gpu:2", "--het-group=0"} < set(steps["--nodelist=b"])
    assert (run / "nodes/c/agent.log").read_text() == f"{bundle} agent {run}/nodes/c c auto\n"
    assert (run / "nodes/c/container").exists()
    script = plan.cluster.render(plan.request)
    assert not any("container" in line for line in script.splitlines() if "#SBATCH" in line)


def test_upkeep_asks_for_what_is_its_own_and_inherits_the_rest(project):
    upkeep = {"partition": "copy", "time": "20:00", "gpus": 1, "cpus": 6, "sbatch_args": []}
    keys = {"partition": "gpu", "account": "me", "time": "9:00:00", "sbatch_args": "--exclusive"}
    training = plan_of(project, kind="slurm", upkeep=upkeep, memory_per_rank="1GiB", **keys)

    def asked(plan):
        lines = plan.cluster.render(plan.request).splitlines()
        return {line[8:] for line in lines if line.startswith("#SBATCH")}

    own = {"--partition=copy", "--time=0:20:00", "--cpus-per-task=6", "--nodes=2"}
    staging = asked(plan_upkeep(training.job, "stage"))
    assert {*own, "--gres=gpu:1", "--account=me", "--mem=1024M"} < staging
    assert "--exclusive" in asked(training) - staging and not own & asked(training)


def test_a_plan_is_valid_yaml_with_no_cluster_to_ask(project):
    keys = {
        "claims": {"a": "one", "b": "two"},
        "gpu_resource": "amd.com/gpu",
        "priority_class": "y",
    }
    text = as_text(describe(plan_of(project, kind="kubernetes", image="x", **keys)))
    assert "Made without asking the cluster" in text and "priorityClassName: 'y'" in text
    pods = [job["spec"]["template"]["spec"] for job in yaml.safe_load_all(text)]
    limits = [pod["containers"][0].get("resources", {}).get("limits") for pod in pods]
    assert limits == [None, None, {"amd.com/gpu": "2"}, {"amd.com/gpu": "1"}]
    assert [p["volumes"][0]["persistentVolumeClaim"]["claimName"] for p in pods] == [
        "one",
        "two",
    ] * 2


@pytest.mark.parametrize(("scale", "connect_s", "alive_s"), [(0.25, 15, 5), (10, 150, 50)])
def test_ssh_s_limits_grow_with_the_time_scale_and_never_shrink(project, scale, connect_s, alive_s):
    plan = plan_of(project, kind="ssh", time_scale=scale)
    options = f"-oConnectTimeout={connect_s} -oServerAliveInterval={alive_s} "
    assert options in plan.cluster.render(plan.request)


@pytest.mark.parametrize(
    ("scale", "grace_s", "polls", "warm_up", "after_failure"),
    [(0.25, 55, 6000, "1h", "2m"), (1, 190, 6000, "1h", "5m"), (10, 1810, 60000, "10h", "50m")],
)
def test_a_manifest_s_limits_follow_the_time_scale(
    project, scale, grace_s, polls, warm_up, after_failure
):
    plan = plan_of(project, kind="kubernetes", image="x", admission="appwrapper", time_scale=scale)
    (wrapper,) = yaml.safe_load_all(plan.cluster.render(plan.request))
    pod = wrapper["spec"]["components"][0]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] == grace_s
    assert f"range({polls})" in pod["containers"][0]["command"][2]
    notes = {key.partition("/")[2]: v for key, v in wrapper["metadata"]["annotations"].items()}
    assert notes["warmupGracePeriodDuration"] == warm_up
    assert notes["failureGracePeriodDuration"] == after_failure


def test_an_overlay_merges_by_name():
    base = {"containers": [{"name": "nodestage", "env": [{"name": "A", "value": "1"}]}]}
    base["volumes"] = [{"name": "scratch", "emptyDir": {}}]
    extra = {"containers": [{"env": [{"name": "B", "value": "2"}]}, {"name": "side"}]}
    extra["volumes"] = [{"name": "scratch", "nfs": {}}]
    before = json.dumps(base)
    merged = overlay(base, extra)
    assert [each["name"] for each in merged["containers"][0]["env"]] == ["A", "B"]
    assert (merged["containers"][1], merged["volumes"]) == ({"name": "side"}, extra["volumes"])
    assert json.dumps(base) == before


def test_squeue_s_rows_are_ours_only_by_name():
    rows = "7+1|ours|p|2|1-00:00:00|RUNNING|1-00:00:00|n[2-3]|None\n"
    rows += "7+0|ours|p|1|10:00|RUNNING|9:00|n1|None\n"
    job = read_squeue(rows, "ours")
    assert (job.id, job.hosts, job.left_s) == ("7", ["n1", "n2", "n3"], 540)
    assert read_squeue(rows, "a later job with the same id") is None


def test_an_allocation_s_gpus_by_node():
    shown = """JobId=7 HetJobId=7 HetJobOffset=0 JobName=x
     Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0,2),gpu:t4:1(IDX:3)
JobId=8 HetJobId=7 HetJobOffset=1 JobName=x
     Nodes=n3 CPU_IDs=0 Mem=0 GRES="""
    found = [(grant.node, grant.gpus, grant.group) for grant in read_grants(shown)]
    assert found == [("n1", 3, 0), ("n2", 3, 0), ("n3", 0, 1)]
