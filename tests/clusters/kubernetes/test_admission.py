"""The lab has no Kueue and no AppWrapper controller, so stand-ins play their parts.

Set APPWRAPPER_CRD and MCAD_CRD to the projects' own CRD files to check the objects against those.
"""

import json
import os

import pytest

from nodestage.control.plan import plan_upkeep
from nodestage.errors import NodestageError, Stopped
from nodestage.spec import load_job
from support import wait_for
from support.kubernetes_lab import NAMESPACE
from support.lab import START_S, STEADY
from support.release import unpack_release

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("api")]


def resumed(job):
    return [(c["id"][:4], c["name"]) for c in job.commits()] == [
        ("0001", "saved"),
        ("0002", "final"),
    ]


@pytest.fixture
def queued(job, lab, kueue):
    kueue.admits = False
    job.set(cluster={"nodes": "node1:2,node2:1,node3:1", "start_timeout": START_S})
    running = job.script(STEADY).in_background()
    wait_for(lambda: len(lab.pods()) == 3)
    return running


def test_kueue_holds_admits_and_preempts(job, lab, api, kueue, queued):
    pods = lab.pods()
    assert {p["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] for p in pods} == {
        "3"
    }
    assert len({p["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] for p in pods}) == 1
    assert len({str(pod["spec"]["affinity"]) for pod in pods}) == 2
    wait_for(lambda: "in the queue" in api.log(api.latest_run()))
    with pytest.raises(TimeoutError):
        queued.result(timeout=START_S + 1)
    kueue.admits = True
    job.wait_until_ready(queued.done)
    kueue.preempt()
    queued.result()
    assert resumed(job) and "WorkloadEvictedDueToPreempted" in api.log(api.latest_run())
    wait_for(lambda: len(kueue.endings) == 2 and not kueue.workloads())


def test_an_account_that_may_not_delete_workloads_removes_kueue_s_finalizer(job, lab, kueue):
    """Kueue's own role for users is such an account. Pods in the queue never get a final phase."""
    role = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{NAMESPACE}/roles/nodestage"
    rules = lab.request("GET", role)["rules"]
    fewer = [rule for rule in rules if rule["resources"] != ["workloads"]]
    patching = {"apiGroups": [""], "resources": ["pods"], "verbs": ["patch"]}
    plan = plan_upkeep(load_job(str(job.file), training=False), "stage")
    assert plan.cluster.missing_rights() == []
    try:
        lab.request("PATCH", role, {"rules": fewer})
        wait_for(plan.cluster.missing_rights)
        lab.request("PATCH", role, {"rules": [*fewer, patching]})
        wait_for(lambda: not plan.cluster.missing_rights())
        kueue.admits = False
        handle = plan.cluster.submit(plan.request)
        wait_for(kueue.workloads)
        plan.cluster.release(handle)
        assert list(wait_for(lambda: kueue.endings).values()) == ["orphaned"]
    finally:
        lab.request("PATCH", role, {"rules": rules})


def test_a_queue_that_does_not_exist_is_refused(job, lab):
    name = lab.define("LocalQueue", "kueue.x-k8s.io", "v1beta1")
    try:
        head = {"apiVersion": "kueue.x-k8s.io/v1beta1", "kind": "LocalQueue"}
        lab.apply({**head, "metadata": {"name": "team"}})
        job.set(cluster={"admission": "kueue", "queue": "taem"})
        with pytest.raises(NodestageError, match="no LocalQueue taem; it has team"), job.agents():
            pass
    finally:
        lab.kubectl("delete", "crd", name)


def test_a_job_in_the_queue_can_be_seen_and_cancelled(job, queued):
    found = job.cli("status", "job.yaml")[1]
    assert found["state"] == "waiting" and "in the queue" in found["nodes"][0]["detail"]
    assert job.cli("cancel", "job.yaml")[1]["was_running"]
    assert isinstance(queued.exception(), Stopped)


@pytest.mark.slow
def test_a_job_that_the_last_release_left_in_the_queue_keeps_its_place(job, lab, api, kueue):
    kueue.admits = False
    job.set(cluster={"nodes": "node1,node2"}).script("report()")
    flow = job.start("run", "job.yaml", env=os.environ | unpack_release(job.folder / "release"))
    wait_for(kueue.workloads, 120)
    flow.kill()
    earlier, running = api.latest_run(), job.in_background()
    wait_for(lambda: (run := api.latest_run()) != earlier and "in the queue" in api.log(run), 60)
    kueue.admits = True
    running.result()
    wait_for(lambda: not kueue.workloads())
    assert len(job.reports()) == 2 and len(kueue.endings) == 1


@pytest.fixture(params=["appwrapper", "mcad"])
def admission(request, lab):
    published = os.environ.get(f"{request.param.upper()}_CRD")
    version = {"appwrapper": "v1beta2", "mcad": "v1beta1"}[request.param]
    name = lab.define("AppWrapper", "workload.codeflare.dev", version, published)
    yield (
        request.param,
        f"/apis/workload.codeflare.dev/{version}/namespaces/{NAMESPACE}/appwrappers",
    )
    lab.kubectl("delete", "crd", name)


def test_an_appwrapper_waits_runs_and_is_preempted(admission, job, lab, api):
    kind, path = admission
    field, waiting = {"appwrapper": ("phase", "Suspended"), "mcad": ("state", "Pending")}[kind]

    def wrappers():
        return json.loads(lab.kubectl("get", "--raw", path))["items"]

    def set_phase(phase):
        (wrapper,) = wrappers()
        wrapper["status"] = {field: phase}
        url = f"{path}/{wrapper['metadata']['name']}/status"
        lab.kubectl("replace", "--raw", url, "-f", "-", input=json.dumps(wrapper))
        return wrapper["spec"]

    def admit():
        spec = set_phase("Running")
        for part in spec.get("components") or spec["resources"]["GenericItems"]:
            lab.apply(part.get("template") or part["generictemplate"])

    running = (
        job.set(cluster={"admission": kind, "nodes": "node1:2,node2:1"})
        .script(STEADY)
        .in_background()
    )
    (first,) = wait_for(wrappers)
    set_phase(waiting)
    wait_for(lambda: f"the AppWrapper is {waiting}" in api.log(api.latest_run()))
    admit()
    job.wait_until_ready(running.done)
    set_phase(waiting)
    lab.kubectl("delete", "pods", "-l", "nodestage/run", "--wait=false")
    wait_for(lambda: any(w["metadata"]["uid"] != first["metadata"]["uid"] for w in wrappers()))
    admit()
    running.result()
    assert resumed(job) and wrappers() == []
