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
from nodestage.control.plan import plan_training
from nodestage.spec import load_job
from support import write_tree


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


def test_pyxis_options_go_on_srun(project):
    """`srun` is a stand-in that runs a plain step, and records one with a container."""
    keys = {"container_runtime": "pyxis", "image": "nvcr.io#nvidia/pytorch:25.06-py3"}
    plan = plan_of(project, kind="slurm", scratch="$DISK", mounts=["/a:/b:ro"], **keys)
    run = project.folder / "slurm/name/run"
    bundle = project.folder / "bundles" / plan.request.bundle.digest
    for folder in (run / "nodes/a", run / "nodes/b", bundle):
        folder.mkdir(parents=True)
    srun = """#!/bin/bash
        case "$*" in *--container-image*) printf '%s\\n' "$@"; exit ;; esac
        while [[ $1 == --* ]]; do shift; done; exec "$@" """
    (write_tree(project.folder, {"srun": srun}) / "srun").chmod(0o755)
    script = plan.cluster.render(plan.request)
    env = {"PATH": f"{project.folder}:{os.defpath}", "DISK": "/usr"}
    subprocess.run(["bash", "-c", script], cwd=run, env=env, check=True)
    words = (run / "nodes/a/agent.log").read_text().splitlines()
    mounts = f"{run}:{run},{bundle}:{bundle},/a:/b:ro,/usr:/usr,"
    assert any(word.startswith(f"--container-mounts={mounts}") for word in words)
    assert {f"--container-image={keys['image']}", "--gpus=2", "--het-group=0"} < set(words)
    assert words[-6:] == ["python3", str(bundle), "agent", f"{run}/nodes/a", "a", "auto"]
    assert not any("container" in line for line in script.splitlines() if "#SBATCH" in line)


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
    rows = "7+1|ours|RUNNING|1-00:00:00|n[2-3]|None\n7+0|ours|RUNNING|9:00|n1|None\n"
    job = read_squeue(rows, "ours")
    assert (job.id, job.hosts, job.left_s) == ("7", ["n1", "n2", "n3"], 540)
    assert read_squeue(rows, "a later job with the same id") is None
    assert read_squeue("8|x|PENDING|UNLIMITED||QOSMaxGRESPerJob", None).hopeless
    assert not read_squeue("8|x|PENDING|NOT_SET||QOSMaxGRESPerUser", None).hopeless


def test_an_allocation_s_gpus_by_node():
    shown = """JobId=7 HetJobId=7 HetJobOffset=0 JobName=x
     Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0,2),gpu:t4:1(IDX:3)
JobId=8 HetJobId=7 HetJobOffset=1 JobName=x
     Nodes=n3 CPU_IDs=0 Mem=0 GRES="""
    found = [(grant.node, grant.gpus, grant.group) for grant in read_grants(shown)]
    assert found == [("n1", 3, 0), ("n2", 3, 0), ("n3", 0, 1)]
