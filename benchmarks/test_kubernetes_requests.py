"""What one allocation asks of the API server. Run by `benchmarks/run kubernetes`.

The API server and the Job controller are real. The pods are not: this file binds them to a node
that has no kubelet, and writes their status. So there is no `exec`, of which a pod gets one.
"""

import time
from datetime import datetime, timezone

import pytest
from kubernetes.dynamic import DynamicClient

from nodestage.control.plan import plan_upkeep
from nodestage.spec import load_job
from nodestage.system.deadline import Deadline, Interval
from nodestage.system.parallel import in_parallel
from support import wait_for
from support.kubernetes_lab import IMAGE, NAMESPACE, KubernetesLab

pytestmark = [pytest.mark.lab, pytest.mark.timeout(3600)]

PODS, NODE = f"/api/v1/namespaces/{NAMESPACE}/pods", "/api/v1/nodes/hollow"
PULLING_S, RUNNING_S = 30, 125


def now():
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


@pytest.fixture
def lab(monkeypatch):
    lab = KubernetesLab()
    monkeypatch.setenv("KUBECONFIG", str(lab.kubeconfig))
    node = {"metadata": {"name": "hollow"}, "spec": {"unschedulable": True}}
    lab.request("POST", "/api/v1/nodes", node)
    yield lab
    lab.request("DELETE", NODE)


@pytest.fixture
def sizes(monkeypatch):
    """The size of each answer that nodestage has got. A watch counts as an empty one."""
    found, request = [], DynamicClient.request

    def counting(*arguments, **options):
        found.append(0)
        index, response = len(found) - 1, request(*arguments, **options)
        if "watch" not in dict(options["query_params"]):
            found[index] = len(response.data)
        return response

    monkeypatch.setattr(DynamicClient, "request", counting)
    return found


@pytest.mark.parametrize("count", [8, 64, 512])
def test_kubernetes_requests(project, lab, sizes, figures, count):
    keys = {"nodes": count, "start_timeout": 3000, "pod": {"spec": {"schedulerName": "none"}}}
    project.job["cluster"] = {"kind": "kubernetes", "image": IMAGE, **keys}
    plan = plan_upkeep(load_job(str(project.set().file), training=False), "stage")
    cluster, heartbeat = plan.cluster, Interval(10)

    def keep_the_node_ready():
        if heartbeat.due():
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now()}
            lab.request("PATCH", f"{NODE}/status", {"status": {"conditions": [ready]}})

    def for_each_pod(work):
        in_parallel(lambda pod: (keep_the_node_ready(), work(pod["metadata"]["name"])), pods, 4)

    def bind(name):
        binding = {"metadata": {"name": name}, "target": {"name": "hollow"}}
        lab.request("POST", f"{PODS}/{name}/binding", binding)

    def set_state(phase, state):
        container = {"name": "nodestage", "image": IMAGE, "state": state}
        status = {"phase": phase, "startTime": now(), "containerStatuses": [container]}
        for_each_pod(lambda name: lab.request("PATCH", f"{PODS}/{name}/status", {"status": status}))

    def follow(name, seconds):
        """Ask for the status as often as a flow does."""
        before = len(sizes)
        for _ in Deadline(seconds).polls():
            keep_the_node_ready()
            status = cluster.status(handle)
            assert not status.gone
        figures.note(f"{name}, a minute", (len(sizes) - before) * 60 / seconds)
        figures.note(f"{name}, MB a minute", sum(sizes[before:]) / 1e6 * 60 / seconds)
        return status

    handle = cluster.submit(plan.request)
    figures.note("submit", len(sizes))
    try:
        wait_for(lambda: len(lab.pods()) == count or time.sleep(count / 100), 600)
        pods = lab.pods()
        for_each_pod(bind)
        set_state("Pending", {"waiting": {"reason": "ContainerCreating"}})
        assert len(follow("starting", PULLING_S).waiting) == count
        set_state("Running", {"running": {}})
        follow("settling", 15)
        assert not follow("running", RUNNING_S).waiting
    finally:
        before = len(sizes)
        cluster.mark_lost(handle, handle.nodes)  # no kubelet would confirm that they have ended
        cluster.release(handle)
    figures.note("release", len(sizes) - before)
