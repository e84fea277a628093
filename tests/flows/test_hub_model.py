"""Real models from the Hub. These need the network, so they are run by name, with `-m slow`."""

import re
import shutil

import pytest
import yaml

from support import ROOT, wait_for
from support.keys import LapsingKeys
from support.lab import SAMPLE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("api")]


def test_a_model_is_read_once_and_fine_tuned_by_name_with_keys_that_lapse(
    project, s3, monkeypatch, api
):
    shutil.copytree(ROOT / "examples/hub", project.folder / "code")
    job = yaml.safe_load((project.folder / "code/job.yaml").read_text())
    nowhere = {"HF_ENDPOINT": "http://127.0.0.1:1", "HF_HOME": str(project.folder / "hf")}
    project.set(**job).set(train={"code": "code", "env": nowhere}, output="s3://bucket/hub")
    with LapsingKeys(s3, project.folder, life_s=15) as keys:
        for name, value in keys.env.items():
            monkeypatch.setenv(name, value)
        result = project.train()
    copies = [node["datasets"]["model"] for node in result["nodes"]]
    assert sum(copy["origin_bytes"] for copy in copies) == copies[0]["bytes"] > 90e6
    assert result["checkpoint"].endswith("checkpoint-12") and keys.lapsed
    assert any(key.endswith("checkpoint-12/model.safetensors") for key in s3.keys("hub"))
    accuracy = wait_for(lambda: re.search(r"accuracy (\S+)", api.log(api.latest_run())))
    print(copies, f"{len(keys.lapsed)} keys lapsed;", accuracy[0])
    assert float(accuracy[1]) > 0.9


def test_the_trainer_s_pretrained_weights_are_staged(project):
    nowhere = {"HF_ENDPOINT": "http://127.0.0.1:1", "HF_HOME": str(project.folder / "hf")}
    train = {"model": "timm:resnet18.a1_in1k", "pretrained": True, "image_size": 32, "epochs": 1}
    project.dataset(SAMPLE).dataset(
        "hf://timm/resnet18.a1_in1k", "weights", include="*.safetensors"
    )
    project.set(
        train={**train, "optimizer": "adamw", "batch_size": 64, "env": nowhere}, output="out"
    )
    assert project.train()["training"]["val_top1"] > 0.3
