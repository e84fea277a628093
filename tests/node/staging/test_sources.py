"""Lists, globs and ranges; unpacking by content; and what a source holds beside its data."""

import contextlib
import os
import random
import shutil
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodestage.errors import JobError, NodeLost, NodestageError, TransientError
from nodestage.node.cache.cache import Cache
from nodestage.node.cache.ledger import RANGE_BYTES
from nodestage.node.cache.scratch import LEASE, Scratch
from nodestage.node.transfer import flusher
from nodestage.protocol.steps import Stage, StageAll, VerifyCache
from nodestage.system.files import Lock
from support import read_tree, wait_for, write_tree
from support.data import FILES, archive_bytes, random_files, tar_bytes, zip_bytes
from support.inline import stage_file, stage_inline, step_inline

NAMES = ["s-08.tar", "s-09.tar", "s-10.tar", "._s-08.tar", "a/x.csv", "a/b/y.csv", "c/z[1].csv"]
TREE = {name: name.encode() for name in NAMES}


@pytest.fixture(params=["path", "web"])
def root(request, project, web):
    web.files = {f"set/{path}": content for path, content in TREE.items()}
    return f"{web.url}/set" if request.param == "web" else write_tree(project.folder / "set", TREE)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("s-{08..09}.tar", ["s-08.tar", "s-09.tar"]),
        ("*.tar", ["s-08.tar", "s-09.tar", "s-10.tar"]),
        ("*/*.csv", ["a/x.csv", "c/z[1].csv"]),
        ("**/y.csv", ["a/b/y.csv"]),
        ("{a,c}", ["a/x.csv", "a/b/y.csv", "c/z[1].csv"]),
    ],
)
def test_a_pattern(project, root, source, names):
    copy = stage_inline(project.dataset(f"{root}/{source}"))
    assert read_tree(copy.path) == {name: TREE[name] for name in names}
    assert stage_inline(project).origin_bytes == 0


def test_a_name_that_exists_is_no_pattern(project, root):
    assert read_tree(stage_inline(project.dataset(f"{root}/c/z[1].csv")).path) == {
        "z[1].csv": b"c/z[1].csv"
    }


@pytest.mark.parametrize(
    ("source", "said"), [("s-{08..11}.tar", "s-11.tar"), ("*.zip", "No file matches")]
)
def test_what_is_absent_is_named(project, root, source, said):
    with pytest.raises(NodestageError, match=said):
        stage_inline(project.dataset(f"{root}/{source}"))


def test_a_list_of_paths_on_several_nodes(project):
    write_tree(project.folder / "set", TREE)
    project.set(
        cluster={"nodes": "a,b"}, datasets={"data": ["set/a/b", "set/s-1*", "set/c/z[1].csv"]}
    )
    expected = {name: TREE[name] for name in ("a/b/y.csv", "s-10.tar", "c/z[1].csv")}
    assert [read_tree(copy.path) for copy in project.stage_together()] == [expected] * 2
    with pytest.raises(JobError, match="make two datasets"):
        project.dataset(["set/a", "s3://bucket/b"]).stage()


@pytest.mark.parametrize("suffix", [".zip", ".tar.gz"])
def test_an_archive_with_no_suffix_is_pointed_out_or_unpacked(project, suffix):
    content = archive_bytes(FILES, suffix)
    assert read_tree(stage_file(project, "download", content).path) == {"download": content}
    assert "Set `unpack: always`" in project.notices[0]
    assert read_tree(stage_file(project, "download", content, unpack="always").path) == FILES
    stage_file(project, "weights.pt", content)
    assert project.notices == []


def test_an_archive_that_cannot_be_unpacked_is_named(project):
    stage_file(project, "x.7z", content := b"7z\xbc\xaf\x27\x1c" + bytes(600))
    assert "x.7z is an archive" in project.notices[0] and "Pack it again" in project.notices[0]
    with pytest.raises(NodestageError, match="it is a 7-Zip file"):
        stage_file(project, "x.7z", content, unpack="always")


