"""The transfer engine: a far store, refusals, many datasets, and the CPU that a byte costs."""

import contextlib
import functools
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from nodestage.control.network import connect_nodes
from nodestage.output.folder import Output, checkpoint_path
from nodestage.output.restore import Restorer
from nodestage.protocol.checkpoints import CommitFile, Restore
from nodestage.protocol.job import Location
from nodestage.protocol.steps import Stage, StageAll
from nodestage.stores import transfers
from nodestage.stores.workers import run_all
from nodestage.system.checksums import crc32_of
from nodestage.system.files import remove_tree, sync_filesystem
from nodestage.system.parallel import in_parallel
from support import ROOT, write_tree
from support.data import tar_bytes
from support.lab import call
from support.records import commit_of
from support.servers import minio_server

pytestmark = pytest.mark.timeout(3600)

FAR = {"delay_s": 0.1, "bytes_per_s": 2e6}
BLOCK = random.Random(0).randbytes(1 << 20)


@pytest.fixture(scope="module")
def minio():
    """On tmpfs, so that its disk is not what is measured."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, minio_server(Path(folder)) as s3:
        yield s3


@contextlib.contextmanager
def gateway(s3, **settings):
    """Yield the URL of a gateway in a process of its own."""
    program = [sys.executable, ROOT / "tests/support/gateway.py"]
    command = [*program, json.dumps({"upstream": s3.endpoint, **settings})]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def s5cmd(s3, url, folder, script):
    """Return what runs a script in a folder, with `s5cmd` pointed at the URL."""
    env = {**os.environ, **s3.env, "AWS_REGION": "us-east-1", "S3_ENDPOINT_URL": url}
    env.pop("AWS_CA_BUNDLE", None)
    script = f"cd {folder}; {script.replace('s5cmd', 's5cmd --log error')}; sync -f ."
    return lambda: call("bash", "-ceo", "pipefail", script, env=env) and None


def small_files(count, size_bytes):
    return {f"{n % 8}/{n}": BLOCK[n : n + size_bytes] for n in range(count)}


def put_all(s3, prefix, files):
    in_parallel(lambda path: s3.store.put(f"{prefix}/{path}", files[path]), files, 4)


SOURCES = {  # each with s5cmd's command, for COUNT connections
    "tar": (
        lambda: {"x.tar": tar_bytes({f"{n}": BLOCK for n in range(512)})},
        "s5cmd cat -c COUNT -p 2 s3://bucket/tar/x.tar | tar -x",
    ),
    "large": (
        lambda: {f"{n}": BLOCK * 128 for n in range(4)},
        "s5cmd cp -c $((COUNT / 4)) -p 2 's3://bucket/large/*' .",
    ),
    "small": (
        lambda: small_files(4000, 20_000),
        "s5cmd --numworkers COUNT cp 's3://bucket/small/*' .",
    ),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_far_store(project, figures, minio, kind):
    make_files, command = SOURCES[kind]
    put_all(minio, kind, make_files())
    target, digests = project.folder / "copy", set()

    def ours(url):
        source = f"s3://bucket/{kind}" + "/x.tar" * (kind == "tar")
        copy = project.dataset(
            source, storage_options=minio.options | {"endpoint_url": url}
        ).stage()
        digests.add(copy.digest)
        return copy.seconds

    def clear():
        remove_tree(project.scratch), remove_tree(target), target.mkdir()

    with gateway(minio, **FAR) as url, gateway(minio, **FAR, refuse_every=20) as refusing:
        runners = {"nodestage": lambda: ours(url), "refused": lambda: ours(refusing)}
        for count in ("64", "256"):
            runners[f"s5cmd {count}"] = s5cmd(minio, url, target, command.replace("COUNT", count))
        figures.race(runners, clear)
    assert len(digests) == 1


def upload_and_restore(url, options, source, target):
    """As an agent's uploader and restorer do it. Run in a new process, which has learnt nothing."""
    paths = sorted(str(p.relative_to(source)) for p in Path(source).rglob("*") if p.is_file())
    commit, folder = commit_of(1, "c"), Path(source)
    commit.files[:] = [
        CommitFile(p, (folder / p).stat().st_size, crc32_of(folder / p)) for p in paths
    ]
    output = Output(Location(url, options))
    output.attempts()  # an attempt has read `output` before it does either
    began, store = time.perf_counter(), output.store
    if target:
        restored = Restorer(output, Path(target), threading.Event()).checkpoints(Restore(commit))
        assert not restored.damaged_url
        sync_filesystem(Path(target))
    else:
        upload = functools.partial(transfers.upload, store)
        jobs = [functools.partial(upload, checkpoint_path(commit.id, p), folder / p) for p in paths]
        run_all(store.concurrency, jobs)
    return time.perf_counter() - began


