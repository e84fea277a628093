"""`placement: stream` on real agents, read by scripts through `nodestage.shards`."""

import itertools
import json
import re
import shutil
import subprocess
import sys
import time
from zlib import crc32

import pytest
import torch
import yaml

from nodestage import NodestageError
from nodestage.node.cache.cache import Cache
from nodestage.node.cache.scratch import Scratch
from nodestage.streaming.dealing import files_for
from nodestage.system.parallel import in_parallel
from support import ROOT, read_tree, wait_for
from support.data import random_files, tar_bytes

SIZE = 1_100_000  # large enough that each file has a home of its own
READ = """
import nodestage, zlib
def disk_bytes():
    entries = Path(env["SCRATCH"], node).glob("*/datasets/*")
    return sum(size_of(f"{at}/{name}") for e in entries for at, _, names in os.walk(e)
               for name in names if name.startswith("f0"))
def size_of(path):
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0
with open(notes / f"rank-{rank}", "w", buffering=1) as log:
    for epoch in range(int(env.get("EPOCHS", 1))):
        for path in nodestage.shards("data", epoch):
            time.sleep(0.01)
            name, used = "/".join(path.parts[-2:]), disk_bytes()
            print(json.dumps([epoch, name, zlib.crc32(path.read_bytes()), used]), file=log)
            (notes / "started").touch()
            until(lambda: not (notes / "pause").exists())
(notes / f"done-{rank}").touch()
until(lambda: len(list(notes.glob("done-*"))) == int(env["WORLD_SIZE"]))
"""


@pytest.fixture
def streamed(project, web):
    def make(count, size=SIZE, epochs=1, **cluster):
        files = random_files(count, size)
        web.files = {f"set/{path}": content for path, content in files.items()}
        project.dataset(f"{web.url}/set/", placement="stream")
        project.set(cluster={"nodes": "a:2,b:1", **cluster})
        project.script(READ, env={"EPOCHS": str(epochs), "SCRATCH": str(project.scratch)})
        return files

    return make


def reads(project):
    logs = sorted(project.notes.glob("rank-*"))
    return [[json.loads(line) for line in log.read_text().splitlines()] for log in logs]


def assert_each_came_once(project, files, epochs=1):
    expected = [[e, path, crc32(data)] for e in range(epochs) for path, data in files.items()]
    assert sorted(line[:3] for rank in reads(project) for line in rank) == sorted(expected)


def order(project):
    found = [[line[:2] for line in rank] for rank in reads(project)]
    for note in project.notes.iterdir():
        note.unlink()
    return found


@pytest.mark.usefixtures("api")
def test_ranks_start_early_and_the_end_is_the_ordinary_copy(project, web, streamed):
    files = streamed(24)
    started, late = project.notes / "started", "set/" + max(files)
    web.held = lambda path, at: path == late and not started.exists()
    result = project.train()
    assert_each_came_once(project, files)
    assert web.sent_bytes == len(files) * SIZE
    assert [node["datasets"]["data"]["stream"]["is_whole"] for node in result["nodes"]] == [
        True
    ] * 2
    assert [read_tree(entry / "data") for entry in project.cache_entries()] == [files] * 2
    assert project.leftovers() == []

    cold = order(project)
    project.set(output="again").attempt()
    assert order(project) == cold
    project.dataset(f"{web.url}/set/").stage_together()
    assert web.sent_bytes == len(files) * SIZE and len(project.cache_entries()) == 2


def test_data_larger_than_all_disks_passes_through_and_what_stays_is_read_once(
    project, web, streamed
):
    files, limit = streamed(120, epochs=2, cache_limit="40MB"), 40e6
    assert project.attempt().error is None
    assert_each_came_once(project, files, 2)
    assert limit / 2 < max(line[3] for rank in reads(project) for line in rank) <= limit
    kept = project.staged[0]["data"].stream.kept_bytes
    assert kept > 30e6
    assert web.sent_bytes <= 2 * len(files) * SIZE - kept + 6 * SIZE  # and the next epoch's

    before, _ = web.sent_bytes, order(project)
    for path in sorted(project.scratch.glob("a/*/datasets/*/partial/*/*"))[::12]:
        path.chmod(0o644)
        path.write_bytes(bytes(SIZE))
    project.script(READ, env={"SCRATCH": str(project.scratch)}).set(output="again").attempt()
    assert_each_came_once(project, files)
    assert web.sent_bytes - before <= len(files) * SIZE - kept + 6 * SIZE


def test_runs_that_start_at_once_on_a_node_get_a_window_each(tmp_path):
    caches = [Cache(Scratch(str(tmp_path), ["any"], 60), None) for _ in range(8)]
    leases = in_parallel(lambda cache: cache.lease_unused("s", map(str, itertools.count())), caches)
    assert sorted(lease.entry.fingerprint for lease in leases) == list("01234567")
    leases[3].release()
    assert caches[0].lease_unused("s", map(str, itertools.count())).entry.key == leases[3].entry.key