@pytest.mark.parametrize(
    ("suffix", "parts"),
    [
        (".tar.gz", [".partaa", ".partab", ".partac"]),
        (".tar.gz", [".aa", ".ab", ".ac"]),
        (".zip", [".001", ".002", ".003"]),
        (".tar", [f".part{n}" for n in range(1, 12)]),
    ],
)
def test_numbered_parts_are_joined(project, suffix, parts):
    content = archive_bytes(FILES, suffix)
    step = len(content) // len(parts) + 1
    pieces = {f"x{suffix}{end}": content[n * step : (n + 1) * step] for n, end in enumerate(parts)}
    folder = write_tree(project.folder / "set", pieces)
    stage_inline(project.dataset(folder))
    assert "Set `unpack: always`" in project.notices[0]
    assert read_tree(stage_inline(project.dataset("set/x.*", unpack="always")).path) == FILES
    (folder / f"x{suffix}{parts[1]}").unlink()
    with pytest.raises(NodestageError, match=f"{parts[2]} in .* the part before it is missing"):
        stage_inline(project)


def test_always_gives_each_of_several_archives_a_folder(project):
    packed, lines = tar_bytes({"f": b"1"}), archive_bytes({}, ".tar.gz")
    files = {"a.tar.00": packed[:700], "a.tar.01": packed[700:], "b": zip_bytes({"f": b"2"})}
    write_tree(project.folder / "set", files | {"README": b"r", "zeros.gz": lines, "empty": b""})
    copies = project.set(cluster={"nodes": "a,b"}).dataset("set", unpack="always").stage_together()
    expected = {"a/f": b"1", "b/f": b"2", "README": b"r", "zeros.gz": lines, "empty": b""}
    assert [read_tree(copy.path) for copy in copies] == [expected] * 2


def test_what_is_excluded_cannot_fail_the_listing(project):
    source = write_tree(project.folder / "set", {"f": b"1"})
    (source / "broken").symlink_to("nowhere")
    (source / "lost+found").mkdir()
    os.mkfifo(source / "lost+found/pipe")
    with pytest.raises(NodestageError, match=r"broken is a broken link.*`exclude`"):
        stage_inline(project.dataset(source, exclude=["lost+found"]))
    copy = stage_inline(project.dataset(source, exclude=["lost+found", "broken"]))
    assert read_tree(copy.path) == {"f": b"1"}


@pytest.mark.parametrize("kind", ["folder", "tar", "zip"])
def test_an_executable_keeps_its_mode_on_every_node(project, kind):
    files = random_files(600, 10) | {"big": bytes(RANGE_BYTES + 1), "d0/run": b"#!", "z": b"#!"}
    source, programs = write_tree(project.folder / "set", files), {"big", "d0/run", "z"}
    for name in programs:
        (source / name).chmod(0o755)
    if kind != "folder":
        source = shutil.make_archive(project.folder / "x", kind, source)
    for copy in project.set(cluster={"nodes": "a,b"}).dataset(source).stage_together():
        modes = {name: Path(copy.path, name).stat().st_mode & 0o700 for name in files}
        assert modes == {name: 0o500 if name in programs else 0o400 for name in files}


HUGE = {"first": b"1", "huge": random.Random(0).randbytes(1 << 20) * 100 + b"!", "last": b"2"}


def serve_huge(project, web):
    with tarfile.open(project.folder / "x.tgz", "w:gz", compresslevel=0) as tar:
        for name in HUGE:
            tar.add(write_tree(project.folder / "set", {name: HUGE[name]}) / name, name)
    web.files["x.tgz"], web.etags = (project.folder / "x.tgz").read_bytes(), False
    web.headers["x.tgz"], web.ranges, web.hold_after_bytes = {"ETag": '"1"'}, False, 80 << 20
    return project.dataset(f"{web.url}/x.tgz")


def holds_two_ranges(project, node):
    ledgers = project.scratch.glob(f"{node}/*/datasets/*/ledger")
    return any(ledger.read_text().count('["huge"') == 2 for ledger in ledgers)


