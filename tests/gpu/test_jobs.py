"""Whole jobs on this machine's GPUs, or on its CPU if it has none. `bin/test-gpu` runs them.

They need torch, torchvision and the flow's packages. DALI is used only by the case that says so.
"""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from nodestage import NodestageError
from nodestage.system.gpus import ask_driver, visible_gpus
from support import write_tree
from support.data import write_pictures

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("api")]

GPUS = min(torch.cuda.device_count(), 3)
# NCCL takes one rank for each GPU.
NODES, RANKS = ["a:1,b:1", "a:1", "a:1,b:1", "a:2,b:1"][GPUS], GPUS or 2
DEVICE, BACKEND = ("cuda", "nccl") if GPUS else ("cpu", "gloo")
STAND_IN = str(Path(__file__).with_name("stand_in"))

DDP_SCRIPT = """
import signal, torch, torch.distributed as dist
from torchvision import datasets, transforms

cuda = env["NODESTAGE_DEVICE"] == "cuda"
device = torch.device("cuda", int(env["LOCAL_RANK"])) if cuda else torch.device("cpu")
cuda and torch.cuda.set_device(device)
dist.init_process_group("nccl" if cuda else "gloo")
world = dist.get_world_size()
own = list(datasets.ImageFolder(sys.argv[1], transforms.ToTensor()))[rank::world]
images, labels = (each.to(device) for each in torch.utils.data.default_collate(own))

torch.manual_seed(0)
model = torch.nn.Linear(images[0].numel(), 3).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
first_step = 0
if resume:
    first_step, weights, moments = torch.load(resume, map_location=device)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
ddp = torch.nn.parallel.DistributedDataParallel(model)
(notes / f"{env['NODESTAGE_ATTEMPT']}-{rank}").write_text(
    f"{images.device.type} {dist.get_backend()} {first_step}"
)
for step in range(first_step + 1, 21):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(ddp(images.flatten(1)), labels).backward()
    optimizer.step()
    if rank == 0 and step % 10 == 0:
        torch.save([step, model.state_dict(), optimizer.state_dict()], checkpoints / f"{step}.pt")
    if step == 13 and rank == world - 1 and env["NODESTAGE_ATTEMPT"] == env.get("KILL_IN"):
        committed(1)
        os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
dist.destroy_process_group()
"""

CHECKED_MODEL = """
import itertools, os, signal, time
from pathlib import Path
import torch, torch.distributed as dist
from nvidia import dali
from nodestage.trainer.small import small_cnn

def build(num_classes):
    env, model, passes = os.environ, small_cnn(num_classes), itertools.count()
    cuda = env["TEST_DEVICE"] == "cuda"
    assert (dali.__version__ == "stand-in") == (env["TEST_FEED"] == "stand-in")
    assert dist.get_backend() == ("nccl" if cuda else "gloo")
    doomed = env["NODESTAGE_ATTEMPT"] == "1" and dist.get_rank() == dist.get_world_size() - 1

    def check(_, inputs):
        assert inputs[0].is_cuda == torch.is_autocast_enabled() == cuda
        assert inputs[0].is_contiguous(memory_format=torch.channels_last) == cuda
        if doomed and model.training and next(passes) == 14:
            while not list(Path(env["TEST_OUTPUT"]).glob("checkpoints/*.json")):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)

    model.register_forward_pre_hook(check)
    return model
"""


@pytest.fixture
def project(project):
    project.dataset(write_pictures(project.folder / "pictures", train=320, val=31))
    return project.set(cluster={"nodes": NODES, "gpus": bool(GPUS)}, output="out")


def test_the_probe_counts_the_gpus_as_torch_does_and_refuses_one_rank_more(project):
    count = torch.cuda.device_count()
    assert visible_gpus() == count
    project.set(cluster={"nodes": f"a:{count + 1}", "gpus": True}).script("")
    # CUDA hides all devices from the first number on that names none.
    with pytest.raises(NodestageError, match=rf"one GPU each, and {count} are visible"):
        project.train()
    assert project.cache_entries() == []


def test_doctor_s_ranks_do_an_all_reduce(project):
    code, result = project.script("").cli("doctor", "job.yaml")
    checks = {check["check"]: check["detail"] for check in result["nodes"][0]["checks"]}
    print(json.dumps(checks, indent=1))
    assert code == 0, result
    assert re.match(rf"{RANKS} rank\(s\) agree, over {BACKEND}", checks["all-reduce"])
    assert all((name in checks) == bool(GPUS) for name in ("gpus", "torch", "nccl"))


def test_each_rank_runs_on_cpus_near_its_gpu_or_on_all(project):
    count, allowed = GPUS or 1, os.sched_getaffinity(0)
    project.set(cluster={"nodes": f"a:{count}"})
    project.script("(notes / str(rank)).write_text(str(sorted(os.sched_getaffinity(0))))").train()
    for rank in range(count):
        cpus = set(json.loads((project.notes / str(rank)).read_text()))
        print(rank, sorted(cpus))
        if cpus != allowed:
            near = Path("/sys/bus/pci/devices", ask_driver().gpus[rank].pci, "local_cpus")
            mask = int(near.read_text().replace(",", ""), 16)
            assert {cpu for cpu in allowed if mask >> cpu & 1} <= cpus < allowed


def test_a_ddp_script_that_is_killed_resumes_and_ends_with_an_unbroken_run_s_weights(project):
    def weights(result):
        step, saved, _ = torch.load(result["checkpoint"], map_location="cpu")
        assert step == 20
        return saved

    unbroken = project.script(DDP_SCRIPT, "{data}/train").train(output="unbroken")
    resumed = project.script(DDP_SCRIPT, "{data}/train", restarts=1, env={"KILL_IN": "1"}).train()
    assert {note.name: note.read_text() for note in project.notes.iterdir()} == {
        f"{attempt}-{rank}": f"{DEVICE} {BACKEND} {step}"
        for attempt, step in ((1, 0), (2, 10))
        for rank in range(RANKS)
    }
    # More than two ranks add their gradients in another order in the first step after a start.
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=1e-6, rtol=0)
    assert project.leftovers() == []


@pytest.mark.parametrize("feed", ["stand-in", "dali"])
def test_the_trainer_is_killed_resumes_and_learns(project, monkeypatch, feed):
    if feed == "stand-in":
        monkeypatch.setenv("PYTHONPATH", STAND_IN, prepend=os.pathsep)
    else:
        pytest.importorskip("nvidia.dali", reason="DALI's own operators need DALI")
    write_tree(project.folder, {"code/net.py": CHECKED_MODEL})
    env = {"TEST_DEVICE": DEVICE, "TEST_FEED": feed, "TEST_OUTPUT": str(project.output)}
    recipe = {"model": "net:build", "image_size": 28, "batch_size": 32, "epochs": 4, "lr": 0.02}
    summary = project.set(train={"code": "code", "env": env, "restarts": 1, **recipe}).train()
    summary = summary["training"]
    print(json.dumps(summary, indent=1))
    assert [summary[key] for key in ("resumed_from", "step", "val_samples")] == [10, 40, 31]
    assert summary["val_top1"] > 0.9 and 0 < summary["data_wait"] < 1
    epochs = map(json.loads, (project.output / "metrics.jsonl").read_text().splitlines())
    assert [epoch["samples"] for epoch in epochs] == [320] * 4
    assert len(summary["ranks"]) == RANKS and project.leftovers() == []
