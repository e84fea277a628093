"""Staging together: the source is read once, whatever the peers do."""

import os
import random
import signal
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage.node.cache.ledger import RANGE_BYTES
from nodestage.node.transfer.roles import Roles, choose_readers, upstreams
from nodestage.protocol.steps import Stage, VerifyCache
from support import read_tree, wait_for, write_tree
from support.data import FILES, archive_bytes, random_files, tar_bytes

MANY = random_files(600, 40_000)
SIZE = 600 * 40_000


def serve(project, web, files, source="set/", nodes="a,b,c"):
    web.files.update({f"set/{path}": content for path, content in files.items()})
    return project.set(cluster={"nodes": nodes}).dataset(f"{web.url}/{source}")


def total(copies, key):
    return sum(getattr(copy, key) for copy in copies)


def all_hold(copies, files):
    return all(read_tree(copy.path) == files for copy in copies)


def test_a_folder_is_listed_once_and_read_once(project, web):
    files = {**FILES, **MANY, "big": random.Random(0).randbytes(RANGE_BYTES + 5)}
    copies = serve(project, web, files, nodes=5).stage_together()
    size = sum(map(len, files.values()))
    assert all_hold(copies, files) and len({copy.digest for copy in copies}) == 1
    assert (web.sent_bytes, total(copies, "peer_bytes")) == (size, 4 * size)
    assert web.requests.count(("HEAD", "set/big")) == 1 and project.notices == []
    assert all(copy.origin_bytes for copy in copies)
    assert not any(path.stat().st_mode & 0o222 for path in Path(copies[1].path).rglob("*"))


@pytest.mark.parametrize("suffix", [".tar", ".tgz", ".zip"])
def test_one_archive_is_read_once(project, web, suffix):
    files = {**MANY, **FILES, "big": bytes(RANGE_BYTES + 5)}
    packed = archive_bytes(files, suffix)
    copies = serve(project, web, {f"x{suffix}": packed}, f"set/x{suffix}").stage_together()
    assert all_hold(copies, files) and web.sent_bytes < 1.05 * len(packed)
    assert len({copy.digest for copy in copies}) == 1 and project.notices == []


def test_links_and_replaced_members_come_out_alike_everywhere(project, web):
    members = [
        ("d/first", b"old"),
        ("link", {"type": tarfile.SYMTYPE, "linkname": "d/first"}),
        ("d/first", b"newer"),
        ("hard", {"type": tarfile.LNKTYPE, "linkname": "d/first"}),
        ("empty", {"type": tarfile.DIRTYPE}),
    ]
    copies = serve(project, web, {"x.tar": tar_bytes(members)}, "set/x.tar").stage_together()
    assert all_hold(copies, dict.fromkeys(("d/first", "link", "hard"), b"newer"))
    assert len({(copy.digest, copy.files) for copy in copies}) == 1
    assert all(os.path.isdir(f"{copy.path}/empty") for copy in copies)


def test_a_warm_node_seeds_new_ones_and_a_corrupt_one_costs_only_time(project, web):
    (warm,) = serve(project, web, MANY, nodes="b").stage_together()
    copies = project.set(cluster={"nodes": "a,b,c"}).stage_together()
    assert all_hold(copies, MANY) and web.sent_bytes == SIZE

    damaged = Path(warm.path, "d3/f00003")
    damaged.chmod(0o644)
    damaged.write_bytes(bytes(40_000))
    _, *new = project.set(cluster={"nodes": "b,d,e"}).stage_together()
    assert all_hold(new, MANY)
    assert "going on without b as a peer: its copy of d3/f00003 is damaged" in project.notices