def test_a_huge_member_reaches_peers_while_it_is_unpacked(project, web):
    def release():
        wait_for(lambda: holds_two_ranges(project, "a") and holds_two_ranges(project, "b"))
        web.hold_after_bytes = None

    copies = (
        serve_huge(project, web).set(cluster={"nodes": "a,b"}).stage_together(meanwhile=release)
    )
    assert all(read_tree(copy.path) == HUGE for copy in copies)
    assert {copy.digest for copy in copies} == {stage_inline(project.dataset("set")).digest}
    assert not any(entry.damaged for entry in step_inline(project, VerifyCache()).entries)


def test_a_kill_within_a_huge_member_keeps_its_ranges(project, web):
    with ThreadPoolExecutor() as pool, serve_huge(project, web).agents() as agents:
        staging = pool.submit(agents.ask, "a", Stage("data"))
        wait_for(lambda: holds_two_ranges(project, "a"))
        project.kill_agent("a")
        assert isinstance(staging.exception(), NodeLost)
    web.hold_after_bytes = None
    (huge,) = project.scratch.glob("a/*/datasets/*/partial/huge")
    inode, copy = huge.stat().st_ino, stage_inline(project)
    assert read_tree(copy.path) == HUGE and Path(copy.path, "huge").stat().st_ino == inode
    assert step_inline(project, VerifyCache()).entries[0].damaged == []


def test_large_writes_leave_the_page_cache(project, monkeypatch):
    dropped = []
    monkeypatch.setattr(flusher, "memory_bytes", lambda: 64 << 20)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, offset, length, how: dropped.append(length))
    write_tree(project.folder / "set", {f"{n}": bytes(8 << 20) for n in range(12)})
    stage_inline(project.set(origin={"bandwidth": "80MB/s", "requests": 1}).dataset("set"))
    assert 8 << 20 <= sum(dropped) <= (96 - 16) << 20


def test_datasets_are_staged_side_by_side_and_a_failure_stops_the_rest(project, web):
    meeting = threading.Barrier(3, timeout=20)
    web.answer = lambda request: request.command == "GET" and meeting.wait() and None
    for name in "xyz":
        web.files[name] = name.encode()
        project.dataset(f"{web.url}/{name}", name)
    copies = step_inline(project, StageAll())
    assert {name: read_tree(copies[name].path) for name in copies} == {
        n: {n: n.encode()} for n in "xyz"
    }

    web.files["slow"], web.delay_s, web.answer = bytes(30 << 20), 0.2, lambda request: None
    project.dataset(f"{web.url}/slow", "a").dataset(f"{web.url}/absent", "b")
    with pytest.raises(NodestageError, match="absent: the server answered 404"):
        step_inline(project, StageAll())
    assert web.sent_bytes < 30 << 20


def test_archives_that_share_a_small_cache_fit_wait_or_start_again(project, web):
    def stage(name):
        """Half-filled copies can be in each other's way. The flow then retries the task."""
        for _ in range(3):
            with contextlib.suppress(TransientError):
                return project.stage(name)
        return project.stage(name)

    web.delay_s = 0.01
    for seed in range(4):
        web.files[f"{seed}.tgz"] = archive_bytes(random_files(8, 500_000, seed=seed), ".tgz")
        project.set(cluster={"cache_limit": "10MB"}).dataset(f"{web.url}/{seed}.tgz", f"d{seed}")
    with ThreadPoolExecutor(4) as pool:
        assert [copy.files for copy in pool.map(stage, ["d0", "d1", "d2", "d3"])] == [8] * 4


def test_a_lease_waits_for_one_who_is_only_looking(tmp_path):
    cache = Cache(Scratch(str(tmp_path), ["any"]), None)
    (first := cache.lease("source", "version")).release()
    look = Lock(first.entry.folder / LEASE)
    assert look.acquire()
    threading.Timer(0.2, look.close).start()
    lease = cache.lease("source", "version")
    time.sleep(0.3)
    assert lease.entry.in_use


def test_an_immutable_share_is_mended_after_a_purge(project):
    write_tree(project.folder / "set", random_files(20, 10))
    project.set(cluster={"nodes": "a,b"}).dataset("set", immutable=True, placement="partition")
    share = read_tree(path := project.stage_together()[1].path)
    (victim := Path(path, min(share))).parent.chmod(0o755)
    victim.unlink()
    assert read_tree(project.stage_together()[1].path) == share
