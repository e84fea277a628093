import os

import pytest

from support import kueue as stand_in
from support.kubernetes_lab import IMAGE, KubernetesLab
from support.lab import LabProject, leaving_nothing


@pytest.fixture(scope="session")
def lab():
    lab = KubernetesLab()
    os.environ["KUBECONFIG"] = str(lab.kubeconfig)
    claims = lab.get("pvc", "nodestage/node")
    yield lab
    after = lab.get("pvc", "nodestage/node")
    assert all(claim in after for claim in claims), "a user's claims are never touched"


@pytest.fixture
def job(lab, tmp_path, state, s3, web):
    cluster = {
        "kind": "kubernetes",
        "image": IMAGE,
        "nodes": "node1:2,node2:1,node3:1",
        "claims": lab.claims,
        "scratch": "/init",
        "pod": {
            "spec": {
                "containers": [{"env": [{"name": "AWS_EC2_METADATA_DISABLED", "value": "true"}]}]
            }
        },
    }
    yield from leaving_nothing(lab, LabProject(tmp_path, state, s3, web, cluster))


@pytest.fixture
def kueue(lab, job):
    job.set(cluster={"admission": "kueue", "queue": "team"})
    with stand_in.running(lab) as running:
        yield running
