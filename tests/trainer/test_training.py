"""The built-in trainer under the train flow: real DALI, real DDP."""

import json
import shutil

import pytest
import torch

from nodestage import NodestageError
from support import wait_for, write_tree
from support.data import write_pictures

pytestmark = pytest.mark.usefixtures("api")

MODELS = """
import os, time
from torch import nn

def plain(num_classes):
    head = nn.Linear(196, num_classes)
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), head)

def with_state(num_classes):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(0.1), plain(num_classes))
    model.register_forward_hook(lambda *_: time.sleep(float(os.environ.get("PAUSE_S", 0))))
    return model
"""


@pytest.fixture
def project(project):
    write_tree(project.folder, {"code/nets.py": MODELS})
    project.dataset(write_pictures(project.folder / "pictures", train=101, val=2))
    train = {"code": "code", "image_size": 16, "epochs": 3, "batch_size": 16, "lr": 0.02}
    return project.set(train=train, output="out")


def weights(result):
    return torch.load(f"{result['checkpoint']}/model.pt", weights_only=True)


def test_uneven_nodes_learn_what_one_rank_learns(project):
    alone = project.set(train={"model": "nets:plain"}).train(output="alone")
    uneven = project.train(nodes="a:2,b:1")
    assert uneven["training"]["loss"] == pytest.approx(alone["training"]["loss"], rel=1e-3)
    torch.testing.assert_close(weights(uneven), weights(alone), atol=1e-4, rtol=1e-3)
    figures = [uneven["training"][k] for k in ("step", "val_samples", "val_top1", "val_top5")]
    assert figures == [21, 2, 1.0, 1.0]
    epochs = [json.loads(line) for line in (project.output / "metrics.jsonl").open()]
    assert [epoch["samples"] for epoch in epochs] == [101] * 3
    assert epochs[-1]["loss"] < epochs[0]["loss"] / 2

    longer = project.train(nodes="c:1", epochs=4)["training"]
    assert (longer["resumed_from"], longer["step"]) == (21, 28)
    assert project.train(epochs=4)["training"] == longer
    evaluated = project.train(epochs=0)["training"]
    assert (evaluated["resumed_from"], evaluated["val_loss"]) == (28, longer["val_loss"])
    with pytest.raises(NodestageError, match="another model"):
        project.set(train={"model": "resnet18"}).train()


def test_cancelled_and_resumed_it_ends_with_an_unbroken_run_s_weights(project):
    train = {"model": "nets:with_state", "optimizer": "adamw", "checkpoint_every": 2}
    project.set(cluster={"nodes": "a:1,b:1"}, train=train)
    unbroken = project.train()
    expected = weights(unbroken)
    shutil.rmtree(project.output)

    process = project.start("run", "job.yaml", "--set", "train.env.PAUSE_S=0.5")
    wait_for(project.commits, 120, "a checkpoint")
    assert project.cli("cancel", "job.yaml")[0] == 0
    stopped = project.finish(process)[1]
    assert stopped["status"] == "cancelled" and 2 < stopped["training"]["step"] < 21
    resumed = project.train()
    assert resumed["training"]["resumed_from"] == stopped["training"]["step"]
    assert resumed["training"]["loss"] == pytest.approx(unbroken["training"]["loss"])
    torch.testing.assert_close(weights(resumed), expected, atol=0, rtol=0)


def test_a_diverged_run_fails_and_saves_nothing(project):
    with pytest.raises(NodestageError, match=r"The loss is nan.*Lower `train.lr`"):
        project.set(train={"model": "nets:plain", "lr": 1e30}).train()
    assert project.commits() == []


def test_on_shares_every_sample_is_trained_on_and_validated_once(project):
    project.dataset(project.folder / "pictures", placement="partition")
    result = project.set(train={"model": "nets:with_state"}).train(nodes="a:2,b:1,c:1")
    assert sum(node["datasets"]["data"]["files"] for node in result["nodes"]) == 103
    assert (result["training"]["val_samples"], result["training"]["val_top1"]) == (2, 1)
    epochs = map(json.loads, (project.output / "metrics.jsonl").read_text().splitlines())
    assert [(epoch["step"], epoch["samples"]) for epoch in epochs] == [
        (7, 101),
        (14, 101),
        (21, 101),
    ]
