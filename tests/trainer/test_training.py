"""The built-in trainer under the train flow: real DALI, real DDP."""

import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nodestage import NodestageError
from support import wait_for, write_tree
from support.data import tar_bytes, write_pictures
from support.layouts import tfrecord

pytestmark = pytest.mark.usefixtures("api")

SMOOTHED_FLOOR = 0.29  # the entropy of a label of 3 classes, smoothed by 0.1
MODELS = """
import itertools, os, signal, time
from torch import nn

def plain(num_classes):
    head = nn.Linear(196, num_classes)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), head)
    if os.environ["RANK"] == os.environ.get("SLOW_RANK"):
        model.register_forward_hook(lambda *_: time.sleep(0.1))
    return model

def with_state(num_classes):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(0.1), plain(num_classes))
    model.register_forward_hook(lambda *_: time.sleep(float(os.environ.get("PAUSE_S", 0))))
    return model

def slow_to_save(num_classes):
    model, marks = with_state(num_classes), itertools.count()
    flag = os.environ["NODESTAGE_SAVE_FLAG"]
    model.register_state_dict_pre_hook(lambda *_: time.sleep(45 * os.path.exists(flag)))

    def preempt(*_):
        if (os.environ["NODESTAGE_ATTEMPT"], os.environ["RANK"], next(marks)) == ("1", "2", 4):
            os.kill(os.getppid(), signal.SIGTERM)

    model.register_forward_hook(preempt)
    return model

def slow_to_validate(num_classes):
    model, marks = plain(num_classes), itertools.count()

    def preempt(*_):
        if not model.training and os.environ["NODESTAGE_ATTEMPT"] + os.environ["RANK"] == "11":
            next(marks) or os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(3)

    model.register_forward_hook(preempt)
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
    alone = project.set(train={"model": "nets:plain", "label_smoothing": 0.1}).train(output="alone")
    project.set(train={"accumulate": 2, "keep_checkpoints": 1, "env": {"SLOW_RANK": "2"}})
    uneven = project.set(train={"loader_threads": 2, "prefetch": 3}).train(nodes="a:2,b:1")
    assert uneven["training"]["loss"] == pytest.approx(alone["training"]["loss"], rel=1e-3)
    torch.testing.assert_close(weights(uneven), weights(alone), atol=1e-4, rtol=1e-3)
    figures = [uneven["training"][k] for k in ("step", "val_samples", "val_top1", "val_top5")]
    assert figures == [21, 2, 1.0, 1.0]
    epochs = [json.loads(line) for line in (project.output / "metrics.jsonl").open()]
    assert [epoch["samples"] for epoch in epochs] == [101] * 3
    assert SMOOTHED_FLOOR < epochs[-1]["loss"] < epochs[0]["loss"] * 0.7

    summary = uneven["training"]
    assert [(rank["rank"], rank["node"]) for rank in summary["ranks"]] == [*enumerate("aab")]
    assert summary["ranks"][2]["compute_ms"] >= 200 and 0 < summary["data_wait"] < 0.5
    assert [summary["straggler"][key] for key in ("rank", "node", "cause")] == [2, "b", "compute"]
    best = max(epochs, key=lambda epoch: epoch["val_top1"])["step"]
    assert [c["name"] for c in project.commits()] == [f"best-{best:08d}", "step-00000021"]
    assert summary["best_checkpoint"].endswith(f"best-{best:08d}")
    charts = EventAccumulator(str(project.output / "logs/0001")).Reload()
    assert [(point.step, point.value) for point in charts.Scalars("train/loss")] == [
        (epoch["step"], pytest.approx(epoch["loss"])) for epoch in epochs
    ]

    longer = project.train(nodes="c:1", epochs=4)["training"]
    assert (longer["resumed_from"], longer["step"]) == (21, 28)
    assert project.train(epochs=4)["training"] == longer
    evaluated = project.train(epochs=0)["training"]
    assert (evaluated["resumed_from"], evaluated["val_loss"]) == (28, longer["val_loss"])
    with pytest.raises(NodestageError, match="another training split"):
        project.set(train={"train_path": "val"}).train()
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
    write_tree(project.folder, {"pictures/train/red/empty.jpg": b""})
    project.dataset(project.folder / "pictures", placement="partition")
    project.set(train={"model": "nets:with_state", "bad_images": "skip"})
    result = project.train(nodes="a:2,b:1,c:1")
    assert sum(node["datasets"]["data"]["files"] for node in result["nodes"]) == 104
    assert result["training"]["bad_images"] == 1
    assert len([entry for entry in project.cache_entries() if (entry / "derived").is_dir()]) == 3
    assert (result["training"]["val_samples"], result["training"]["val_top1"]) == (2, 1)
    epochs = map(json.loads, (project.output / "metrics.jsonl").read_text().splitlines())
    assert [(epoch["step"], epoch["samples"]) for epoch in epochs] == [
        (7, 101),
        (14, 101),
        (21, 101),
    ]


def test_a_dataset_with_no_images_is_refused_before_any_launch(project):
    project.dataset(write_tree(project.folder / "texts", {"set/a.txt": "a", "set/b.zip": "b"}))
    with pytest.raises(NodestageError, match=r"has no images.*holds a.txt, b.zip.*unpack: nested"):
        project.train()
    assert not list(project.output.glob("records/*"))


@pytest.mark.slow
def test_a_bad_image_on_one_share_fails_the_run_by_name_with_no_restart(project):
    write_tree(project.folder, {"pictures/train/red/page.jpg": b"<html>"})
    project.dataset(project.folder / "pictures", placement="partition")
    with pytest.raises(NodestageError, match=r"train/red/page\.jpg is a web page"):
        project.set(train={"model": "nets:plain", "restarts": 2}).train(nodes="a:1,b:1")
    assert len(list(project.output.glob("records/*.result.json"))) == 1


@pytest.mark.slow
def test_preempted_when_saving_takes_45_s_all_ranks_agree_on_a_step_and_resume(project):
    project.set(cluster={"nodes": "a:2,b:1"}, train={"model": "nets:with_state"})
    expected = weights(project.train(output="unbroken"))
    result = project.set(train={"model": "nets:slow_to_save", "env": {"PAUSE_S": "0.3"}}).train()
    first = json.loads((project.output / "records/0001.result.json").read_text())
    step = first["training"]["step"]
    assert first["status"] == "interrupted" and first["checkpoint"].endswith(f"step-{step:08d}")
    assert 3 < step == result["training"]["resumed_from"] < 21
    torch.testing.assert_close(weights(result), expected, atol=0, rtol=0)


@pytest.mark.slow
def test_preempted_in_a_long_validation_it_keeps_the_epoch_and_validates_on_resuming(project):
    project.dataset(write_pictures(project.folder / "more", train=32, val=900))
    train = {"model": "nets:slow_to_validate", "epochs": 1, "keep_checkpoints": 1}
    summary = project.set(train=train).train(nodes="a:1,b:1")["training"]
    assert [summary[key] for key in ("resumed_from", "step", "val_samples")] == [2, 2, 900]
    assert summary["best_checkpoint"].endswith("-00000002")


@pytest.mark.slow
def test_compiled_it_learns_the_same_and_its_weights_load_without_the_wrapper(project):
    project.set(cluster={"nodes": "a:2"}, train={"model": "nets:plain"})
    eager = project.train(output="eager")
    compiled = project.set(train={"compile": True}).train()
    torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_a_dataset_for_each_split_in_two_formats_with_shrinking(project):
    def pairs(split):
        paths = sorted(project.folder.glob(f"pictures/{split}/*/*"))
        return [(p.read_bytes(), 1 + ["red", "green", "blue"].index(p.parent.name)) for p in paths]

    shard = {f"{n}.png": image for n, (image, _) in enumerate(pairs("val"))}
    shard |= {f"{n}.cls": b"%d" % label for n, (_, label) in enumerate(pairs("val"))}
    write_tree(project.folder, {"a.tfrecord": tfrecord(pairs("train")), "b.tar": tar_bytes(shard)})
    project.dataset(project.folder / "a.tfrecord").dataset(project.folder / "b.tar", "held")
    train = {"model": "nets:plain", "val_dataset": "held", "label_offset": 1, "shrink": 16}
    summary = project.set(train=train).train(nodes="a:2")["training"]
    assert [summary[key] for key in ("classes", "val_samples", "val_top1")] == [3, 2, 1.0]
