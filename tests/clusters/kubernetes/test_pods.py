"""What the pods ask of a site, and how they start, with no cluster at hand."""

import os
import subprocess
import sys

import pytest
import yaml

from nodestage.control.dry_run import as_text, describe
from nodestage.control.plan import plan_staging_apart, plan_training, plan_upkeep
from nodestage.errors import JobError
from nodestage.spec import load_job
from support import write_tree

RDMA = {
    "metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "sriov"}},
    "spec": {"containers": [{"resources": {"limits": {"vpc.amazonaws.com/efa": 32}}}]},
}


def planned(project, **keys):
    """The plan's text, and its pods for staging and for training."""
    cluster = {"kind": "kubernetes", "image": "x", "nodes": "a:2", "claims": {"a": "one"}}
    project.job["cluster"] = cluster | keys
    project.dataset("/data").script("")
    text = as_text(describe(plan_training(load_job(str(project.file), training=True))))
    return text, *(job["spec"]["template"] for job in yaml.safe_load_all(text))


def test_training_s_overlay_does_not_reach_the_pods_that_stage(project):
    everywhere = {"metadata": {"labels": {"team": "vision"}}}
    _, staging, training = planned(project, pod=everywhere, training_pod=RDMA)
    assert "/efa" not in str(staging) and "sriov" not in str(staging)
    limits = training["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"nvidia.com/gpu": "2", "vpc.amazonaws.com/efa": 32}
    assert training["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == "sriov"
    for pod in (staging, training):
        assert pod["metadata"]["labels"]["team"] == "vision"
        assert pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"


def test_pods_that_stage_have_their_own_resources_and_need_not_have_training_s_network(project):
    keys = {"training_pod": RDMA, "interface": "net1", "cpus_per_rank": 2, "upkeep": {"cpus": 16}}
    _, *pods = planned(project, **keys)
    assert [pod["spec"]["containers"][0]["resources"]["limits"]["cpu"] for pod in pods] == [
        "16",
        "4",
    ]
    training = plan_training(load_job(str(project.file), training=True))
    plans = training, plan_staging_apart(training, dry=True), plan_upkeep(training.job, "stage")
    assert [plan.request.job.network.interfaces for plan in plans] == [["net1"], [], []]
    with pytest.raises(JobError, match="`partition` is for Slurm"):
        planned(project, upkeep={"partition": "cpu"})


def test_training_s_overlay_may_not_replace_scratch(project):
    with pytest.raises(JobError, match="same scratch"):
        planned(project, training_pod={"spec": {"volumes": [{"name": "scratch", "nfs": {}}]}})


def test_the_plan_warns_of_pods_that_ask_for_no_cpu_or_memory(project):
    asking = {"spec": {"containers": [{"resources": {"requests": {"memory": "1Gi"}}}]}}
    assert "evicted first" in planned(project, training_pod=RDMA)[0]
    assert "evicted first" not in planned(project, cpus_per_rank=2)[0]
    assert "evicted first" not in planned(project, training_pod=asking)[0]


def test_a_pod_with_gpus_starts_through_nvidia_s_entrypoint_and_finds_gke_s_driver(project):
    """The container's own command runs here, with its absolute paths moved into a folder."""
    files = {
        "opt/nvidia/nvidia_entrypoint.sh": '#!/bin/sh\nexport COMPAT=on; exec "$@"',
        "usr/local/nvidia/bin/nvidia-smi": "",
        "usr/local/nvidia/lib64/libcuda.so.1": "",
        "nodestage/bundle/__main__.py": "import os, sys\n"
        "print(*map(os.getenv, ['COMPAT', 'PATH', 'LD_LIBRARY_PATH']), sys.argv[1])",
    }
    root = write_tree(project.folder / "root", files)
    (root / "opt/nvidia/nvidia_entrypoint.sh").chmod(0o755)

    def output_of(pod):
        container = pod["spec"]["containers"][0]
        _, flag, program, *arguments = container["command"]
        for top in ("/usr/", "/nodestage/"):
            program = program.replace(f'"{top}', f'"{root}{top}')
        env = {e["name"]: e["value"].replace("/opt/", f"{root}/opt/") for e in container["env"]}
        command = [sys.executable, flag, program, *arguments]
        return subprocess.check_output(command, env={**env, "PATH": os.defpath}, text=True).split()

    _, staging, training = planned(project)
    paths = [f"{os.defpath}:{root}/usr/local/nvidia/bin", f"{root}/usr/local/nvidia/lib64"]
    assert output_of(training) == ["on", *paths, "agent"]
    assert output_of(staging)[0] == "None"
