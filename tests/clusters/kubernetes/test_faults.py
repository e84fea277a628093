import contextlib
import json

import pytest
import yaml

from nodestage.clusters.kubernetes.api import Api
from nodestage.control.plan import plan_upkeep
from nodestage.errors import NodestageError
from nodestage.protocol.timing import Timing
from nodestage.spec import load_job
from support import sharded, wait_for
from support.kubernetes_lab import IMAGE, NAMESPACE, OPEN_NAMESPACE
from support.lab import QUICK, START_S, STEADY
from support.losses import Losses

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("api")]

HOST_PATH = {"claims": {}, "host_path": "/var/lib/nvme/host"}
FAILING = {"name": "first", "image": IMAGE, "command": ["false"]}
RDMA = {"spec": {"containers": [{"resources": {"limits": {"rdma/hca": 1}}}]}}
MISTAKES = {
    "too many GPUs, and no such device": (
        {"nodes": "node2:2", "training_pod": RDMA},
        "cannot be scheduled.*Insufficient nvidia.com/gpu.*Insufficient rdma/hca",
    ),
    "another node's claim": (
        {"claims": {"node1": "nodestage-local-node2"}},
        "node1 did not start: the pod cannot be scheduled",
    ),
    "no claim": ({"claims": {"node1": "typo"}}, "node1: the claim typo does not exist"),
    "no folder": (
        {**HOST_PATH, "host_path": "/var/lib/nvme/none", "context": OPEN_NAMESPACE},
        "cannot be mounted.*not a directory",
    ),
    "bad image": ({"image": "10.77.0.1:1/none:1"}, "image cannot be pulled.*cluster.image"),
    "no python": ({"python": "python9"}, "python9.*cluster.python"),
    "pod security": (HOST_PATH, "violates PodSecurity.*hostPath"),
    "overlay typo": ({"pod": {"spec": {"hostNetwrk": True}}}, "unknown field.*hostNetwrk"),
    "init container": (
        {"pod": {"spec": {"initContainers": [FAILING]}}, "context": OPEN_NAMESPACE, "claims": {}},
        "init container first ended with code 1",
    ),
    "no rights": ({"namespace": "default"}, "cannot list.*rbac.yaml"),
}


class TestLosses(Losses):
    @pytest.fixture
    def kind(self):
        return "kubernetes"

    @pytest.fixture(autouse=True)
    def freeing_the_name(self, job, lab):
        yield
        assert not lab.get("jobs,pods", "nodestage/run"), "a next attempt could not start"


@pytest.mark.parametrize(("keys", "said"), MISTAKES.values(), ids=MISTAKES)
def test_a_pod_that_cannot_start_ends_in_its_cause(job, keys, said):
    job.set(cluster={"nodes": "node1", "start_timeout": START_S, **keys}).script("")
    with pytest.raises(NodestageError, match=f"(?s){said}"):
        job.train()


def test_a_rank_that_runs_out_of_memory(job):
    job.set(cluster={"nodes": "node1", "memory_per_rank": "150MiB"}).script("b'x' * 2**30 + b'y'")
    with pytest.raises(NodestageError, match=r"node1: .*lack of memory \(OOM.*memory_per_rank"):
        job.train()


def test_after_an_eviction_it_goes_on_from_a_checkpoint_made_for_it(job, lab, api):
    running = job.set(cluster={"nodes": "node1,node2"}).script(STEADY).begin()
    name = lab.pods()[1]["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{name}/eviction"
    lab.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))
    running.result()
    assert [(c["id"][:4], c["name"]) for c in job.commits()] == [
        ("0001", "saved"),
        ("0002", "final"),
    ]
    assert "node2: the pod was evicted (EvictionByEvictionAPI)" in api.log(api.latest_run())


def test_sweep_removes_a_dead_flow_s_pods_that_will_never_start(job, lab):
    from nodestage.flows import sweep

    job.set(cluster={"nodes": "node1", "start_timeout": 1, "node_selector": "no=such"})
    plan = plan_upkeep(load_job(str(job.file), training=False), "stage")
    handle = plan.cluster.submit(plan.request)
    wait_for(lambda: plan.cluster.status(handle).gone)
    job.set(cluster={"start_timeout": 60, "node_selector": {}})
    assert sweep(str(job.file))["released"] == [handle.run]


@pytest.mark.parametrize("admission", ["kueue", pytest.param("none", marks=pytest.mark.slow)])
def test_a_sharded_job_survives_a_lost_node_and_then_a_crash_with_no_flow(
    job, lab, api, admission, request
):
    kueue = admission == "kueue" and request.getfixturevalue("kueue")

    def lose_a_node(host):
        lab.control("exec", "ip", "link", "set", f"v{host[-1]}", "down")
        lab.control("kill", host[-1])
        mending.callback(lab.control, "start", host[-1])

    with contextlib.ExitStack() as mending:
        sharded.survive_a_lost_node_and_then_a_crash_with_no_flow(
            job, lab, lose_a_node, {"gpus": False, **QUICK}
        )
    if kueue:
        assert kueue.endings[kueue.trainings[0]] == "deleted", "the dead node's pod held it"


def test_the_real_server_s_refusal_of_a_failed_login_is_not_blamed_on_rights(
    job, lab, tmp_path, monkeypatch
):
    config = yaml.safe_load(lab.kubeconfig.read_text())
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "false"}
    config["users"][0]["user"] = {"exec": plugin}
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    api, said = Api(None, None, Timing()), "its login plugin failed.*Log in again"
    with pytest.raises(NodestageError, match=said):
        api.find("Pod")
    with pytest.raises(NodestageError, match=said):
        api.execute("any", "any", ["true"])