@pytest.mark.parametrize("kind", ["large", "small"])
@pytest.mark.parametrize("way", ["upload", "restore"])
def test_far_checkpoint(tmp_path, figures, minio, way, kind):
    files = {"big": BLOCK * 512} if kind == "large" else small_files(5000, 20_000)
    source, target = write_tree(tmp_path / "source/c", files).parent, tmp_path / "copy"
    prefix = f"out-{kind}/checkpoints/0001-000001"
    put_all(minio, f"{prefix}/c", files) if way == "restore" else None

    def ours(url):
        options = minio.options | {"endpoint_url": url}
        given = [f"s3://bucket/out-{kind}", options, str(source), way == "restore" and str(target)]
        env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        return float(call(sys.executable, __file__, json.dumps(given), env=env))

    stored = f"s3://bucket/{prefix}/"
    paths = f"{source}/ {stored}" if way == "upload" else f"'{stored}*' ."
    part_mib = 5 if way == "upload" else 2
    with gateway(minio, **FAR) as url, gateway(minio, **FAR, refuse_every=20) as refusing:
        runners = {"nodestage": lambda: ours(url), "refused": lambda: ours(refusing)}
        for count in (64, 256):
            command = f"s5cmd --numworkers {count} cp -c {count} -p {part_mib} {paths}"
            runners[f"s5cmd {count}"] = s5cmd(minio, url, target, command)
        figures.race(runners, lambda: (remove_tree(target), target.mkdir()))
    assert len(minio.keys(prefix)) == len(files)


def test_twenty_datasets(project, figures, minio):
    put_all(
        minio,
        "sets",
        {f"{n}/{p}": data for n in range(20) for p, data in small_files(50, 20_000).items()},
    )

    def stage(sources):
        project.job["datasets"] = {}
        for number, source in enumerate(sources):
            project.dataset(source, f"d{number}", storage_options=minio.options)
        with project.agents() as agents:
            began = time.perf_counter()
            assert sum(copy.files for copy in agents.ask("a", StageAll()).values()) == 1000
            return time.perf_counter() - began

    twenty = [f"s3://bucket/sets/{n}" for n in range(20)]
    runners = {"twenty": lambda: stage(twenty), "one": lambda: stage(["s3://bucket/sets"])}
    figures.race(runners, lambda: remove_tree(project.scratch))


# One link of a chain: it takes bytes from a file or a socket, and passes them on if it is not last.
BARE_LINK = """
import socket, sys, time, zlib
source, target, following = sys.argv[1:]
is_socket = source.isdigit()
take = socket.socket(fileno=int(source)).recv_into if is_socket else open(source, "rb", 0).readinto
send = socket.socket(fileno=int(following)).sendall if following else None
buffer, checksum, began = memoryview(bytearray(1 << 20)), 0, time.process_time()
with open(target, "wb", 0) as file:
    while count := take(buffer):
        checksum = zlib.crc32(buffer[:count], checksum)
        file.write(buffer[:count])
        send and send(buffer[:count])
print(time.process_time() - began)
"""


def test_cpu_through_three_nodes(project, figures):
    size_gb = (1 << 30) / 1e9

    def connected():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return socket.create_connection(server.getsockname()), server.accept()[0]

    def touch_memory():
        """A VM's host takes free memory back within seconds, and then its first use is dear."""
        call("dd", "if=/dev/zero", f"of={folder}/touched", "bs=1M", "count=3500")
        (folder / "touched").unlink()

    def bare():
        touch_memory()
        ends = [*connected(), *connected()]
        fds = [str(end.fileno()) for end in ends]
        wiring = [(folder / "source/big", fds[0]), (fds[1], fds[2]), (fds[3], "")]
        links = [
            subprocess.Popen(
                [sys.executable, "-c", BARE_LINK, source, folder / f"copies/{n}", following],
                pass_fds=[int(fd) for fd in (source, following) if fd in fds],
                stdout=subprocess.PIPE,
            )
            for n, (source, following) in enumerate(wiring)
        ]
        for end in ends:
            end.close()
        return sum(float(link.communicate()[0]) for link in links) / size_gb

    def cpu_s():
        stats = (Path(f"/proc/{pid}/stat").read_text().split() for pid in project.processes())
        return sum(int(each[13]) + int(each[14]) for each in stats) / os.sysconf("SC_CLK_TCK")

    def ours():
        with project.agents() as agents:
            connect_nodes(agents)
            touch_memory()
            before, copies = cpu_s(), agents.ask_all(lambda _: Stage("data"))
            assert {copy.bytes for copy in copies} == {1 << 30}
            figures.note("seconds", max(copy.seconds for copy in copies))
            return (cpu_s() - before) / size_gb

    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        folder = Path(name)
        project.dataset(write_tree(folder / "source", {"big": BLOCK * 1024}))
        project.set(cluster={"nodes": "a,b,c", "scratch": str(folder / "copies")})

        def clear():
            remove_tree(folder / "copies"), (folder / "copies").mkdir()

        figures.race({"nodestage": ours, "bare chain": bare}, clear)
        clear()


if __name__ == "__main__":
    print(upload_and_restore(*json.loads(sys.argv[1])))
