"""The guide, from `doctor` to a deployment, on the images of deployments/kubernetes/Dockerfile.

The pods see nothing of this machine's files. `bin/test-lab kubernetes --images` builds and runs it.
"""

import json
import os

import pytest
import yaml

from support import wait_for
from support.deployed import deploy, run_deployment
from support.kubernetes_lab import DEPLOYMENTS
from support.lab import setting

pytestmark = [
    pytest.mark.lab,
    pytest.mark.slow,
    pytest.mark.skipif("LAB_IMAGES" not in os.environ, reason="needs --images"),
    pytest.mark.usefixtures("api"),
    pytest.mark.timeout(3600),
]

NODE_IMAGE, WORKER_IMAGE = "lab.local/nodestage-node:1", "lab.local/nodestage-worker:1"
PLAIN = {"runtimeClassName": "plain"}


@pytest.fixture(scope="module")
def images(lab):
    folder = setting("LAB_IMAGES")
    for node, name in (("node1", "node"), ("node2", "node"), ("node3", "worker")):
        ctr = (node, "ctr", "-n", "k8s.io", "images")
        if name == "worker" or NODE_IMAGE not in lab.on(*ctr, "ls", "-q"):
            lab.on(*ctr, "import", folder / f"{name}.tar")
    head = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    lab.apply({**head, "metadata": {"name": "plain"}, "handler": "plain"})


@pytest.fixture
def job(job, images):
    cluster = job.job["cluster"]
    del cluster["python"], cluster["claims"], cluster["scratch"]
    cluster["pod"]["spec"] |= PLAIN
    keys = {"image": NODE_IMAGE, "nodes": "node1:2,node2:1", "claim_class": "nodestage-local"}
    return job.set(cluster=keys)


@pytest.fixture
def worker(lab, job):
    """deployments/kubernetes/worker.yaml, with the image that was built."""

    def start():
        wanted = ("PREFECT_API_URL", "PREFECT_SERVER_ANALYTICS", "DO_NOT", "AWS_EC2")
        env = {k: v for k, v in os.environ.items() if k.startswith(wanted)}
        env |= {"PREFECT_WORKER_QUERY_SECONDS": "1", **job.s3.env}
        literals = [f"--from-literal={name}={value}" for name, value in env.items()]
        lab.kubectl("create", "secret", "generic", "nodestage-worker", *literals)
        lab.kubectl("create", "configmap", "nodestage-jobs", f"--from-file={job.file}")
        deployment = yaml.safe_load((DEPLOYMENTS / "worker.yaml").read_text())
        pod = deployment["spec"]["template"]["spec"]
        pod |= {**PLAIN, "nodeSelector": {"kubernetes.io/hostname": "node3"}}
        pod["containers"][0]["image"] = WORKER_IMAGE
        lab.apply(deployment)

    yield start
    ours = ("deployment/nodestage-worker", "secret/nodestage-worker", "configmap/nodestage-jobs")
    lab.kubectl("delete", *ours, check=False)


def test_doctor_passes(job):
    code, found = job.trainer().cli("doctor", "job.yaml")
    assert code == 0 and "3 rank(s) agree" in json.dumps(found), found


def test_mpi_the_compiler_and_the_verbs_library_work_for_a_uid_with_no_name(job):
    script = """
        import ctypes, importlib.util, torch
        ctypes.CDLL("libibverbs.so.1")
        rank = int(env["OMPI_COMM_WORLD_RANK"])
        doubled = torch.compile(lambda x: 2 * x)(torch.ones(2)).sum().item() if rank == 2 else 4
        report(doubled=doubled, has_prefect=bool(importlib.util.find_spec("prefect")))
    """
    job.script(script, launcher="mpi").train()
    assert list(job.reports().values()) == [{"doubled": 4, "has_prefect": False}] * 3


def test_prestage_then_train_through_a_worker_in_the_cluster(job, lab, api, worker):
    job.trainer()
    del job.job["output_options"], job.job["datasets"]["data"]["storage_options"]
    job.set()
    deploy("")
    worker()
    staging = run_deployment("prestage", "job=/jobs/job.yaml")
    assert api.wait(staging)["type"] == "COMPLETED", api.log(staging)
    training = run_deployment("train", "job=/jobs/job.yaml")

    def pods_with_gpus():
        found = [p for p in lab.pods("train") if "-stage" not in p["metadata"]["name"]]
        return len(found) == 2 and all(p["spec"].get("nodeName") for p in found) and found

    pods = wait_for(pods_with_gpus, 300)
    assert [p["spec"]["containers"][0]["resources"]["limits"] for p in pods] == [
        {"nvidia.com/gpu": count} for count in "21"
    ]
    claims = [p["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] for p in pods]
    assert claims == list(lab.claims.values())[:2] and job.s3.SECRET not in json.dumps(pods)
    assert api.wait(training)["type"] == "COMPLETED", api.log(training)
    log = api.log(training)
    assert log.count("is ready") == log.count("nothing read from the source") == 4
    result = json.loads(job.stored("records/0001.result.json"))
    print(result["training"])
    assert result["training"]["val_samples"] == 500 and result["training"]["val_top1"] > 0.6
    assert result["checkpoint"].startswith("s3://") and len(job.commits()) == 2
