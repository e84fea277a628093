"""An `output` that fails, and a scratch disk without locks."""

import os
import sys
import time

import pytest

from nodestage import NodestageError
from nodestage.errors import TransientError
from nodestage.node.checkpoints import undelivered
from nodestage.node.checkpoints.queue import CheckpointQueue
from nodestage.output.folder import Output, crc32_of
from nodestage.protocol.checkpoints import (
    Commit,
    CommitFile,
    Snapshot,
    SnapshotStatus,
    UndeliveredNote,
)
from nodestage.protocol.job import Location
from nodestage.protocol.steps import EvictCache, Stage
from nodestage.system.parallel import within
from nodestage.system.redaction import Scrubber
from support import read_tree, write_tree
from support.lab import QUICK
from support.native import compile_library
from support.records import candidate, claim_record

# A file in the folder's place makes every write there fail.
OUTAGE = """
    def save(step):
        (checkpoints / f"step-{step}").mkdir()
        (checkpoints / f"step-{step}" / node).write_text(str(step))
    if resume:
        (notes / f"{node}-resumed").write_text(" ".join(sorted(os.listdir(resume))) + resume[-2:])
        sys.exit()
    save(1)
    until(lambda: output.is_file() or list(output.glob("checkpoints/*.json")))
    if node == "a":
        output.rename(output.with_name("away"))
        output.write_text("down")
    until(output.is_file)
    print("saving with no output")
    for step in range(2, 10):
        save(step)
        time.sleep(0.05)
    until(lambda: list(checkpoints.parent.glob("outbox/*/.*9.json")))
"""


@pytest.mark.usefixtures("api")
@pytest.mark.parametrize("by", ["sweep", pytest.param("run", marks=pytest.mark.services)])
def test_the_backlog_is_bounded_and_the_newest_is_delivered_later(project, by):
    from nodestage.flows import sweep

    project.set(cluster={"nodes": "a:1,b:1", **QUICK})
    project.script(OUTAGE)
    with pytest.raises(NodestageError, match=r"could not be saved.*are kept in"):
        project.train()
    kept = [path.name for path in project.scratch.glob("b/*/undelivered/*/*/step-*")]
    assert "step-9" in kept and len(kept) <= 3
    project.output.unlink()
    project.output.with_name("away").rename(project.output)
    if by == "sweep":
        assert sweep(str(project.file))["delivered"][-1].endswith("/step-9")
    else:
        project.train()
        assert set(read_tree(project.notes).values()) == {b"a b-9"}
    stored = read_tree(project.output)
    assert [stored[f"checkpoints/0001-000009/step-9/{node}"] for node in "ab"] == [b"9"] * 2
    assert project.commits()[-1]["name"] == "step-9"
    assert stored["logs/0001/rank-1.log"] == b"saving with no output\n"
    assert not list(project.scratch.glob("*/*/undelivered/*/*")) and project.leftovers() == []


def test_what_is_deferred_is_uploaded_after_the_newest_if_the_script_still_has_it():
    queue = CheckpointQueue(1, 1, None)
    candidates = {f"c-{step}": candidate(9, written_ns=step) for step in range(1, 8)}
    queue.consider({"a": candidates}, exited=False)
    assert queue.hold_only_the_newest() == ["c-1", "c-2", "c-3", "c-4", "c-5"]
    del candidates["c-2"]
    queue.consider({"a": candidates}, exited=False)

    def snapshots(status):
        return {"a": {each.id: Snapshot(status) for each in queue.pending}}

    sent = []
    while queue.not_uploaded:
        queue.advance(snapshots(SnapshotStatus.TAKEN), behind=True)
        if checkpoint := queue.uploaded(snapshots(SnapshotStatus.UPLOADED)):
            sent.append(checkpoint.name)
            queue.done(checkpoint)
    assert sent == ["c-7", "c-6", "c-5", "c-4", "c-3", "c-1"]


@pytest.mark.parametrize(("first_attempt", "place"), [(1, ""), (2, "earlier/before-0002/")])
def test_a_snapshot_is_kept_until_the_whole_is_committed(tmp_path, first_attempt, place):
    output = Output(Location(str(tmp_path / "out")))
    output.create_claim(2, claim_record(first_attempt))
    held = {n: write_tree(tmp_path / n / "0001-000001", {f"c/{n}": n}) for n in "ab"}
    files = [CommitFile(f"c/{n}", 1, crc32_of(held[n] / "c" / n)) for n in "ab"]
    commit = Commit("0001-000001", "c", files, ["a", "b"], 1, {})
    for node, snapshot in held.items():
        undelivered.write_note(snapshot, UndeliveredNote(commit, [f"c/{node}"], None))

    def deliver(node):
        return undelivered.deliver(tmp_path / node, output, Scrubber([]))

    assert "until each of a, b" in deliver("a").kept[str(held["a"])]
    write_tree(held["b"], {"c/b": "x"})
    assert "damaged on this disk" in deliver("b").kept[str(held["b"])]
    assert not list(tmp_path.glob("out/**/0001-000001.json"))
    write_tree(held["b"], {"c/b": "b"})
    url = f"{tmp_path}/out/{place}checkpoints/0001-000001/c"
    assert [deliver(node).delivered for node in "ba"] == [[url]] * 2
    assert read_tree(url) == {"a": b"a", "b": b"b"} and read_tree(tmp_path / "a") == {}


def test_a_call_that_never_returns_is_given_up():
    with pytest.raises(TransientError, match="/mnt/out has not answered"):
        within(0.05, lambda: time.sleep(5), "/mnt/out")


def test_a_file_system_without_flock_is_refused_unless_allowed(project):
    """The agents' flock fails as it does on Lustre mounted with `noflock`."""
    source = "#include <errno.h>\nint flock(int fd, int how) { errno = ENOSYS; return -1; }"
    shim = compile_library(project.folder / "shim.so", source)
    python = project.folder / "python"
    python.write_text(f'#!/bin/sh\nLD_PRELOAD={shim} exec {sys.executable} "$@"')
    python.chmod(0o755)
    project.dataset(write_tree(project.folder / "source", {"f": "1"}))
    project.set(cluster={"python": "./python", "allow_filesystems": []})
    with pytest.raises(NodestageError, match=r"(without flock|own layer).*allow_filesystems: \["):
        project.stage()
    with project.set(cluster={"allow_filesystems": "any"}).agents() as agents:
        path = agents.ask("a", Stage("data")).path
        assert len(project.step(EvictCache(None)).in_use) == 1
    assert len(project.step(EvictCache(None)).evicted) == 1
    assert f"/on-{os.uname().nodename}/" in path and not os.path.exists(path)
