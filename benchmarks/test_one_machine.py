"""Staging beside the native tools. Every run starts from nothing and ends with its data synced."""

import functools
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodestage.protocol.steps import Stage
from nodestage.system.files import remove_tree
from support.lab import call

pytestmark = pytest.mark.timeout(3600)

SLOW_OPEN = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>
static void wait_for(const char *path) { if (strstr(path, "/slow-source/")) usleep(5000); }
#define WRAP(name) int name(const char *path, int flags, int mode) { wait_for(path); \\
    return ((int (*)(const char *, int, int))dlsym(RTLD_NEXT, #name))(path, flags, mode); }
WRAP(open) WRAP(open64)
"""


def make_files(folder, count, size):
    rng = random.Random(0)
    for n in range(count):
        if n % 1000 == 0:
            (folder / f"n{n // 1000:08d}").mkdir(parents=True)
        with open(f"{folder}/n{n // 1000:08d}/n{n // 1000:08d}_{n}.JPEG", "wb") as file:
            file.write(rng.randbytes(size))
    return folder


def warm(source):
    """A VM's host may have taken the page cache back."""
    call("sh", "-c", 'tar -c "$0" 2>/dev/null | cat >/dev/null', source)


class Bench:
    def __init__(self, project):
        self.project = project
        self.target = project.folder / "copy"

    def clear(self):
        remove_tree(self.project.scratch)
        remove_tree(self.target)
        self.target.mkdir()

    def clear_and_warm(self, source):
        return lambda: (self.clear(), warm(source))

    def ours(self):
        with self.project.agents() as agents:
            began = time.perf_counter()
            self.report = agents.ask("a", Stage("data"))
            self.wall_s = time.perf_counter() - began
            (pid,) = [pid for pid, argv in self.project.processes().items() if "agent" in argv]
            peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
            self.peak_mb = int(peak[1]) * 1024 / 1e6
        return self.report.seconds or 0.001

    def tool(self, *command, **options):
        def run():
            call(*command, **options)
            call("sync", "-f", self.target)

        return run


@pytest.fixture
def bench(project):
    yield Bench(project)
    remove_tree(project.folder)


def test_small_objects_from_s3(bench, figures, s3):
    rng = random.Random(0)
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda n: s3.store.put(f"set/{n % 8}/{n}", rng.randbytes(110_000)), range(8000)
            )
        )
    bench.project.dataset("s3://bucket/set", storage_options=s3.options)
    env = {**os.environ, **s3.env, "AWS_REGION": "us-east-1"}
    env.pop("AWS_CA_BUNDLE", None)
    s5cmd = ["s5cmd", "--endpoint-url", s3.endpoint, "--log", "error", "cp", "s3://bucket/set/*"]
    remote = f':s3,provider=Other,env_auth,endpoint="{s3.endpoint}":bucket/set'
    rclone = [
        "rclone",
        "copy",
        "--transfers=32",
        "--use-server-modtime",
        "--s3-no-head-object",
        remote,
    ]
    runners = {
        "nodestage": bench.ours,
        "s5cmd": bench.tool(*s5cmd, f"{bench.target}/", env=env),
        "rclone": bench.tool(*rclone, bench.target, env=env),
    }
    figures.race(runners, bench.clear)
    assert bench.report.files == len(list(bench.target.glob("*/*"))) == 8000


def test_small_files(bench, figures):
    source = make_files(bench.project.folder / "source", 50_000, 2048)
    bench.project.dataset(source)
    runners = {
        "nodestage": bench.ours,
        "cp -r": bench.tool("cp", "-r", source, bench.target),
        "rclone": bench.tool("rclone", "copy", "--transfers=8", source, bench.target),
    }
    figures.race(runners, bench.clear_and_warm(source))
    assert bench.report.files == 50_000


def test_a_tar_of_small_files(bench, figures):
    source, packed = (
        make_files(bench.project.folder / "source", 50_000, 2048),
        bench.project.folder / "x.tar",
    )
    call("tar", "-C", source, "-cf", packed, ".")
    bench.project.dataset(packed)
    untar = bench.tool("tar", "-C", bench.target, "--no-same-owner", "-xf", packed)
    figures.race({"nodestage": bench.ours, "tar -x": untar}, bench.clear_and_warm(packed))
    assert bench.report.files == 50_000


def test_large_files(bench, figures):
    """The same 2 GiB as files of two sizes, so that as many readers are busy with both."""
    source, block = bench.project.folder / "source", random.Random(0).randbytes(64 << 20)
    bench.project.dataset(source)
    for name, blocks in (("64 MiB", 1), ("1 GiB", 16)):
        remove_tree(source)
        source.mkdir()
        for n in range(32 // blocks):
            with (source / str(n)).open("wb") as file:
                file.writelines([block] * blocks)
        bench.clear()
        bench.ours()
        figures.note(f"MB with files of {name}", bench.peak_mb)
    runners = {"nodestage": bench.ours, "cp": bench.tool("cp", "-r", source, bench.target)}
    figures.race(runners, bench.clear_and_warm(source))
    assert bench.report.bytes == 2 << 30


def test_five_ms_per_open(bench, figures, monkeypatch):
    source = make_files(bench.project.folder / "slow-source", 20_000, 2048)
    library = bench.project.folder / "slow.so"
    call("cc", "-shared", "-fPIC", "-o", library, "-xc", "-", input=SLOW_OPEN)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    bench.project.dataset(source)
    figures.race({"nodestage": bench.ours}, bench.clear)
    figures.race({"cp -r": bench.tool("cp", "-r", source, bench.target)}, bench.clear, repeats=1)
    assert figures.found["cp -r"][0] > 20_000 * 0.005, "the delay did not reach cp"


def test_warm_and_changed(bench, figures):
    source = make_files(bench.project.folder / "source", 20_000, 2048)
    bench.project.dataset(source).stage()
    figures.note("warm bytes", bench.project.stage().origin_bytes)
    for file in sorted(source.glob("*/*"))[::100]:
        file.write_bytes(os.urandom(2048))
    report = bench.project.stage()
    figures.note("share read after 1% changed", report.origin_bytes / report.bytes)


def test_millions_of_files(bench, figures):
    for count in (1000, 128_000, 1_280_000):
        source = make_files(bench.project.folder / str(count), count, 64)
        bench.project.dataset(source, immutable=True)
        figures.race({f"cold {count}": bench.ours}, functools.partial(warm, source), repeats=1)
        figures.note(f"MB {count}", bench.peak_mb)
        assert bench.report.files == count
        for _ in range(7):
            bench.ours()
            figures.note(f"warm {count}", bench.wall_s)
        assert bench.report.origin_bytes == 0


def test_64_local_nodes(project, figures, web):
    rng = random.Random(0)
    web.files.update({f"set/{n}": rng.randbytes(110_000) for n in range(300)})
    reports = project.set(cluster={"nodes": 64}).dataset(f"{web.url}/set/").stage_together()
    assert len({report.digest for report in reports}) == 1
    figures.note("copies", web.sent_bytes / reports[0].bytes)
    figures.note("seconds", max(report.seconds for report in reports))
