"""Measures the memory that indexing takes: `python benchmarks/index_memory.py [SAMPLES]`.

The dataset has ImageNet-21k's shape: a folder for each of 21,841 classes. Its files are given to
the readers by a stand-in for the directory listing and for `stat`, as 14 million real ones take
hours to create. With `--list`, a real text file labels them.
"""

import argparse
import contextlib
import os
import resource
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from nodestage.trainer.data.derived import no_progress
from nodestage.trainer.data.local import DatasetFolder, LocalDataset
from nodestage.trainer.data.samples import DataKeys

CLASSES = 21_841
TARGET_BYTES = 2 * 10**9


class Entry:
    """A regular file, as `os.scandir` gives it."""

    __slots__ = ("name",)

    def __init__(self, name):
        self.name = name

    def is_file(self):
        return True


def names(wnid, samples):
    count = samples // CLASSES + (int(wnid[1:]) < samples % CLASSES)
    return (f"{wnid}_{n * 37}.JPEG" for n in range(count))


def measure(root, samples, listed):
    wnids = [f"n{n:08}" for n in range(CLASSES)]
    for wnid in wnids:
        (root / "images" / wnid).mkdir(parents=True)
    if listed:
        with (root / "train.txt").open("w") as file:
            for label, wnid in enumerate(wnids):
                file.writelines(f"{wnid}/{name} {label}\n" for name in names(wnid, samples))
    scandir, stat, image = os.scandir, os.stat, SimpleNamespace(st_size=110_000)

    def listing(path):
        parent, _, wnid = str(path).rstrip("/").rpartition("/")
        if parent.endswith("/images"):
            return contextlib.nullcontext(map(Entry, names(wnid, samples)))
        return scandir(path)

    def status(path, **options):
        return image if type(path) is bytes and path.endswith(b".JPEG") else stat(path, **options)

    with mock.patch("os.scandir", listing), mock.patch("os.stat", status):
        found = LocalDataset(DatasetFolder(root), DataKeys(), [], no_progress, training=True)
    split = found.findings.splits["train"]
    assert (split.count, len(split.labels)) == (samples, min(samples, CLASSES)), split.problem
    return split.layout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=int, nargs="?", default=14_197_122)
    parser.add_argument("--list", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        layout = measure(Path(folder).resolve(), args.samples, args.list)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    print(
        f"{args.samples:,} samples as {layout}: at most {peak / 1e6:,.0f} MB resident "
        f"(target {TARGET_BYTES / 1e6:,.0f}), {time.process_time():.0f} s of CPU"
    )


if __name__ == "__main__":
    main()
