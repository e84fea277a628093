"""The built-in trainer and `ImageLoader` on streams: real agents, real DALI, real DDP."""

import gzip
import json

import pytest
import torch

from support import read_tree, write_tree
from support.data import picture, tar_bytes, write_pictures
from support.layouts import tfrecord

COLOURS = ("red", "green", "blue", "white", "black", "orange")
MODELS = """
import itertools, os, signal
from torch import nn

def plain(num_classes):
    layers = nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3, 2), nn.Flatten(), nn.Linear(196, num_classes)
    model, steps = nn.Sequential(*layers), itertools.count()

    def die(*_):
        here = f"{os.environ['NODESTAGE_ATTEMPT']} {os.environ['RANK']} {next(steps)}"
        if here == os.environ.get("DIES_AT"):
            os.kill(os.getpid(), signal.SIGKILL)

    model.register_forward_hook(die)
    return model
"""


def webdataset(samples):
    return tar_bytes(
        (f"{number}.{suffix}", content)
        for number, (image, label) in enumerate(samples)
        for suffix, content in (("png", image), ("cls", b"%d" % label))
    )


def shards(split, count, label_of=lambda shard, row: row % 3, pack=webdataset, suffix="tar"):
    """They hold 7, 8 and 9 samples in turn."""
    return {
        f"{split}/{n:03d}.{suffix}": pack(
            [
                (picture(COLOURS[label_of(n, row)], seed=n * 9 + row), label_of(n, row))
                for row in range(7 + n % 3)
            ]
        )
        for n in range(count)
    }


@pytest.fixture
def project(project):
    write_tree(project.folder, {"code/nets.py": MODELS})
    train = {"code": "code", "model": "nets:plain", "image_size": 16, "epochs": 2, "lr": 0.02}
    return project.set(
        cluster={"nodes": "a:1,b:1"}, train={**train, "batch_size": 16}, output="out"
    )


def serve(project, web, files):
    web.files = {f"set/{path}": content for path, content in files.items()}
    return project.dataset(f"{web.url}/set/", placement="stream")


def train(project, output="out"):
    result = project.set(output=output).attempt()
    assert not result.error, result.error.message
    return torch.load(f"{result.checkpoint}/model.pt", weights_only=True), result.training


def epochs(project, output="out"):
    return [json.loads(line) for line in (project.folder / output / "metrics.jsonl").open()]


def said(project):
    return b"".join(read_tree(project.output / "logs").values()).decode(errors="replace")


@pytest.mark.parametrize("layout", ["folders", pytest.param("list", marks=pytest.mark.slow)])
def test_a_cold_stream_learns_exactly_what_a_replicated_run_learns(project, web, layout):
    files = read_tree(write_pictures(project.folder / "pictures", train=101, val=7))
    if layout == "list":
        for split in "train", "val":
            paths = [path for path in files if path.startswith(f"{split}/")]
            lines = [f"{path} {COLOURS.index(path.split('/')[1])}\n" for path in paths]
            files[f"{split}.txt"] = "".join(lines).encode()
    last = "set/" + max(path for path in files if path.startswith("val/"))
    web.held = lambda path, at: path == last and not project.commits()
    serve(project, web, files).set(train={"checkpoint_every": 2})
    streamed, summary = train(project)
    assert project.staged[0]["data"].stream and summary["val_samples"] == 7
    project.dataset(f"{web.url}/set/")
    torch.testing.assert_close(streamed, train(project, "replicated")[0], atol=0, rtol=0)


def test_shards_through_a_window_resume_in_mid_epoch_with_the_unbroken_weights(project, web):
    files = shards("train", 90) | shards("val", 2, pack=tfrecord, suffix="tfrecord")
    project.set(cluster={"nodes": "a:2,b:1", "cache_limit": "900kB"})
    keys = {"num_classes": 3, "batch_size": 48, "checkpoint_every": 4, "restarts": 1}
    unbroken, summary = train(serve(project, web, files).set(train=keys), "unbroken")
    assert sum(map(len, files.values())) > 2 * 900e3
    assert [epoch["samples"] for epoch in epochs(project, "unbroken")] == [720, 720]
    assert (summary["val_samples"], summary["val_top1"]) == (15, 1)

    resumed, summary = train(project.set(train={"env": {"DIES_AT": "1 2 10"}}))
    assert summary["resumed_from"] in (4, 8)
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


@pytest.mark.slow
def test_validation_gets_by_in_a_window_with_fewer_free_shards_than_ranks(project, web):
    serve(project, web, shards("train", 24) | shards("val", 12))
    project.set(cluster={"nodes": "a:4", "cache_limit": "270kB", "time_scale": 0.2})
    _, summary = train(project.set(train={"num_classes": 3, "batch_size": 4, "lr": 0.001}))
    assert summary["val_samples"] == 96


@pytest.mark.slow
def test_sorted_shards_that_cannot_be_mixed_are_warned_of(project, web):
    files = shards("train", 60, lambda shard, row: shard // 10, tfrecord, "tfrecord")
    serve(project, web, files).set(cluster={"cache_limit": "110kB"}, train={"epochs": 1})
    train(project)
    assert [epoch["samples"] for epoch in epochs(project)] == [480]
    assert "every shard is read once to find the classes" in said(project)
    assert "which costs accuracy" in said(project)


@pytest.mark.slow
def test_compressed_shards_say_so_and_are_staged_first(project, web):
    files = {f"{path}.gz": gzip.compress(data) for path, data in shards("train", 6).items()}
    web.files = {f"set/{path}": content for path, content in files.items()}
    train(project.dataset(f"{web.url}/set/", placement="stream"))
    assert [epoch["samples"] for epoch in epochs(project)] == [48, 48]
    assert "It is staged first" in said(project) + "".join(project.notices)


LOADING = """
import torch.distributed as dist
from nodestage.trainer import ImageLoader
dist.init_process_group("gloo")
def loader():
    return ImageLoader(sys.argv[1], batch_size=24, image_size=8, num_classes=3, device="cpu")
def seen(batches):
    return [[x.sum().item(), labels[weights > 0].tolist()] for x, labels, weights in batches]
first, second = loader(), loader()
next(batches := iter(first))
second.load_state_dict(first.state_dict())
rest = seen(batches)
del batches
assert seen(second) == rest
counts = [sum(len(labels) for _, labels in seen(first)), sum(len(l) for _, l in first.validation())]
(notes / f"counts-{rank}").write_text(json.dumps(counts))
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_the_image_loader_reads_and_resumes_streamed_shards(project, web):
    serve(project, web, shards("train", 30) | shards("val", 3))
    del project.job["train"]
    result = project.script(LOADING, "{data}").attempt()
    assert not result.error, result.error.message
    counts = [json.loads(note.read_text()) for note in project.notes.glob("counts-*")]
    assert [*map(sum, zip(*counts, strict=True))] == [240, 24]
