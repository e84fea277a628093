"""Restores, and the time lost to faults, with `output` behind a relay that passes 200 Mbit/s."""

import json
import os
import random
import subprocess
import sys

import pytest
from chaos.gate import Gate

from nodestage.protocol.attempt import StopKind
from nodestage.system.files import remove_tree
from nodestage.system.parallel import in_parallel
from support import wait_for
from support.lab import call
from support.servers import minio_server

pytestmark = pytest.mark.timeout(3600)

LINK_BYTES_PER_S, SHARD_BYTES = 25e6, 150_000_000
STEPS, STEP_S = 120, 0.5
# Two ranks in step. Each fault strikes once. With `S3`, it saves straight to that bucket.
FAULTY = f"""\
import json, os, signal, sys, time
from pathlib import Path
notes, every, faults = Path(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3])
env, state = os.environ, os.urandom(50_000_000)
rank, start = int(env["RANK"]), len(list(notes.glob("fault-*")))
def barrier(name):
    (notes / f"{{start}}-{{name}}-{{rank}}").touch()
    while not (notes / f"{{start}}-{{name}}-{{1 - rank}}").exists():
        time.sleep(0.002)
if "S3" in env:
    from obstore.store import S3Store
    bucket = S3Store("bucket", prefix="straight", client_options={{"allow_http": True}})
    put, get = bucket.put, lambda path: bucket.get(path).bytes()
    saved = [each["path"] for page in bucket.list() for each in page]
else:
    folder = Path(env["NODESTAGE_CHECKPOINTS"])
    def put(path, content):
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_bytes(content)
    get = lambda path: (folder / path).read_bytes()
    saved = [str(path.relative_to(folder)) for path in folder.glob("*/*")]
first = max((int(path[5:-5]) for path in saved if path.endswith("DONE")), default=0)
if first:
    state = bytes(get(f"step-{{first}}/rank-{{rank}}"))
barrier("start")
if not start:
    (notes / "began").write_text(repr(time.time()))
for step in range(first + 1, {STEPS} + 1):
    time.sleep({STEP_S})
    if rank and str(step) in faults and not (notes / f"fault-{{step}}").exists():
        (notes / f"fault-{{step}}").touch()
        if faults[str(step)] == "node":
            if "S3" not in env:
                folder.parents[2].rename(folder.parents[3] / "lost")
            os.kill(os.getppid(), signal.SIGKILL if "S3" not in env else signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGKILL)
    barrier(step)
    if step % every == 0:
        put(f"step-{{step}}/rank-{{rank}}", state)
        barrier(f"saved-{{step}}")
        if rank == 0:
            put(f"step-{{step}}/DONE", b"")
(notes / "ended").write_text(repr(time.time()))
"""


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with minio_server(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.fixture
def link(s3):
    link = Gate(s3.endpoint, LINK_BYTES_PER_S, both_ways=True)
    yield link
    link.close()


def _output(s3, name, url):
    return {"output": f"s3://bucket/{name}", "output_options": s3.options | {"endpoint_url": url}}


def test_restore(project, s3, link, figures):
    """Four nodes with a shard each, and every node restores all four."""

    def cancel_once_committed(agents):
        wait_for(lambda: "0001-000001.json" in s3.keys("restored/checkpoints"), 300)
        agents.stop(StopKind.CANCEL)

    def restore(name):
        before = link.sent_bytes
        assert project.attempt().status == "failed"
        assert {each.bytes for each in project.restores} == {4 * SHARD_BYTES}
        figures.note(name, max(each.seconds for each in project.restores))
        figures.note(f"{name}, copies read", (link.sent_bytes - before) / (4 * SHARD_BYTES))

    script = f"""
        if resume:
            time.sleep(1), sys.exit(1)
        (checkpoints / "step-1").mkdir()
        (checkpoints / f"step-1/rank-{{rank}}").write_bytes(os.urandom({SHARD_BYTES}))
        (notes / node).touch()
        until(lambda: len(os.listdir(notes)) == 4)
        rank or (checkpoints / "step-1/DONE").touch()
        time.sleep(600)
    """
    project.script(script, checkpoint_replicas=2, checkpoint_marker="DONE", stop_grace=0)
    project.set(cluster={"nodes": "a:1,b:1,c:1,d:1"}, **_output(s3, "restored", link.url))
    link.bytes_per_s = None
    project.attempt(cancel_once_committed)
    link.bytes_per_s = LINK_BYTES_PER_S
    restore("same nodes")
    remove_tree(project.scratch / "a")
    restore("one replaced")
    remove_tree(project.scratch)
    restore("new nodes")
    remove_tree(project.scratch)

    def fetch(node):
        source = "s3://bucket/restored/checkpoints/0001-000001/*"
        command = ["s5cmd", "--endpoint-url", link.url, "cp", source, f"{project.scratch}/{node}/"]
        call(*command, env={**os.environ, **s3.env})

    figures.race({"s5cmd": lambda: in_parallel(fetch, "abcd") and None}, repeats=1)


def test_time_lost_to_faults(project, api, s3, link, figures):
    """Each side saves as often as suits it: every 2 s on the node, or every 10 s to the bucket."""

    def lost_s():
        began, ended = (float((project.notes / name).read_text()) for name in ("began", "ended"))
        assert len(list(project.notes.glob("fault-*"))) == 4
        for path in project.notes.iterdir():
            path.unlink()
        return ended - began - STEPS * STEP_S

    steps = random.Random(0).sample(range(10, STEPS), 4)
    faults = json.dumps(dict(zip(steps, ["node", "rank", "rank", "rank"], strict=True)))
    command = ["python", "faulty.py", str(project.notes), "4", faults]
    tiers = {"checkpoint_replicas": 2, "upload_every": 30, "checkpoint_marker": "DONE"}
    project.script("", command=command, restarts=4, **tiers)
    (script := project.folder / "code/faulty.py").write_text(FAULTY)
    project.set(cluster={"nodes": "a:1,b:1"}, **_output(s3, "faulty", link.url)).train()
    figures.note("nodestage", lost_s())

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    env = {**os.environ, **s3.env, "AWS_ENDPOINT_URL": link.url, "S3": "1"}
    for _ in range(2):  # it is started again at once when its node is lost
        arguments = ["--max-restarts=4", script, project.notes, "20", faults]
        if not (project.notes / "ended").exists():
            subprocess.run([*torchrun, *arguments], env=env, capture_output=True)
    figures.note("torchrun", lost_s())
