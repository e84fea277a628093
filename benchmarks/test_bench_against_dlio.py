"""`nodestage bench` beside DLIO, on hosts of 5 and 4 ranks whose disks have a known speed.

DLIO goes in a virtual environment of its own, at DLIO_VENV, which borrows this one's torch.
It is installed from DLIO_SOURCE, which may be a local checkout.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from nodestage.control.bench.workloads import WORKLOADS

pytestmark = pytest.mark.timeout(3600)

# Every process that reads under scratch/HOST/ queues for that host's bytes a second.
SLOW_DISKS = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
static long *free_at;
__attribute__((constructor)) static void share(void) {
    int fd = open(getenv("DISK_QUEUES"), O_RDWR);
    free_at = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
}
static long paced(int fd, long size) {
    char link[32], path[4096] = "", *at, name[] = "DISK_RATE_?";
    sprintf(link, "/proc/self/fd/%d", fd);
    if (size < 1 || readlink(link, path, 4095) < 0 || !(at = strstr(path, "/disks/"))) return size;
    name[10] = at[7];
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    long idle = t.tv_sec * 1000000000 + t.tv_nsec - 20000000, *queue = free_at + at[7];
    long was = *queue, due;
    do due = (was > idle ? was : idle) + size * 1e9 / atof(getenv(name));
    while (!__atomic_compare_exchange_n(queue, &was, due, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    t = (struct timespec){due / 1000000000, due % 1000000000};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &t, 0);
    return size;
}
#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))
ssize_t read(int f, void *b, size_t n) { return paced(f, REAL(read)(f, b, n)); }
ssize_t pread(int f, void *b, size_t n, off_t o) { return paced(f, REAL(pread)(f, b, n, o)); }
ssize_t pread64(int f, void *b, size_t n, off_t o) { return paced(f, REAL(pread64)(f, b, n, o)); }
// Ranks that spin in MPI's barrier would take the cores from those that read.
int sched_yield(void) { return usleep(1000); }
"""

# 2.0.0 hangs on uneven hosts, and the commit after this one trims resnet50's files to none.
COMMIT = "8b280cb3562e2c3e250d406d1f4ce1680aa9b88d"
SOURCE = f"git+https://github.com/argonne-lcf/dlio_benchmark@{COMMIT}"

RANKS = {"a": 5, "b": 4}
# Step time and steps. The steps are longer than an H100's, so that two cores keep up with DLIO.
PACE = {"cosmoflow": (0.2, 100), "resnet50": (1.5, 25), "unet3d": (20.0, 4)}
# How many ranks each host's disk can feed.
DISKS = {"fed": (10, 10), "starved": (3, 3)}


@pytest.fixture(scope="module")
def dlio():
    venv = Path(os.environ.get("DLIO_VENV", "/var/tmp/nodestage-dlio"))
    if not (venv / "bin/dlio_benchmark").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        (packages,) = venv.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(str(Path(find_spec("torch").origin).parents[1]))
        install = [venv / "bin/pip", "install", "-q"]
        needed = ["tensorflow-cpu", "h5py", "pandas", "psutil", "hydra-core", "pydftracer"]
        subprocess.run([*install, *needed], check=True)
        subprocess.run([*install, "--no-deps", os.environ.get("DLIO_SOURCE", SOURCE)], check=True)
    return str(venv / "bin/dlio_benchmark")


def dlio_utilisation(dlio, project, workload, slowed):
    """Run DLIO as a user would, under `launcher: mpi`. Each host's files are links to one."""
    shape, folder, (step_s, steps) = WORKLOADS[workload], project.folder, PACE[workload]

    def command(files, *settings):
        settings += (f"dataset.num_files_train={files}", "dataset.record_length_bytes_stdev=0")
        settings += (f"output.folder={folder}/results", "workflow.checkpoint=False")
        return [dlio, f"workload={workload}_h100", *(f"++workload.{each}" for each in settings)]

    make = ["dataset.data_folder=one", "workflow.generate_data=True", "workflow.train=False"]
    subprocess.run(command(1, *make), cwd=folder, check=True)
    (one,) = (folder / "one/train").iterdir()
    files = sum(RANKS.values()) * -(-steps * shape.batch // shape.samples_per_file)
    for index, host in enumerate(RANKS):
        (train := folder / f"disks/{host}/dlio/train").mkdir(parents=True)
        train.with_name("valid").mkdir()
        (folder / f"node-{index}").symlink_to(train.parent)
        for number in range(files):
            os.link(one, train / f"img_{number:04d}_of_{files}{one.suffix}")
    rank = command(
        files, "train.epochs=1", f"train.computation_time={step_s}", "reader.read_threads=1"
    )
    on_its_disk = f'exec "$@" ++workload.dataset.data_folder={folder}/node-$NODE_RANK'
    project.set(
        train={
            "launcher": "mpi",
            "device": "cpu",
            "command": ["sh", "-c", on_its_disk, "sh", *rank],
            "env": {**slowed, "OMPI_MCA_mpi_yield_when_idle": "1"},
            "restarts": 0,
        },
        output="out",
    )
    (run := project.start("run", "job.yaml")).communicate()  # it may outlast `finish`'s patience
    code, result = project.finish(run)
    assert code == 0, result
    summary = json.loads((folder / "results/summary.json").read_text())
    assert (summary["num_hosts"], summary["num_accelerators"]) == (2, 9)
    return summary["metric"]["train_au_mean_percentage"] / 100


@pytest.mark.parametrize("disks", DISKS)
@pytest.mark.parametrize("workload", PACE)
def test_bench_beside_dlio(workload, disks, dlio, project, api, figures):
    shape, folder, (step_s, steps) = WORKLOADS[workload], project.folder, PACE[workload]
    compile_ = ["gcc", "-shared", "-fPIC", "-O2", "-x", "c", "-", "-o", folder / "slow.so"]
    subprocess.run(compile_, input=SLOW_DISKS.encode(), check=True)
    (folder / "queues").write_bytes(bytes(4096))
    feeds = dict(zip(RANKS, DISKS[disks], strict=True))
    rank_bytes_per_s = shape.batch * shape.sample_bytes / step_s
    slowed = {
        **{f"DISK_RATE_{host}": str(feeds[host] * rank_bytes_per_s) for host in RANKS},
        "DISK_QUEUES": str(folder / "queues"),
        "LD_PRELOAD": str(folder / "slow.so"),
    }
    expected = min(1, *(feeds[host] / RANKS[host] for host in RANKS))
    nodes = ",".join(f"{host}:{ranks}" for host, ranks in RANKS.items())
    project.set(cluster={"nodes": nodes, "scratch": "disks"})
    flags = [f"--workload={workload}", f"--step-time={step_s}", "--read-threads=1", "--size=50MB"]
    flags += [f"--duration={steps * step_s / expected}", "--checkpoint-size=0"]
    code, result = project.cli("bench", "job.yaml", *flags, env=os.environ | slowed)
    assert code == 0, result
    figures.note("arithmetic", expected)
    figures.note("nodestage", result["workloads"][0]["utilisation"])
    figures.note("dlio", dlio_utilisation(dlio, project, workload, slowed))
