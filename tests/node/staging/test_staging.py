import gzip
import os
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodestage.errors import NodeLost, NodestageError, SourceChanged, TransientError
from nodestage.node.staging.fill import Filler
from nodestage.node.transfer.origin import OriginReader
from nodestage.protocol.events import Notice
from nodestage.protocol.steps import Stage, VerifyCache
from support import read_tree, wait_for, write_tree
from support.data import FILES, archive_bytes, random_files, tar_bytes, zip_bytes
from support.inline import stage_file, stage_inline

SUFFIXES = [".zip", ".tar", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst"]
TOTAL = sum(map(len, FILES.values()))


def test_a_folder_is_copied_read_only_and_then_reused(project):
    source = write_tree(project.folder / "source", {**FILES, os.fsdecode(b"not\xffutf8\n"): b""})
    (source / "nothing here").mkdir()
    first = project.dataset(source).stage()
    copy = Path(first.path)
    assert read_tree(copy) == read_tree(source)
    assert (copy / "nothing here").is_dir()
    assert (first.files, first.bytes, first.origin_bytes) == (5, TOTAL, TOTAL)
    assert not any(path.stat().st_mode & 0o222 for path in (copy, *copy.rglob("*")))
    second = project.dataset(f"{source}/").stage()
    assert (second.path, second.origin_bytes) == (first.path, 0)


def test_links_in_a_folder_are_copied_as_what_they_point_to(project):
    write_tree(project.folder, {"elsewhere/x": b"x", "source/y": b"y"})
    (project.folder / "source/link").symlink_to("../elsewhere")
    copy = Path(project.dataset("source").stage().path)
    assert read_tree(copy) == {"link/x": b"x", "y": b"y"}
    assert not (copy / "link").is_symlink()


def test_a_change_is_noticed_even_with_the_same_size_and_date(project):
    file = write_tree(project.folder / "source", {"f": b"old"}) / "f"
    project.dataset("source").stage()
    before = file.stat()
    file.write_bytes(b"new")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_tree(project.stage().path) == {"f": b"new"}
    assert len(project.cache_entries()) == 1


def test_an_immutable_source_is_not_even_listed_again(project, web):
    web.files["x.tar"] = tar_bytes(FILES)
    project.dataset(f"{web.url}/x.tar", immutable=True).stage()
    web.requests.clear()
    assert read_tree(project.stage().path) == FILES
    assert web.requests == []


@pytest.mark.parametrize(("name", "unpack"), [("w.pt", "auto"), ("x.zip", "never")])
def test_one_file_is_staged_into_a_folder(project, name, unpack):
    content = zip_bytes(FILES)
    assert read_tree(stage_file(project, name, content, unpack=unpack).path) == {name: content}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_archives_over_http(project, web, suffix):
    web.files[f"x{suffix}"] = archive_bytes(FILES, suffix)
    staged = project.dataset(f"{web.url}/x{suffix}").stage()
    assert read_tree(staged.path) == FILES
    assert TOTAL <= staged.origin_bytes < len(web.files[f"x{suffix}"]) * 1.05
    web.sent_bytes = 0
    assert project.stage().origin_bytes == web.sent_bytes == 0


def test_the_same_tree_has_the_same_digest_from_any_source(project):
    write_tree(project.folder / "source", FILES)
    digests = {project.dataset("source").stage().digest}
    digests |= {stage_file(project, f"x{s}", archive_bytes(FILES, s)).digest for s in SUFFIXES[:2]}
    assert len(digests) == 1
    assert (
        stage_file(project, "y.tar", tar_bytes({**FILES, "a.txt": b"alphb"})).digest not in digests
    )


def test_tars_as_they_come(project):
    link = {"type": tarfile.SYMTYPE, "linkname": "../twice"}
    hard = {"type": tarfile.LNKTYPE, "linkname": "./twice"}
    first = tar_bytes([("./twice", b"first one"), ("./twice", b"second"), ("d/soft", link)])
    joined = first + tar_bytes({"hard": hard, "after the join": b"!"})
    staged = stage_file(project, "really-gzip.tar", gzip.compress(joined))
    expected = dict.fromkeys(["twice", "d/soft", "hard"], b"second") | {"after the join": b"!"}
    assert read_tree(staged.path) == expected
    assert project.step(VerifyCache()).entries[0].damaged == []


def test_nested_archives_become_folders(project):
    outer = tar_bytes({"n01.tar": tar_bytes({"1.jpg": b"1"}), "d/z.zip": zip_bytes({"2": b"2"})})
    inner = {"n01/1.jpg": b"1", "d/z/2": b"2"}
    assert read_tree(stage_file(project, "all.tar", outer, unpack="nested").path) == inner
    assert set(read_tree(project.dataset("all.tar").stage().path)) == {"n01.tar", "d/z.zip"}
    write_tree(project.folder / "folder", {"train.tar": outer, "readme": b"r"})
    found = read_tree(project.dataset("folder", unpack="nested").stage().path)
    assert found == {"readme": b"r", **{f"train/{path}": data for path, data in inner.items()}}


def test_nested_archives_that_would_overwrite_each_other_are_refused(project):
    files = {"train.tar": tar_bytes({"x": b"1"}), "train.zip": zip_bytes({"x": b"2"})}
    project.dataset(write_tree(project.folder / "folder", files), unpack="nested")
    for _ in range(2):  # the second try finds the first one's finished parts
        with pytest.raises(
            NodestageError, match=r"'train/x' would come from both train\.(tar|zip)"
        ):
            project.stage()


def test_a_tar_that_looks_unfinished_is_pointed_out(project):
    whole = tar_bytes({"a": b"1" * 512, "b": b"2" * 512})
    tars = {"whole": whole, "cut": whole[:1024], "zeros": whole[:1024] + bytes(102_400)}
    for name, content in tars.items():
        project.dataset(write_tree(project.folder, {f"{name}.tar": content}) / f"{name}.tar", name)
    said = []
    with project.agents() as agents:
        for name in tars:
            agents.ask("a", Stage(name), said.append)
    cut, zeros = (event.text for event in said if isinstance(event, Notice))
    assert "cut.tar has no end mark" in cut and "zeros.tar ends in 100.0 KiB of zeros" in zeros
    with pytest.raises(NodestageError, match="holds no files"):
        stage_file(project, "empty.tar", bytes(40_960))


def link_to(target):
    return {"type": tarfile.SYMTYPE, "linkname": target}


@pytest.mark.parametrize(
    "members",
    [
        {"../../../../../../bad": b"x"},
        {"/bad": b"x"},
        {"bad": link_to("../..")},
        {"bad": link_to("/")},
        {"d/up": link_to(".."), "bad": link_to("d/up/..")},
        {"bad": {"type": tarfile.LNKTYPE, "linkname": "../lease"}},
        {"bad": {"type": tarfile.CHRTYPE}},
    ],
    ids=str,
)
def test_a_member_that_would_leave_the_dataset_is_named(project, members):
    with pytest.raises(NodestageError, match=r"bad'|lease'") as caught:
        stage_file(project, "x.tar", tar_bytes(members))
    assert not isinstance(caught.value, TransientError)
    assert not list(project.scratch.rglob("data"))
    assert not (project.folder / "bad").exists()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_archive_that_is_cut_short_is_never_published(project, suffix):
    whole = archive_bytes(FILES, suffix)
    with pytest.raises(NodestageError, match="damaged or cut short"):
        stage_file(project, f"x{suffix}", whole[: len(whole) * 2 // 3])
    assert not list(project.scratch.rglob("data"))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b"", "it is empty"),
        (tar_bytes(FILES)[:1024] + b"?" * 512 + tar_bytes(FILES)[1536:], "bad tar header"),
    ],
    ids=["lfs", "html", "empty", "header"],
)
def test_the_message_says_what_a_bad_archive_really_is(project, content, said):
    with pytest.raises(NodestageError, match=said):
        stage_file(project, "x.tar", content)