@pytest.mark.parametrize(("source", "victim"), [("set/", "b"), ("set/x.tar", "a")])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_peer_that_dies_in_mid_transfer(project, web, source, victim, number):
    serve(project, web, MANY if source == "set/" else {"x.tar": tar_bytes(MANY)}, source)
    project.set(cluster={"time_scale": 0.2})
    web.hold_after_bytes = SIZE // 2

    def kill():
        wait_for(lambda: web.sent_bytes >= SIZE // 2)
        wait_for(lambda: len(list(project.scratch.glob("c/*/datasets/*/partial/*/*"))) > 50)
        pid = project.kill_agent(victim, number)
        web.hold_after_bytes = None
        wait_for(lambda: len(list(project.scratch.glob("*/*/datasets/*/data"))) == 2, 90)
        if number != signal.SIGKILL:
            os.kill(pid, signal.SIGKILL)

    copies = dict(zip("abc", project.stage_together(meanwhile=kill), strict=True))
    assert "the node was lost" in str(copies.pop(victim))
    assert all_hold(copies.values(), MANY) and web.sent_bytes < 1.8 * SIZE


def test_a_node_with_no_space_fails_alone(project, web):
    serve(project, web, MANY).set(cluster={"cache_limit": "30MB", "time_scale": 0.2})
    other = write_tree(project.folder / "other", {"f": bytes(20_000_000)})
    with project.set(cluster={"nodes": "b"}).dataset(other, "other").agents() as holder:
        holder.ask("b", Stage("other"))
        a, b, c = project.set(cluster={"nodes": "a,b,c"}).stage_together()
    assert all_hold([a, c], MANY) and "`placement: partition`" in str(b)


def test_two_jobs_on_the_same_nodes_share_one_read(project, web):
    serve(project, web, MANY)
    web.delay_s = 0.1
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: project.stage_together(), range(2))
    assert all_hold([*first, *second], MANY) and web.sent_bytes == SIZE


def test_only_what_changed_is_read_and_the_old_version_stays_whole(project, web):
    before = {**MANY, "big": bytes(RANGE_BYTES + 5)}
    old = serve(project, web, before).stage_together()
    after = {**before, "d0/f00000": b"changed", "a new one": b"new"}
    with project.agents() as running:
        running.ask("a", Stage("data"))
        del after["d1/f00001"], web.files["set/d1/f00001"]
        web.sent_bytes = 0
        new = serve(project, web, after, nodes="a,b,c,d").stage_together()
        assert all_hold(new, after) and all_hold(old[:1], before)
    assert web.sent_bytes == len(b"changednew") and total(new[:3], "peer_bytes") == 20
    assert len({copy.digest for copy in new}) == 1
    assert not any(entry.damaged for entry in project.step(VerifyCache()).entries)


def test_a_resume_never_writes_to_a_file_that_an_older_copy_shares(project):
    big = random.Random(0).randbytes(RANGE_BYTES + 5)
    source = write_tree(project.folder / "source", {"big": big, "small": "1"})
    with project.dataset(source).agents() as running:
        old = Path(running.ask("a", Stage("data")).path, "big")
        write_tree(source, {"small": "2"})
        new = Path(project.stage().path)
        # As a kill between the links of the file's two ranges would leave it.
        ledger = new.with_name("ledger")
        ledger.write_bytes(ledger.read_bytes().splitlines(keepends=True)[0])
        new.rename(new.with_name("partial"))
        written_ns = old.stat().st_mtime_ns
        assert read_tree(project.stage().path) == {"big": big, "small": b"2"}
        assert (old.stat().st_mtime_ns, old.read_bytes() == big) == (written_ns, True)


def test_an_unchanged_archive_in_a_folder_is_not_read_again(project):
    shards = {f"{n}.tar": tar_bytes({"x": bytes([n]) * 100}) for n in range(3)}
    source = write_tree(project.folder / "source", shards)
    project.dataset(source, unpack="nested").stage()
    write_tree(source, {"1.tar": tar_bytes({"y": b"new"})})
    copy = project.stage()
    assert read_tree(copy.path) == {"0/x": bytes(100), "1/y": b"new", "2/x": b"\2" * 100}
    assert copy.origin_bytes == len(shards["1.tar"])


def test_the_limits_hold_for_all_nodes_together(project, web):
    serve(project, web, random_files(60, 50_000), nodes=4).set(origin={"requests": 2})
    web.delay_s = 0.01
    project.stage_together()
    assert web.most_at_once == 2
    serve(project, web, random_files(60, 50_000, seed=1)).set(origin={"bandwidth": "2MB/s"})
    began = time.monotonic()
    project.stage_together()
    assert time.monotonic() - began > 1.3


@given(st.integers(1, 80).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1)))))
def test_every_unit_falls_to_a_node_that_is_still_in(case):
    count, out = case
    out -= {count - 1}
    roles = Roles(count, [], choose_readers(range(count), 100, None))
    assert not {roles.source_of(unit, out) for unit in range(100)} & out
    reached = {0}
    for _ in range((count - 1).bit_length()):
        reached |= {node for node in range(count) if reached & set(upstreams(node, count))}
    assert len(reached) == count
