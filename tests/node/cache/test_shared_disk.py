"""What many runs, and a source that changes, do to one node's disk."""

import os
import subprocess
import sys

import pytest

from nodestage.errors import SourceChanged
from nodestage.node.transfer.origin import OriginReader
from nodestage.protocol.steps import ListCache
from support import ROOT, read_tree, write_tree
from support.data import random_files, tar_bytes
from support.inline import stage_inline, step_inline

# Every other run is killed within one of its writes, renames or locks, later each time.
TWENTY_RUNS = """
import fcntl, itertools, os, sys, types
from pathlib import Path
from nodestage.clusters.bundle import build_bundle
from nodestage.node.cache.scratch import Scratch
from support.inline import stage_inline
folder = Path(sys.argv[1])
build_bundle()
for run in range(20):
    if pid := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        continue
    files, lease = Scratch(f"{folder}/scratch/a").open_run([f"twenty-{run}"])
    (files / "checkpoint").write_bytes(bytes(100_000))
    calls = itertools.count()
    def fatal(call):
        def wrapped(*args):
            value = call(*args)
            return os.kill(os.getpid(), 9) if next(calls) == 2 * run else value
        return wrapped
    if run % 2:
        os.write, os.rename, fcntl.flock = map(fatal, (os.write, os.rename, fcntl.flock))
    project = types.SimpleNamespace(file=folder / "job.yaml", notes=folder)
    stage_inline(project, f"d{2 if run % 2 else run // 2 % 2}")
    os._exit(0)
"""


def test_after_twenty_runs_of_which_some_are_killed_only_the_cache_is_left(project):
    sets = [random_files(60, 8192, seed) for seed in range(3)]
    for number, files in enumerate(sets):
        write_tree(project.folder, {f"{number}.tar": tar_bytes(files)})
        project.dataset(f"{number}.tar", f"d{number}")
    project.set(cluster={"cache_limit": "1.2MB"})
    command = [sys.executable, "-c", TWENTY_RUNS, project.folder]
    codes = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(ROOT / "tests")})
    assert codes.split() == [b"0", b"-9"] * 10
    for number, files in enumerate(sets):
        assert read_tree(stage_inline(project, f"d{number}").path) == files
    cached = sum(entry.bytes for entry in step_inline(project, ListCache()).entries)
    assert cached == 2 * 60 * 8192
    assert sum(map(len, read_tree(project.scratch).values())) < cached + 20_000


@pytest.mark.parametrize("name", ["x.bin", "x.tar"])
def test_a_path_that_is_rewritten_during_the_copy_is_not_published(project, monkeypatch, name):
    old, new = (tar_bytes(random_files(3, 1 << 20, seed)) for seed in (1, 2))
    source, read = write_tree(project.folder, {name: old}) / name, OriginReader.read

    def read_and_rewrite(*arguments):
        for chunk in read(*arguments):
            yield chunk
            source.write_bytes(new)

    monkeypatch.setattr(OriginReader, "read", read_and_rewrite)
    with pytest.raises(SourceChanged, match=f"{name} changed while"):
        stage_inline(project.dataset(source))
    assert not list(project.scratch.rglob("data"))