def test_of_a_partitioned_dataset_each_file_comes_once(project, web, streamed):
    files = streamed(30, 2000)
    project.dataset(f"{web.url}/set/", placement="partition", everywhere=[min(files)])
    assert project.attempt().error is None
    assert_each_came_once(project, files)
    assert all(reads(project))


def paused(project, then):
    """Do something while all ranks stand after their first file."""

    def meanwhile(agents):
        project.wait_for_note("started")
        then()
        (project.notes / "pause").unlink()

    (project.notes / "pause").touch()
    return meanwhile


def test_a_source_that_fails_for_a_while_is_a_visible_wait(project, web, streamed):
    files = streamed(200, 40_000, cache_limit="1MB", time_scale=0.1)

    def meanwhile(agents):
        paused(project, lambda: setattr(web, "status", 503))(agents)
        time.sleep(6)
        web.status = None

    assert project.attempt(meanwhile).error is None
    assert_each_came_once(project, files)
    assert any("the ranks waited for data" in text for text in project.notices), project.notices


@pytest.mark.slow
def test_a_source_that_stays_away_ends_nodes_that_wait_for_each_other(project, web, streamed):
    streamed(30, time_scale=0.1)
    web.held = lambda path, at: path in web.files and web.sent_bytes > 6 * SIZE
    result = project.attempt()
    assert "Nothing has come from" in result.error.message


def test_a_peer_s_damaged_files_are_read_from_the_source(project, web, streamed):
    files = streamed(200, 200_000, cache_limit="12MB")
    of_a = {sorted(files)[n] for rank in (0, 1) for n in files_for(rank, [1] * 200, [1] * 3, 0, 0)}

    def on_b():
        return [p for p in project.scratch.glob("b/*/datasets/*/partial/*/*") if p.stat().st_size]

    def damage():
        wait_for(lambda: len(on_b()) > 40)
        for path in (path for path in on_b() if "/".join(path.parts[-2:]) in of_a):
            path.chmod(0o644)
            with path.open("r+b") as file:
                file.write(b"damage")

    assert project.attempt(paused(project, damage)).error is None
    assert_each_came_once(project, files)
    assert any("going on without b as a peer" in text for text in project.notices)


def test_a_source_that_changes_ends_the_job_with_its_cause(project, web, streamed):
    streamed(200, 40_000, cache_limit="1MB")

    def change():
        web.files = {path: content[::-1] for path, content in web.files.items()}

    result = project.attempt(paused(project, change))
    assert re.search(r"f\d{5}.* while the job was training on it", result.error.message)


def test_a_file_larger_than_the_room_is_refused(project, streamed):
    streamed(3, cache_limit="1MB")
    with pytest.raises(NodestageError, match=r"has a file of .* Raise `cluster.cache_limit`"):
        project.attempt()


@pytest.mark.slow
def test_the_language_model_example_learns_and_resumes_in_mid_file(project):
    example = ROOT / "examples/language-model"
    subprocess.run([sys.executable, example / "prepare.py", project.folder / "corpus"], check=True)
    job = yaml.safe_load((example / "job.yaml").read_text())
    project.dataset(project.folder / "corpus", "text", placement="stream")
    job["train"]["command"] += ["--save-every", "40", "--steps", "80"]
    train = job["train"] | {"code": str(example), "keep_checkpoints": 2}
    project.set(cluster=job["cluster"], train=train, output="out")

    def final():
        result = project.attempt()
        assert not result.error, result.error.message
        return torch.load(next(project.output.glob("checkpoints/*/step-80.pt")))

    unbroken = final()
    assert unbroken["batches"][0]["files"]["done"]
    (last := project.output / "checkpoints" / project.commits()[-1]["id"]).with_suffix(
        ".json"
    ).unlink()
    shutil.rmtree(last)
    next(project.output.glob("records/*.result.json")).unlink()
    resumed = final()
    assert resumed["batches"] == unbroken["batches"]
    # Plain DDP sums the gradients of its first step in another order than later ones.
    torch.testing.assert_close(resumed["model"], unbroken["model"], atol=1e-5, rtol=0)
    log = (project.output / "logs/0002/rank-0.log").read_text()
    assert "step 40" not in log
    assert float(re.search(r"step 80: loss (.*)", log)[1]) < 3.5  # chance is 5.5


def test_an_archive_says_so_and_is_staged_first(project, web, streamed):
    files = streamed(5, 100)
    web.files = {"set.tgz": tar_bytes(files, "gz")}
    project.dataset(f"{web.url}/set.tgz", placement="stream").stage_together()
    assert any("cannot be streamed, as it has to be unpacked" in text for text in project.notices)
    assert project.attempt().error is None
    assert_each_came_once(project, files)
