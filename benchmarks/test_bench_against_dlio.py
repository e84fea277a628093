"""`nodestage bench` beside DLIO 2.0.0, on even hosts whose disks have a known speed.

DLIO goes in a virtual environment of its own, at DLIO_VENV, which borrows this one's torch.
"""

import json
import os
import subprocess
import sys
import sysconfig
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
"""

# Workload, ranks a host, step time, steps, and each host's speed as a share of what it needs.
# The steps are longer than an H100's, so that two cores can keep up with DLIO's decoding.
CASES = {
    "cosmoflow_fed": ("cosmoflow", 2, 0.1, 200, (2.0, 2.0)),
    "cosmoflow_starved": ("cosmoflow", 2, 0.1, 200, (0.75, 0.75)),
    "cosmoflow_one_slow_host": ("cosmoflow", 2, 0.1, 200, (2.0, 0.5)),
    "resnet50_starved": ("resnet50", 1, 0.5, 50, (0.6, 0.6)),
    "unet3d_starved": ("unet3d", 1, 3.0, 10, (0.6, 0.6)),
}


@pytest.fixture(scope="module")
def dlio():
    venv = Path(os.environ.get("DLIO_VENV", "/var/tmp/nodestage-dlio"))
    if not (venv / "bin/dlio_benchmark").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        (site,) = venv.glob("lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        install = [venv / "bin/pip", "install", "-q"]
        needed = ["tensorflow-cpu", "h5py", "omegaconf", "pandas", "psutil", "hydra-core"]
        subprocess.run([*install, *needed], check=True)
        subprocess.run(
            [*install, "--no-deps", "dlio-benchmark==2.0.0", "pydftracer==1.0.5"], check=True
        )
    return venv / "bin/dlio_benchmark"


def dlio_utilisation(dlio, folder, case, slowed):
    workload, ranks, step_s, steps, _ = case
    shape = WORKLOADS[workload]

    def command(data, files, *settings):
        settings += (f"dataset.data_folder={data}", f"dataset.num_files_train={files}")
        settings += ("dataset.record_length_stdev=0", f"output.folder={folder}/results")
        return [dlio, f"workload={workload}_h100", *(f"++workload.{each}" for each in settings)]

    make = command(folder / "one", 1, "workflow.generate_data=True", "workflow.train=False")
    subprocess.run(make, cwd=folder, check=True)
    (one,) = (folder / "one/train").iterdir()
    files = -(-2 * ranks * steps * shape.batch // shape.samples_per_file)
    settings = ["train.epochs=1", f"train.computation_time={step_s}", "workflow.checkpoint=False"]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    for host in "ab":
        (train := folder / f"disks/{host}/dlio/train").mkdir(parents=True)
        train.with_name("valid").mkdir()
        for number in range(files):
            os.link(one, train / f"img_{number:04d}_of_{files}{one.suffix}")
        rank = command(train.parent, files, *settings, "reader.read_threads=1")
        mpirun += [*([":"] if host == "b" else []), "-np", str(ranks), *rank]
    subprocess.run(mpirun, cwd=folder, env=slowed, check=True)
    summary = json.loads((folder / "results/summary.json").read_text())
    return summary["metric"]["train_au_mean_percentage"] / 100


@pytest.mark.parametrize("name", CASES)
def test_bench_beside_dlio(name, dlio, project, figures):
    workload, ranks, step_s, steps, speeds = CASES[name]
    shape, folder = WORKLOADS[workload], project.folder
    compile_ = ["gcc", "-shared", "-fPIC", "-O2", "-x", "c", "-", "-o", folder / "slow.so"]
    subprocess.run(compile_, input=SLOW_DISKS.encode(), check=True)
    (folder / "queues").write_bytes(bytes(4096))
    needed = ranks * shape.batch * shape.sample_bytes / step_s
    slowed = {
        **os.environ,
        **{f"DISK_RATE_{h}": str(needed * share) for h, share in zip("ab", speeds, strict=True)},
        "DISK_QUEUES": str(folder / "queues"),
        "LD_PRELOAD": str(folder / "slow.so"),
    }
    expected = min(*speeds, 1)
    project.set(cluster={"nodes": f"a:{ranks},b:{ranks}", "scratch": "disks"})
    flags = [f"--workload={workload}", f"--step-time={step_s}", "--read-threads=1", "--size=50MB"]
    flags += [f"--duration={steps * step_s / expected}", "--checkpoint-size=0"]
    code, result = project.cli("bench", "job.yaml", *flags, env=slowed)
    assert code == 0, result
    figures.note("arithmetic", expected)
    figures.note("nodestage", result["workloads"][0]["utilisation"])
    figures.note("dlio", dlio_utilisation(dlio, folder, CASES[name], slowed))
