"""The whole job at full size: examples/fashion-mnist through a deployment, killed and retried."""

import json
import subprocess
import sys

import pytest
import yaml

from support import ROOT, wait_for
from support.deployed import deploy, run_deployment, worker

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

EXAMPLE = ROOT / "examples/fashion-mnist"


def test_killed_in_mid_training_it_resumes_and_reaches_88_percent(project, s3, api, monkeypatch):
    archive = project.folder / "fashion-mnist.tar.gz"
    subprocess.run([sys.executable, EXAMPLE / "prepare.py", archive], check=True)
    assert s3.put_raw("nodestage")
    bucket = s3.bucket("nodestage")
    bucket.put(archive.name, archive)
    project.set(**yaml.safe_load((EXAMPLE / "job.yaml").read_text()))
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)

    deploy("")
    with worker(project.folder):
        run = run_deployment("train", f"job={project.file}")

        def past_step_600():
            return any("step-00000600" in m["path"] for m in bucket.list("runs").collect())

        wait_for(past_step_600, 600, "step 600")
        project.kill_agent("b")
        assert "b: the node was lost" in api.wait(run)["message"]
        api.retry(run)
        assert api.wait(run, 600)["type"] == "COMPLETED"

    record = bucket.get("runs/fashion-mnist/records/0002.result.json").bytes()
    training = json.loads(bytes(record))["training"]
    print(training, *(line for line in api.log(run).splitlines() if "is ready" in line), sep="\n")
    assert (training["val_samples"], training["step"]) == (10_000, 4 * 469)
    assert training["val_top1"] >= 0.88 and 400 <= training["resumed_from"] < training["step"]
    assert api.log(run).count("70,000 files") == 4
    assert api.log(run).count("nothing read from the source") == 3
    staged = [node["datasets"]["images"] for node in project.cli("stage", "job.yaml")[1]["nodes"]]
    assert [copy["origin_bytes"] for copy in staged] == [0, 0]
    assert project.leftovers() == []
