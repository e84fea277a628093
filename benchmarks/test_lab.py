"""Several hosts behind one capped origin, and training on shares. Run by benchmarks/run."""

import functools
import io
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nodestage.errors import NodestageError
from nodestage.system.parallel import in_parallel
from support import ROOT, wait_for
from support.data import tar_bytes
from support.fashion import fashion_shards
from support.lab import LabProject, call
from support.slurm_lab import SlurmLab

pytestmark = [pytest.mark.lab, pytest.mark.timeout(3600)]

COUNT, SIZE = 1500, 110_000
CAP = ["tbf", "rate", "200mbit", "burst", "256kb", "latency", "100ms"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return SlurmLab(tmp_path_factory.mktemp("lab"))


@pytest.fixture
def job(lab, tmp_path, state, s3, web):
    cluster = {"kind": "ssh", "scratch": "/mnt/nvme", "ssh_options": lab.ssh_options}
    return LabProject(tmp_path, state, s3, web, cluster)


@pytest.fixture(scope="module")
def sources(s3):
    rng = random.Random(0)
    files = {f"{n % 8}/{n}.jpg": rng.randbytes(SIZE) for n in range(COUNT)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: s3.store.put(f"set/{path}", files[path]), files))
    s3.store.put("set.tar", tar_bytes(files))
    return {"objects": "s3://bucket/set", "tar": "s3://bucket/set.tar"}


@pytest.mark.parametrize("count", [3, 8])
@pytest.mark.parametrize("kind", ["objects", "tar"])
def test_capped_origin(job, lab, figures, sources, kind, count):
    hosts = [f"alias{n}" for n in range(1, count + 1)]
    job.set(cluster={"nodes": ",".join(hosts)}).dataset(
        sources[kind], storage_options=job.s3.options
    )
    job.stage_together()  # puts the bundle in place

    def on_hosts(script):
        env = [f"{name}={value}" for name, value in job.s3.env.items()]
        command = ["env", *env, "AWS_REGION=us-east-1", "bash", "-ceo", "pipefail", script]
        in_parallel(lambda host: lab.control("exec", f"n{host[-1]}", *command), hosts)

    def sent_bytes():
        return int(lab.user("cat", "/sys/class/net/eth0/statistics/tx_bytes"))

    def ours():
        before, reports = sent_bytes(), job.stage_together()
        assert len({(report.digest, report.files - COUNT) for report in reports}) == 1
        figures.note("copies", (sent_bytes() - before) / (COUNT * SIZE))
        return max(report.seconds for report in reports)

    s5cmd = f"{shutil.which('s5cmd')} --endpoint-url {job.s3.endpoint} --log error"
    copy = {
        "objects": f"{s5cmd} cp -c 5 '{sources['objects']}/*' .",
        "tar": f"{s5cmd} cat {sources['tar']} | tar -x",
    }[kind]
    theirs = functools.partial(on_hosts, f"cd /mnt/nvme; {copy}; sync -f .")
    call("tc", "qdisc", "replace", "dev", "eth0", "root", *CAP)
    try:
        wipe = "chmod -R u+w /mnt/nvme/[^l]* 2>/dev/null || :; rm -rf /mnt/nvme/[^l]*"
        figures.race({"nodestage": ours}, lambda: on_hosts(wipe))
        figures.race({"s5cmd": theirs}, lambda: on_hosts(wipe), repeats=3 if count < 8 else 1)
    finally:
        call("tc", "qdisc", "del", "dev", "eth0", "root")


def test_training_on_shares(job, lab, figures, api):
    """14,000 images, which take twice the room that a small disk has."""
    archive = job.folder / "images.tar.gz"
    sizes = ["--train-per-class", 1200, "--val-per-class", 200]
    call(sys.executable, ROOT / "examples/fashion-mnist/prepare.py", archive, *sizes)
    job.s3.store.put(archive.name, archive)
    job.set(cluster={"nodes": "n1,n2,n3"}).trainer(batch_size=96)
    for node in lab.nodes:
        disk = "mkdir -p /run/small && mount -t tmpfs -o size=28m,mode=1777 small /run/small"
        lab.control("root", node, "sh", "-c", disk)

    def train(placement, scratch, seed):
        job.dataset(
            f"s3://bucket/{archive.name}", storage_options=job.s3.options, placement=placement
        )
        result = job.set(cluster={"scratch": scratch}, train={"seed": seed}).train(fresh=True)
        assert result["training"]["val_samples"] == 2000
        figures.note(placement, result["training"]["val_top1"])

    with pytest.raises(NodestageError, match="placement: partition"):
        train("replicate", "/run/small", 0)
    for seed in range(3):
        train("partition", "/run/small", seed)
        train("replicate", "/mnt/nvme", seed)


def test_streaming_on_small_disks(job, lab, figures, api):
    """All of Fashion-MNIST through Slurm, on disks that together hold a third of it."""
    files = fashion_shards(6000, 1000)
    disk_bytes = sum(map(len, files.values())) // 9
    for node in lab.nodes:
        disk = f"mkdir -p /run/tiny && mount -t tmpfs -o size={disk_bytes},mode=1777 tiny /run/tiny"
        lab.control("root", node, "sh", "-c", disk)
    slurm = {"kind": "slurm", "login": "login", "shared": "/mnt/shared", "scratch": "/run/tiny"}
    keys = {"batch_size": 96, "num_classes": 10, "checkpoint_every": 100, "keep_checkpoints": 1}
    job.set(cluster={**slurm, "nodes": "n1:1,n2:1,n3:1"}).trainer(restarts=1, **keys)
    source = job.s3.upload("fashion", files)
    job.dataset(source, storage_options=job.s3.options, placement="stream")

    def weights():
        last = max(job.commits(), key=lambda commit: commit["name"])
        path = f"{job.prefix}/out/checkpoints/{last['id']}/{last['name']}/model.pt"
        return torch.load(io.BytesIO(bytes(job.s3.store.get(path).bytes())))

    unbroken, expected = job.train(), weights()
    job.prefix += "-killed"
    running = job.set(output=f"s3://bucket/{job.prefix}/out").in_background()
    wait_for(lambda: job.commits() or running.done(), 600, "a checkpoint")
    lab.kill("n2", b"\0agent\0")
    killed = running.result()["training"]
    assert 0 < killed["resumed_from"] < killed["step"] / 2
    torch.testing.assert_close(weights(), expected, atol=0, rtol=0)
    assert killed["val_samples"] == 10_000
    figures.note("top-1", unbroken["training"]["val_top1"])
    figures.note("resumed from", killed["resumed_from"])
    figures.note("steps", killed["step"])
