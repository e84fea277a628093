"""Restarts in place, replicas, and restores from the nearest copy, with real agents."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from chaos.gate import Gate
from hypothesis import given
from hypothesis import strategies as st

from nodestage.errors import NodestageError
from nodestage.node.checkpoints.scanner import stamp_of
from nodestage.node.checkpoints.snapshots import Snapshotter
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.checkpoints import CommitFile, SnapshotPlan, Writer
from nodestage.protocol.copies import nodes_to_have, partners_of
from nodestage.protocol.job import Node
from nodestage.protocol.steps import EvictCache, ListCache
from nodestage.system.files import remove_tree
from support import sharded, wait_for

RARELY = {"upload_every": "1h"}
SHARD_BYTES = 32 * 140_000  # more than a file that all nodes get


def begin(project, nodes, repeats=10, **keys):
    project.set(cluster={"nodes": nodes}).script(sharded.LOCAL, str(repeats), **keys)
    return project.start("run", "job.yaml")


def wait_on_nodes(project, step, copies=1):
    def found():
        listed = project.cli("status", "job.yaml")[1]["on_nodes"]
        return {each["name"]: each["copies"] for each in listed} == {f"step-{step}": copies}

    project.wait_for_note(f"at-{step}-0")
    wait_for(found, 120, project.started[0].log.read_text)


def kill_rank(project, rank=0):
    for pid, argv in project.processes().items():
        if argv[1:2] == ["run.py"]:
            with open(f"/proc/{pid}/environ", "rb") as file:
                if b"\0RANK=%d\0" % rank in file.read():
                    return os.kill(pid, signal.SIGKILL)
    raise AssertionError("no such rank")


def assert_unbroken(project, ranks):
    last = project.output / "checkpoints" / project.commits()[-1]["id"] / f"step-{sharded.STEPS}"
    found = [(last / f"rank-{rank}").read_bytes()[:32] for rank in range(ranks)]
    assert found == [sharded.unbroken_state(rank) for rank in range(ranks)]


def restores(result, key):
    return [node["restore"][key] for node in result["nodes"]]


def test_crashes_restart_in_place_from_what_was_never_uploaded(project, api):
    run = begin(project, "a:2,b:1", restarts=2, checkpoint_replicas=2, **RARELY)
    wait_on_nodes(project, 2, copies=2)
    agents = {pid for pid, argv in project.processes().items() if "agent" in argv}
    (listed,) = project.cli("checkpoints", "job.yaml")[1]["checkpoints"]
    assert "survives the loss of any one node" in listed["note"] and project.commits() == []
    kill_rank(project, 2)
    wait_on_nodes(project, 4, copies=2)
    assert agents < set(project.processes())

    (own,) = project.scratch.glob("a/*/runs/*/outbox/*/0002-*/step-4/rank-0")
    own.write_bytes(bytes(own.stat().st_size))
    kill_rank(project)
    code, result = project.finish(run)
    assert code == 0 and restores(result, "origin_bytes") == [0, 0]
    assert restores(result, "bytes") == [960, 960] and restores(result, "local_bytes")[1] == 960
    assert_unbroken(project, 3)
    assert [each["name"] for each in project.commits()] == ["step-2", "step-4", "step-6"]
    (stored,) = project.output.glob("checkpoints/*/step-4/rank-0")
    assert any(stored.read_bytes()), "the damaged copy was uploaded"

    names = [task["name"] for task in api.tasks(api.latest_run())]
    assert (names.count("allocate"), names.count("train a")) == (1, 3)
    page = (project.output / "report.html").read_text()
    assert page.count("killed by signal 9") == 2 and "Goodput" in page and "redone" in page
    assert not list(project.scratch.glob("*/*/kept/checkpoints-*/files/*"))


def test_with_replicas_the_first_node_is_lost_before_any_upload(project, api):
    run = begin(project, "a:1,b:1,c:1", restarts=1, checkpoint_replicas=2, **RARELY)
    wait_on_nodes(project, 2, copies=2)
    (project.notes / "go-4").touch()
    for snapshot in project.scratch.glob("a/*/runs/*/outbox"):
        remove_tree(snapshot)
    project.kill_agent("a")
    code, result = project.finish(run)
    assert code == 0 and (project.notes / "resumed-2-with-3").exists()
    assert restores(result, "origin_bytes") == [0, 0, 0]
    assert restores(result, "local_bytes") == [0, 640, 640]
    assert_unbroken(project, 3)


def cancelled_at_step_2(project, **keys):
    def cancel(agents):
        wait_for(lambda: any(each["name"] == "step-2" for each in project.commits()))
        agents.stop(StopKind.CANCEL)

    project.script(sharded.LOCAL, str(SHARD_BYTES // 32), stop_grace=0, **keys)
    assert project.attempt(cancel).status == "cancelled"
    (project.notes / "go").touch()


def test_new_nodes_read_output_once_together_and_a_bad_copy_falls_to_the_next(project):
    cancelled_at_step_2(project.set(cluster={"nodes": "a:1,b:1,c:1"}))
    remove_tree(project.scratch / "a")
    (own,) = project.scratch.glob("b/*/kept/checkpoints-*/files/*/step-2/rank-1")
    own.write_bytes(bytes(SHARD_BYTES))
    assert project.attempt().status == "completed"
    assert sum(each.origin_bytes for each in project.restores) == 2 * SHARD_BYTES
    assert [each.local_bytes for each in project.restores] == [0, 0, SHARD_BYTES]
    assert any("rank-1 is damaged" in notice for notice in project.notices)
    assert_unbroken(project, 3)


def test_own_shards_follow_their_ranks_to_other_nodes(project):
    cancelled_at_step_2(project.set(cluster={"nodes": "a:1,b:1,c:1"}), checkpoint_restore="own")
    assert project.set(cluster={"nodes": "c:1,b:2"}).attempt().status == "completed"
    found = [(each.bytes, each.local_bytes, each.peer_bytes) for each in project.restores]
    assert found == [(SHARD_BYTES, 0, 0), (2 * SHARD_BYTES, SHARD_BYTES, SHARD_BYTES)]
    assert_unbroken(project, 3)


@pytest.mark.services
def test_a_restart_in_place_neither_waits_for_an_upload_nor_repeats_it(project, s3):
    script = """
        if resume:
            (notes / "resumed").touch()
            until((notes / "go").exists)
        else:
            (checkpoints / "step-1").write_bytes(bytes(4_000_000))
            until((notes / "uploading").exists)
            sys.exit(1)
    """

    def lift_the_cap(agents):
        wait_for(lambda: link.received_bytes > 100_000)
        (project.notes / "uploading").touch()
        project.wait_for_note("resumed")
        assert link.received_bytes < 4_000_000
        link.bytes_per_s = None
        (project.notes / "go").touch()

    with contextlib.closing(Gate(s3.endpoint, 100_000, both_ways=True)) as link:
        project.script(script, restarts=1).set(
            output="s3://bucket/carried", output_options=s3.options | {"endpoint_url": link.url}
        )
        result = project.attempt(lift_the_cap)
    assert link.received_bytes < 4_400_000
    assert (result.status, result.attempt) == ("completed", 2)
    assert result.checkpoint.endswith("0001-000001/step-1")


def test_a_missing_import_uses_up_no_restart(project):
    result = project.script("import not_there", restarts=5).attempt()
    assert (result.attempt, result.restarts.failures) == (1, ())
    assert type(result.error.to_error()) is NodestageError


def test_the_node_s_cache_outlasts_the_job_until_it_is_evicted(project):
    script = """
        assert env["TRITON_CACHE_DIR"] == f"{sys.argv[1]}/triton"
        assert (env["NODESTAGE_CACHE"], env["TORCHINDUCTOR_CACHE_DIR"]) == (sys.argv[1], "/mine")
        with open(f"{sys.argv[1]}/starts", "a") as file:
            file.write("x")
    """
    project.script(script, "{node.cache}", env={"TORCHINDUCTOR_CACHE_DIR": "/mine"})
    for output in ("one", "two"):
        assert project.set(output=output).attempt().status == "completed"
    (kept,) = project.step(ListCache()).kept
    assert (kept.source, Path(kept.path, "starts").read_text()) == ("{node.cache}", "xx")
    assert project.step(EvictCache(None)).evicted == [kept] and not Path(kept.path).exists()


@pytest.mark.services
def test_on_xfs_a_snapshot_takes_no_room(tmp_path):
    image, disk = tmp_path / "xfs.img", tmp_path / "disk"
    disk.mkdir()
    with image.open("wb") as file:
        file.truncate(320 << 20)
    subprocess.run(["mkfs.xfs", "-q", "-m", "reflink=1", image], check=True)
    subprocess.run(["mount", "-o", "loop", image, disk], check=True)
    try:
        with (disk / "c").open("wb") as file:
            file.write(b"x" * (size_bytes := shutil.disk_usage(disk).free * 2 // 3))
        plan = SnapshotPlan({"c": ("c", stamp_of((disk / "c").stat()))})
        Snapshotter(disk, disk / "aside", move=False).take(plan, disk / "snapshot")
        with (disk / "c").open("r+b") as file:
            file.write(b"y")
        assert (disk / "snapshot/c").read_bytes() == b"x" * size_bytes
    finally:
        subprocess.run(["umount", disk], check=True)


@given(st.integers(1, 40), st.integers(0, 7))
def test_every_node_has_its_partners_and_holds_as_many_copies_itself(count, extra):
    partners = [partners_of(node, count, extra) for node in range(count)]
    expected = min(extra, count - 1)
    assert all(len(set(each) - {node}) == expected for node, each in enumerate(partners))
    assert sorted(node for each in partners for node in each) == sorted([*range(count)] * expected)


def test_a_shard_goes_to_all_nodes_once_the_ranks_are_another_number():
    shard, nodes = CommitFile("s", 1, 0, Writer(1, 3, 4)), [Node(n, 1, "/", 1) for n in "abcde"]
    assert nodes_to_have(shard, nodes[:4], own_only=True) == [1, 2]
    assert nodes_to_have(shard, nodes, own_only=True) == [0, 1, 2, 3, 4]
