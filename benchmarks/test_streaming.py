"""Three nodes stream from S3 through one capped link, beside MosaicML Streaming and litdata.

STREAMING_PYTHON names a Python that has both of those; benchmarks/run makes one.
"""

import contextlib
import io
import json
import os
import random
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from chaos.gate import Gate
from PIL import Image

from nodestage.system.files import remove_tree
from support.data import tar_bytes
from support.fashion import fashion_shards

pytestmark = pytest.mark.timeout(3600)

RANKS = Path(__file__).with_name("stream_ranks.py")
SHARDS, PER_SHARD, NODES = 720, 10, "abc"
SLOW_LINK, FAST_LINK = 6.25e6, 25e6  # bytes a second: 50 and 200 Mbit/s
PEERS = ("mosaic", "litdata")
# MosaicML Streaming takes /dev/shm and the temporary folder to be its node's own.
OWN_MEMORY = [
    "unshare",
    "-m",
    "sh",
    "-ec",
    'mount -t tmpfs own /dev/shm; TMPDIR=/dev/shm exec "$@"',
    "-",
]
FIRST_STEP = """
import json, os, time
from torch import nn

def model(num_classes):
    def leave(*_):
        with open(f"{os.environ['NOTES']}/rank-{os.environ['RANK']}", "w") as log:
            print(json.dumps(["step", time.time()]), file=log)
        os._exit(0)

    (net := nn.Linear(1, num_classes)).register_forward_pre_hook(leave)
    return net
"""


@pytest.fixture(scope="module")
def stored(s3, tmp_path_factory):
    """Uploads JPEGs of 110 KB as WebDataset and in the peers' formats. Returns each one's bytes."""
    folder, rng = tmp_path_factory.mktemp("shards"), random.Random(0)
    (folder / "tar").mkdir()
    Image.new("RGB", (64, 64), "teal").save(jpeg := io.BytesIO(), "JPEG")
    for shard in range(SHARDS):
        files = {}
        for number in range(shard * PER_SHARD, (shard + 1) * PER_SHARD):
            files[f"{number}.jpg"] = jpeg.getvalue() + rng.randbytes(109_000) + b"\xff\xd9"
            files[f"{number}.cls"] = b"%d" % (number % 10)
        (folder / f"tar/{shard:04d}.tar").write_bytes(tar_bytes(files))
    for tool in PEERS:
        subprocess.run([os.environ["STREAMING_PYTHON"], RANKS, tool, folder], check=True)
    sizes = {}
    for tool, name in {"nodestage": "tar", **{tool: tool for tool in PEERS}}.items():
        paths = [path for path in (folder / name).iterdir() if path.is_file()]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(s3.store.put, [f"{tool}/{path.name}" for path in paths], paths))
        sizes[tool] = sum(path.stat().st_size for path in paths)
    remove_tree(folder)
    return sizes


class Run:
    """A cold job. Its times count from when its agents are up and staging begins."""

    def __init__(self, project, s3, tool, link, placement="stream", **settings):
        for folder in project.scratch, project.output, project.notes:
            remove_tree(folder)
        project.notes.mkdir()
        self.project, self.gate = project, Gate(s3.endpoint, link)
        self.samples = []  # of the time, the link's bytes and the fullest disk's
        url = f"s3://{s3.BUCKET}/{tool.replace('trainer', 'nodestage')}"
        options = s3.options | {"endpoint_url": self.gate.url}
        project.job |= {"datasets": {}, "train": {}}
        if tool in PEERS:  # the same launcher, with nothing to stage
            project.dataset(RANKS, "script")
        else:
            project.dataset(url, storage_options=options, placement=placement)
        (project.folder / "code").mkdir(exist_ok=True)
        (project.folder / "code/first.py").write_text(FIRST_STEP)
        shutil.copy(RANKS, project.folder / "code")
        settings = {"limit_bytes": None, "epochs": 0, "step_s": 0} | settings
        settings |= {"tool": tool, "url": url, "caches": project.scratch, "notes": project.notes}
        env = s3.env | dict.fromkeys(("AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"), self.gate.url)
        env |= {"SETTINGS": json.dumps(settings, default=str), "NOTES": str(project.notes)}
        env |= {"AWS_DEFAULT_REGION": s3.region}
        train = {"command": [*OWN_MEMORY, os.environ["STREAMING_PYTHON"], RANKS.name]}
        if tool == "trainer":
            train = {
                "model": "first:model",
                "num_classes": 10,
                "batch_size": 30,
                "val_path": "none",
            }
        cluster = {
            "nodes": ",".join(f"{n}:1" for n in NODES),
            "cache_limit": settings["limit_bytes"],
        }
        project.set(cluster=cluster, train={**train, "code": "code", "env": env}, output="out")
        with contextlib.closing(self.gate), self._sampling(bool(settings["limit_bytes"])):
            result = project.attempt()
        assert not (settings["epochs"] and result.error), result.error.message
        self.lines = [json.loads(line) for log in project.notes.iterdir() for line in log.open()]
        self.steps = [line[1:] for line in self.lines if line[0] == "step"]
        self.loaded = max((line[1] for line in self.lines if line[0] == "loaded"), default=None)
        assert self.steps, result.error.message
        self.first_step_s = min(step[0] for step in self.steps) - project.staging_began
        for epoch in range(settings["epochs"]):
            seen = [sample for _, its, batch in self.steps if its == epoch for sample in batch]
            assert tool in PEERS or sorted(seen) == list(range(SHARDS * PER_SHARD))

    def ended(self, epoch):
        return max(at for at, its, _ in self.steps if its == epoch)

    @contextlib.contextmanager
    def _sampling(self, disks):
        def used(node):
            places = [
                *self.project.scratch.glob(f"{node}/*/datasets"),
                f"{self.project.scratch}/{node}/peer",
            ]
            du = subprocess.run(["du", "-scB1", *places], capture_output=True, text=True)
            return int(du.stdout.split()[-2])

        def sample():
            while not over.wait(0.25):
                fullest = max(map(used, NODES)) if disks else 0
                self.samples.append((time.time(), self.gate.sent_bytes, fullest))

        over = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            sampling = pool.submit(sample)
            try:
                yield
            finally:
                over.set()
            sampling.result()