def test_a_folder_behind_index_pages(project, web):
    web.files = {f"set/{path}": content for path, content in FILES.items()}
    web.authorization = "Basic bWU6c2VzYW1lIQ=="
    url = web.url.replace("://", "://me:sesame!@")
    assert read_tree(project.dataset(f"{url}/set").stage().path) == FILES
    assert project.dataset(f"{url}/set/").stage().origin_bytes == 0


def test_any_fsspec_url(project):
    write_tree(project.folder, {"x.zip": zip_bytes(FILES)})
    staged = project.dataset(f"zip://deep::file://{project.folder}/x.zip").stage()
    assert read_tree(staged.path) == {"er/b.bin": FILES["deep/er/b.bin"]}


def test_a_missing_driver_is_named(project):
    with pytest.raises(NodestageError, match=r"lacks the driver .*smb"):
        project.dataset("smb://127.0.0.1:1/x").stage()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["x.bin", "x.zip", "x.tgz"])
def test_a_server_that_fails_for_a_while(project, web, name, ranges):
    content = archive_bytes(FILES, ".zip" if name == "x.zip" else ".tgz")
    web.files[name], web.ranges, web.faults = content, ranges, [503, "close", "stall"]
    staged = project.dataset(f"{web.url}/{name}", storage_options={"timeout": 0.5}).stage()
    assert read_tree(staged.path) == ({name: content} if name == "x.bin" else FILES)
    assert web.faults == []


def test_a_misstated_length_is_not_published(project, web):
    web.files["x.bin"], web.faults = b"0123456789", ["short length"]
    with pytest.raises(SourceChanged):
        project.dataset(f"{web.url}/x.bin").stage()
    assert read_tree(project.stage().path) == {"x.bin": b"0123456789"}


