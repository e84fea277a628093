import contextlib
import json

import pytest

from nodestage.control.plan import plan_upkeep
from nodestage.errors import NodestageError
from nodestage.spec import load_job
from support import sharded, wait_for
from support.kubernetes_lab import IMAGE, NAMESPACE, OPEN_NAMESPACE
from support.lab import QUICK, STEADY
from support.losses import Losses

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("api")]

HOST_PATH = {"claims": {}, "host_path": "/var/lib/nvme/host"}
FAILING = {"name": "first", "image": IMAGE, "command": ["false"]}
MISTAKES = {
    "too many GPUs": ({"nodes": "node2:2"}, "cannot be scheduled.*Insufficient nvidia.com/gpu"),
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


@pytest.mark.parametrize(("keys", "said"), MISTAKES.values(), ids=MISTAKES)
def test_a_pod_that_cannot_start_ends_in_its_cause(job, keys, said):
    job.set(cluster={"nodes": "node1", "start_timeout": 5, **keys}).script("")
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


def test_a_sharded_job_survives_a_lost_node_and_then_a_crash_with_no_flow(job, lab, api):
    def lose_a_node(host):
        lab.control("exec", "ip", "link", "set", f"v{host[-1]}", "down")
        lab.control("kill", host[-1])
        mending.callback(lab.control, "start", host[-1])

    with contextlib.ExitStack() as mending:
        sharded.survive_a_lost_node_and_then_a_crash_with_no_flow(
            job, lab, lose_a_node, {"gpus": False, **QUICK}
        )
