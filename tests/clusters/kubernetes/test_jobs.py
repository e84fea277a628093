import json
import sys

import pytest
import yaml

from nodestage.control.dry_run import as_text, describe
from nodestage.control.plan import plan_training
from nodestage.protocol.steps import Stage
from nodestage.spec import load_job
from support import wait_for
from support.kubernetes_lab import IMAGE, OPEN_NAMESPACE
from support.lab import STEADY, call
from support.scenarios import RemoteContract, Scenarios

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("api")]


class TestContract(RemoteContract):
    pass


class TestScenarios(Scenarios):
    pass


def without(job, *keys):
    for key in keys:
        del job.job["cluster"][key]
    return job


def test_cold_data_is_staged_while_another_job_holds_the_gpus(job, lab, api):
    container = {"name": "hog", "image": IMAGE, "command": ["sleep", "600"]}
    container["resources"] = {"limits": {"nvidia.com/gpu": "1"}}
    spec = {"nodeName": "node2", "terminationGracePeriodSeconds": 0, "containers": [container]}
    metadata = {"name": "hog", "namespace": OPEN_NAMESPACE}
    lab.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec},
        "-n",
        OPEN_NAMESPACE,
    )
    try:
        without(job, "claims").set(
            cluster={"nodes": "node2", "claim_selector": "nodestage/node=node2"}
        )
        running = job.data({"f": b"content"}).script("").in_background()
        wait_for(lambda: "Insufficient nvidia.com/gpu" in api.log(api.latest_run()), 90)
        assert (
            lab.on("node2", "sh", "-c", "cat /var/lib/nvme/claim/*/datasets/*/data/f") == "content"
        )
    finally:
        lab.kubectl("delete", "pod", "hog", "-n", OPEN_NAMESPACE)
    assert running.result()["nodes"][0]["datasets"]["data"]["origin_bytes"] == 7


@pytest.mark.parametrize(
    "storage",
    [
        {"claim_class": "nodestage-local"},
        {
            "host_path": "/var/lib/nvme/host",
            "context": OPEN_NAMESPACE,
            "node_selector": "kubernetes.io/os=linux",
        },
    ],
    ids=["claims", "host-path"],
)
def test_a_count_prefers_the_warm_node(job, storage):
    without(job, "claims").set(cluster={**storage, "nodes": "node3", "gpus": False})
    job.data({"f": b"content"}).script("")
    with job.agents() as agents:
        agents.ask("node3", Stage("data"))
    (node,) = job.set(cluster={"nodes": 1}).train()["nodes"]
    assert (node["name"], node["datasets"]["data"]["origin_bytes"]) == ("node3", 0)
    cached = job.cli("cache", "ls", "job.yaml")[1]["nodes"]
    assert [len(node["entries"]) for node in cached] == [0, 0, 1]


def test_a_random_uid_on_a_volume_that_lives_with_the_pod(job, lab, monkeypatch):
    overlay = {
        "metadata": {"labels": {"team": "vision"}},
        "spec": {"containers": [{"securityContext": {"readOnlyRootFilesystem": True}}]},
    }
    keys = {"nodes": 2, "volume_size": "100MiB", "run_as_user": 1000680000, "pod": overlay}
    without(job, "claims").set(cluster={**keys, "shm_per_rank": "300MiB", "cpus_per_rank": 1})
    monkeypatch.setenv("AWS_CA_BUNDLE", "/only/on/the/worker.pem")
    job.data({"f": b"content"}).script(
        """
        import getpass
        (Path.home() / "cache").touch()
        shm = os.statvfs("/dev/shm")
        report(uid=os.getuid(), user=bool(getpass.getuser()), shm=shm.f_blocks * shm.f_frsize >> 20,
               threads=env["OMP_NUM_THREADS"], root=os.access("/tmp", os.W_OK))
        """
    )
    names = {node["name"] for node in job.train()["nodes"]}
    assert len(names) == 2 and names < set(lab.nodes)
    facts = {"uid": 1000680000, "user": True, "shm": 300, "threads": "1", "root": False}
    assert list(job.reports().values()) == [facts] * 2


def test_plan_is_what_is_submitted_and_the_server_accepts_it(job, lab):
    tolerations = [
        {"key": "dedicated", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5}
    ]
    keys = {"tolerations": tolerations, "pull_secrets": "registry", "service_account": "nodestage"}
    job.set(cluster={**keys, "nodes": "node1:2", "memory_per_rank": "1GB"}).data({"f": b"1"})
    text = call(sys.executable, "-m", "nodestage", "plan", job.script(STEADY).file)
    assert job.s3.SECRET not in text and not lab.leftovers()
    accepted = lab.apply(text, "--dry-run=server", "--warnings-as-errors", "-o", "json")
    staging, training = json.loads(accepted)["items"]
    assert (
        "nvidia.com/gpu"
        not in staging["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]
    )

    running = job.begin()
    (live,) = lab.get("jobs")
    run_id = live["metadata"]["labels"]["nodestage/run"][-8:]
    planned = json.loads(json.dumps(training).replace("xxxxxxxx", run_id))
    assert live["spec"]["template"]["spec"] == planned["spec"]["template"]["spec"]
    assert job.cli("cancel", "job.yaml")[1]["was_running"] and running.exception()
    assert [commit["name"] for commit in job.commits()] == ["saved"]


def test_where_openshift_s_api_is_served_the_uid_is_left_to_the_cluster(job, lab):
    def pod():
        text = as_text(describe(plan_training(load_job(str(job.script("").file), training=True))))
        return next(yaml.safe_load_all(text))["spec"]["template"]

    def security():
        return pod()["spec"]["securityContext"]

    assert security()["runAsUser"] == 1000
    name = lab.define("SecurityContextConstraint", "security.openshift.io", "v1")
    try:
        assert security().keys() == {"runAsNonRoot", "fsGroupChangePolicy", "seccompProfile"}
        assert "io.kubernetes.cri-o.TrySkipVolumeSELinuxLabel" in pod()["metadata"]["annotations"]
    finally:
        lab.kubectl("delete", "crd", name)