def test_a_source_with_no_size_or_version_is_read_anew(project, web):
    web.etags = web.lengths = web.ranges = False
    project.dataset(f"{web.url}/x.zip")
    for content in (b"old", b"new"):
        web.files["x.zip"] = zip_bytes({"f": content})
        assert read_tree(project.stage().path) == {"f": content}


@pytest.mark.parametrize("status", [403, 404])
def test_a_refusal_is_not_tried_again(project, web, status):
    web.status = status
    with pytest.raises(NodestageError, match=str(status)) as caught:
        project.dataset(f"{web.url}/x.tar").stage()
    assert not isinstance(caught.value, TransientError)
    assert web.requests == [("HEAD", "x.tar"), ("GET", "x.tar")]  # some refuse only HEAD


def stage_until_held(web, pool, agents):
    staging = pool.submit(agents.ask, "a", Stage("data"))
    wait_for(lambda: web.sent_bytes >= web.hold_after_bytes)
    return staging


def test_a_file_that_changes_during_the_copy_is_noticed(project, web):
    web.files = {f"set/{path}": data for path, data in random_files(200, 5000).items()}
    web.hold_after_bytes = 50_000
    with ThreadPoolExecutor() as pool, project.dataset(f"{web.url}/set/").agents() as agents:
        staging = stage_until_held(web, pool, agents)
        web.files[max(web.files)] = b"changed"
        web.hold_after_bytes = None
        with pytest.raises(SourceChanged, match="changed while it was being copied"):
            staging.result()
        staged = agents.ask("a", Stage("data"))
    assert {f"set/{p}": data for p, data in read_tree(staged.path).items()} == web.files


@pytest.mark.parametrize("source", ["set/", "x.tar", "x.zip", "x.tgz", "big.bin"])
def test_after_a_kill_the_finished_parts_are_kept(project, web, source):
    files = random_files(80, 500_000)
    if source == "set/":
        web.files = {f"set/{path}": data for path, data in files.items()}
    elif source == "big.bin":
        web.files = files = {source: b"".join(files.values())}
    else:
        web.files[source] = archive_bytes(files, source[1:])
    total = sum(map(len, files.values()))
    last = max(web.files)
    web.held = lambda path, at: path == last and 0.9 <= at / len(web.files[last]) < 0.95
    with ThreadPoolExecutor() as pool, project.dataset(f"{web.url}/{source}").agents() as agents:
        staging = pool.submit(agents.ask, "a", Stage("data"))
        wait_for(lambda: web.sent_bytes >= total * 0.89)
        (entry,) = project.cache_entries()
        wait_for(lambda: (entry / "ledger").read_bytes().count(b"\n") >= 1)
        project.kill_agent("a")
        with pytest.raises(NodeLost):
            staging.result()
    assert not (entry / "data").exists()
    web.release()
    inodes = {p.name: (p.stat().st_ino, p.stat().st_mtime_ns) for p in entry.glob("partial/*/*")}
    staged = project.stage()
    assert read_tree(staged.path) == files
    if source == "x.tgz":  # a compressed stream is read from its start, and not written again
        now = {p.name: (p.stat().st_ino, p.stat().st_mtime_ns) for p in entry.glob("data/*/*")}
        assert len(now.items() & inodes.items()) >= 16
    else:
        assert staged.origin_bytes < total * 0.85


def test_two_runs_share_one_read(project, web):
    web.files["x.tar"] = tar_bytes(random_files(20, 100_000))
    web.hold_after_bytes = 500_000
    project.dataset(f"{web.url}/x.tar")
    with ThreadPoolExecutor() as pool, project.agents() as first, project.agents() as second:
        filling = stage_until_held(web, pool, first)
        waiting = threading.Event()
        following = pool.submit(second.ask, "a", Stage("data"), lambda _: waiting.set())
        assert waiting.wait(30)
        web.hold_after_bytes = None
        assert following.result().origin_bytes == 0
        assert following.result().path == filling.result().path


def test_a_read_that_never_returns_ends_the_staging_and_names_the_source(project, monkeypatch):
    project.dataset(source := write_tree(project.folder / "source", {"f": b"1"}))
    read, back = OriginReader.read, threading.Event()
    fill = Filler.fill
    monkeypatch.setattr(Filler, "fill", lambda *args: fill(*args[:-1], stall_s=0.5))
    monkeypatch.setattr(OriginReader, "read", lambda *args: back.wait() and read(*args))
    with pytest.raises(NodestageError, match=f"reading {source} has got nowhere"):
        stage_inline(project)
    back.set()
    wait_for(lambda: not any(t.name == "transfer" for t in threading.enumerate()))
    assert stage_inline(project).files == 1
