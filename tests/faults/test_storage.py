"""An `output` that fails, and a scratch disk without locks."""

import os
import sys
import time
from dataclasses import replace

import pytest

from nodestage import NodestageError
from nodestage.errors import TransientError
from nodestage.node.checkpoints import undelivered
from nodestage.output.folder import Output
from nodestage.protocol.checkpoints import (
    Commit,
    CommitFile,
    UndeliveredNote,
)
from nodestage.protocol.job import Location
from nodestage.protocol.steps import EvictCache, Stage
from nodestage.system.checksums import crc32_of
from nodestage.system.parallel import within
from nodestage.system.redaction import Scrubber
from support import read_tree, write_tree
from support.lab import QUICK
from support.native import compile_library
from support.records import claim_record, commit_of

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
    until(lambda: list(Path.cwd().parent.glob("outbox/*/.*9.json")))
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


@pytest.mark.parametrize(("first_attempt", "place"), [(1, ""), (2, "earlier/before-0002/")])
def test_a_snapshot_is_kept_until_the_whole_is_committed(tmp_path, first_attempt, place):
    output = Output(Location(str(tmp_path / "out")))
    output.create_claim(2, claim_record(first_attempt))
    held = {n: write_tree(tmp_path / n / "0001-000001", {f"c/{n}": n}) for n in "ab"}
    files = [CommitFile(f"c/{n}", 1, crc32_of(held[n] / "c" / n)) for n in "ab"]
    commit = Commit("0001-000001", "c", files, ["a", "b"], 1, {}, ["c"])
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


@pytest.mark.parametrize("claim", [(1, 5.0), None])
def test_what_a_node_holds_is_never_delivered_to_another_job(tmp_path, claim):
    """`output` was deleted and used again. A note of format 1 has no claim."""
    snapshot = write_tree(tmp_path / "node/0001-000001", {"c": "x"})
    write_tree(tmp_path / "node/.logs-0001", {"rank-0.log": "old"})
    old = replace(commit_of(1, "c"), files=[CommitFile("c", 1, crc32_of(snapshot / "c"))])
    undelivered.write_note(snapshot, UndeliveredNote(old, ["c"], None, claim))
    output = Output(Location(str(tmp_path / "out")))
    output.create_claim(1, claim_record(started_at=time.time() + 1))
    output.commit(commit_of(1, "new"))
    before = read_tree(tmp_path)
    kept = undelivered.deliver(snapshot.parent, output, Scrubber([])).kept
    assert len(kept) == 2 and all("no longer holds" in why for why in kept.values())
    assert read_tree(tmp_path) == before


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