def test_stream_first_step(project, s3, stored, figures):
    def first_step(tool):
        run = Run(project, s3, tool, SLOW_LINK)
        if run.loaded:
            figures.note(f"{tool} after imports", min(step[0] for step in run.steps) - run.loaded)
        return run.first_step_s

    tools = ("nodestage", *PEERS, "trainer")
    figures.race({tool: lambda tool=tool: first_step(tool) for tool in tools})
    staged = Run(project, s3, "nodestage", SLOW_LINK, "replicate")
    figures.note("staged first", staged.first_step_s)


@pytest.mark.parametrize("compute", [0.5, 1.0, 1.5])
def test_stream_cold_epoch(project, s3, stored, figures, compute):
    """The steps sleep for `compute` times what the link needs for one copy.

    The compute time is that of the same job on a whole copy.
    """
    link_s = stored["nodestage"] / FAST_LINK
    step_s = compute * link_s / (SHARDS / len(NODES))
    figures.note("link", link_s)
    for tool in ("nodestage", *PEERS):
        run = Run(project, s3, tool, FAST_LINK, epochs=1, step_s=step_s)
        figures.note(f"{tool} after imports", run.ended(0) + step_s - run.loaded)
        figures.note(tool, run.ended(0) + step_s - project.staging_began)
        figures.note(f"{tool} copies", run.gate.sent_bytes / stored[tool])
        if tool == "nodestage":
            whole = {"placement": "replicate", "epochs": 1, "step_s": step_s}
            run = Run(project, s3, tool, None, **whole)
            figures.note("compute", run.ended(0) + step_s - run.loaded)


@pytest.mark.parametrize("tool", ["nodestage", *PEERS])
def test_stream_three_times_the_disks(project, s3, stored, figures, tool):
    limit_bytes = stored["nodestage"] // (3 * len(NODES))
    run, before = Run(project, s3, tool, FAST_LINK, epochs=3, limit_bytes=limit_bytes), 0
    for epoch in range(3):
        later = (sent for at, sent, _ in run.samples if at >= run.ended(epoch) and epoch < 2)
        sent_bytes = next(later, run.gate.sent_bytes)
        figures.note("copies", (sent_bytes - before) / stored[tool])
        before = sent_bytes
    figures.note("fullest over limit", max(used for *_, used in run.samples) / limit_bytes)
    figures.note("seconds", run.ended(2) - project.staging_began)


def test_stream_top1(project, s3, figures):
    recipe = {"model": "nodestage.trainer.small:small_cnn", "image_size": 28, "batch_size": 96}
    project.set(cluster={"nodes": "a:1,b:1,c:1"}, train={**recipe, "epochs": 2, "num_classes": 10})
    files = {order: fashion_shards(2400, 500, order == "sorted") for order in ("mixed", "sorted")}
    urls = {order: s3.upload(f"fashion-{order}", files[order]) for order in files}
    limit_bytes = sum(map(len, files["mixed"].values())) // 9
    for seed in range(3):
        for name, url in {"replicate": urls["mixed"], **urls}.items():
            remove_tree(project.scratch)
            placement, limit = ("stream", limit_bytes) if name in urls else (name, None)
            project.dataset(url, storage_options=s3.options, placement=placement)
            project.set(
                cluster={"cache_limit": limit}, train={"seed": seed}, output=f"{name}{seed}"
            )
            result = project.attempt()
            assert not result.error and result.training["val_samples"] == 5000, result
            figures.note(name, result.training["val_top1"])
