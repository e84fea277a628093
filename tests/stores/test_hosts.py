"""Web servers as dataset hosts run them."""

import base64
import gzip
import hashlib
import itertools
import random
import re
import time
from pathlib import Path

import pytest

from nodestage.errors import NodestageError, SourceChanged, TransientError
from nodestage.protocol.job import Location
from nodestage.protocol.steps import VerifyCache
from nodestage.protocol.timing import Timing
from nodestage.stores import open_store
from nodestage.stores.retries import retrying
from support import read_tree
from support.data import FILES, archive_bytes, random_files, tar_bytes, zip_bytes
from support.inline import stage_inline, step_inline
from support.web import Web

BIG = random.Random(0).randbytes(1 << 20) * 40
PAGE = b"\n<!-- sign in -->\n<!DOCTYPE html><title>Log in</title>"


@pytest.fixture
def mirror():
    yield (other := Web())
    other.close()


def staged(project, source, **keys):
    return read_tree(stage_inline(project.dataset(source, **keys)).path)


@pytest.mark.parametrize("status", [400, 403, 404])
def test_a_redirect_to_a_url_that_is_signed_for_get(project, web, mirror, status):
    heard = []
    web.answer = lambda request: (303, {"Location": f"{mirror.url}/blob?sig=1"})
    mirror.files["blob"] = BIG
    mirror.answer = lambda r: (
        heard.append(r.headers["X-Key"]) or (r.command == "HEAD" and (status,))
    )
    options = {"headers": {"X-Key": "for the first host alone"}}
    project.set(origin={"requests": 1})
    assert staged(project, f"{web.url}/x.bin", storage_options=options) == {"x.bin": BIG}
    assert set(heard) == {None} and len(mirror.requests) > 3
    assert len(web.requests) == 3, "two to list, and one for all of the file's ranges"


def test_a_signed_url_that_lapses_is_asked_for_anew(project, web, mirror):
    signatures, used = itertools.count(), set()
    web.answer = lambda request: (302, {"Location": f"{mirror.url}/blob?{next(signatures)}"})
    mirror.files["blob"] = BIG
    mirror.answer = lambda request: (403,) if request.path in used else used.add(request.path)
    assert staged(project.set(origin={"requests": 1}), f"{web.url}/x.bin") == {"x.bin": BIG}


def test_connections_are_kept(project, web):
    web.files = {f"set/{path}": data for path, data in random_files(300, 100).items()}
    assert len(staged(project, f"{web.url}/set/")) == 300
    assert len(web.requests) > 600 and web.connections <= 16


@pytest.mark.parametrize("headers", [{"Retry-After": 2}, {"RateLimit": '"api";r=0;t=2'}], ids=str)
def test_a_rate_limit_is_waited_out_with_few_long_reads(project, web, headers):
    files = {f"f{n}": BIG[: 1 << 20] for n in range(200)}
    web.files["x.tar"], web.etags, times, spans = tar_bytes(files), False, [], []

    def limited(request):
        times.append(time.monotonic())
        spans.extend(re.findall(r"(\d+)-(\d+)", request.headers.get("Range", "")))
        return len(times) == 3 and (429, headers)

    web.answer = limited
    assert stage_inline(project.dataset(f"{web.url}/x.tar")).files == 200
    assert not [at for at in times if times[2] + 0.5 < at < times[2] + 2]
    assert sum(int(last) - int(first) > 64 << 20 for first, last in spans) == 1, "the rest at once"
    assert any("limits its requests. Waiting" in notice for notice in project.notices)


def test_a_pause_beyond_the_limit_is_named_at_once(project, web):
    web.answer = lambda request: (429, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"})
    with pytest.raises(NodestageError, match=r"limits its requests.*Run again later"):
        staged(project, f"{web.url}/x.tar")
    assert len(web.requests) == 1


@pytest.mark.parametrize("name", ["x.csv", "x.tar", "x.csv.gz"])
def test_a_server_that_encodes(project, web, name):
    content = tar_bytes(FILES) if name == "x.tar" else b"a,b\n" * 100_000
    web.files[name], web.headers[name] = gzip.compress(content), {"Content-Encoding": "gzip"}
    web.faults = ["close"]
    expected = {"x.tar": FILES, "x.csv": {name: content}, "x.csv.gz": web.files}[name]
    assert staged(project, f"{web.url}/{name}") == expected


@pytest.mark.parametrize("dated", [True, False])
def test_mirrors_whose_etags_differ(project, web, dated):
    etags = (f'"{n}"' for n in itertools.count()) if dated else itertools.cycle(['"a"', '"b"'])
    date = {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"} if dated else {}
    web.files["x.bin"], web.headers["x.bin"] = BIG, {"ETag": etags.__next__, **date}
    project.set(cluster={"nodes": "a,b" if dated else "a"}, origin={"requests": 2 if dated else 1})
    copies = project.dataset(f"{web.url}/x.bin").stage_together()
    assert read_tree(copies[-1].path) == {"x.bin": BIG} and copies[-1].origin_bytes


def test_a_copy_from_before_the_server_named_the_file_is_taken_over(project, web):
    web.files["42"] = BIG
    assert staged(project, f"{web.url}/42") == {"42": BIG}
    web.headers["42"] = {"Content-Disposition": "attachment; filename=x.bin"}
    copy = stage_inline(project)
    assert read_tree(copy.path) == {"42": BIG, "x.bin": BIG} and copy.origin_bytes == 0


@pytest.mark.parametrize("ranges", [True, False])
def test_joined_parts_are_read_once_and_each_is_verified(project, web, ranges):
    packed = tar_bytes({"big": BIG})
    web.files, web.ranges = {"x.tar.00": packed[:999_999], "x.tar.01": packed[999_999:]}, ranges
    web.headers = {name: md5_headers(content)[0] for name, content in web.files.items()}
    urls = [f"{web.url}/{name}" for name in web.files]
    assert staged(project, urls, unpack="always") == {"big": BIG}
    assert web.sent_bytes < 1.1 * len(packed)
    web.files["x.tar.00"] = packed[:999_998] + b"?"
    with pytest.raises(NodestageError, match=r"x\.tar\.00 has the checksum"):
        stage_inline(project)


def test_a_page_among_files_that_are_unpacked_by_content(project, web):
    web.files = {"1": zip_bytes(FILES), "2": PAGE}
    with pytest.raises(NodestageError, match="/2 is a web page"):
        staged(project, [f"{web.url}/1", f"{web.url}/2"], unpack="always")


def test_a_rate_limit_behind_a_redirect_has_a_bound(web, mirror):
    web.answer, mirror.answer = lambda _: (302, {"Location": mirror.url}), lambda _: (429,)
    with pytest.raises(NodestageError, match="Run again later"):
        retrying(open_store(Location(f"{web.url}/x"), Timing(throttle_s=1.5)).scan)


def test_a_new_file_of_the_same_size_is_no_mirror(project, web):
    web.files["x.bin"] = b"old"
    web.answer = lambda r: web.files.update({"x.bin": b"new"}) if r.command == "GET" else None
    with pytest.raises(SourceChanged):
        staged(project, f"{web.url}/x.bin")


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ('attachment; filename="my table.csv"', "my table.csv"),
        ("attachment; filename=a.csv; filename*=UTF-8''%C3%A9t%C3%A9.csv", "été.csv"),
        ('attachment; filename="../../up.csv"', "up.csv"),
    ],
)
def test_a_file_gets_the_server_s_name_and_keeps_its_url_s(project, web, header, name):
    web.files["datafile/42"], web.headers["datafile/42"] = b"1,2", {"Content-Disposition": header}
    copies = (
        project.set(cluster={"nodes": "a,b"}).dataset(f"{web.url}/datafile/42").stage_together()
    )
    assert [read_tree(copy.path) for copy in copies] == [{name: b"1,2", "42": b"1,2"}] * 2
    assert Path(copies[1].path, "42").is_symlink()
    assert step_inline(project, VerifyCache()).entries[0].damaged == []


def test_a_list_of_downloads_on_two_hosts(project, web, mirror):
    web.files["files/a.zip/content"], mirror.files["b.txt"] = zip_bytes(FILES), b"b"
    web.headers["files/a.zip/content"] = {"Content-Disposition": "attachment; filename=a.zip"}
    urls = [f"{web.url}/files/a.zip/content", f"{mirror.url}/b.txt?download=1"]
    copies = project.set(cluster={"nodes": "a,b"}).dataset(urls, unpack="nested").stage_together()
    expected = {"b.txt": b"b"} | {f"a/{path}": data for path, data in FILES.items()}
    assert [read_tree(copy.path) for copy in copies] == [expected] * 2


@pytest.mark.parametrize("source", ["x.npy", "download", "x-{0..1}.npy"])
def test_a_page_in_a_download_s_place_is_never_published(project, web, source):
    web.files = dict.fromkeys(["x.npy", "download", "x-1.npy"], PAGE) | {"x-0.npy": b"0"}
    with pytest.raises(NodestageError, match=r"is a web page.*unpack: never"):
        staged(project, f"{web.url}/{source}")
    assert project.cache_entries() == []
    assert PAGE in staged(project, f"{web.url}/{source}", unpack="never").values()


def md5_headers(content):
    digest = hashlib.md5(content).digest()
    encoded = base64.b64encode(digest).decode()
    sha256 = base64.b64encode(hashlib.sha256(content).digest()).decode()
    return [
        {"OC-Checksum": f"MD5:{digest.hex().lstrip('0')}"},
        {"Content-MD5": encoded},
        {"X-Goog-Hash": f"crc32c=AAAAAA==, md5={encoded}"},
        {"Repr-Digest": f"sha-256=:{sha256}:"},
    ]


@pytest.mark.parametrize("kind", range(4))
def test_a_published_checksum_is_verified(project, web, kind):
    content = b"a"  # its MD5 begins with a zero
    web.files["x"], web.headers["x"] = b"b", md5_headers(content)[kind]
    with pytest.raises(NodestageError, match="has the checksum"):
        staged(project, f"{web.url}/x")
    web.files["x"] = content
    assert staged(project, f"{web.url}/x") == {"x": content}


@pytest.mark.parametrize("suffix", [".bin", ".zip", ".tar", ".tgz"])
def test_a_job_s_checksum_is_verified_in_one_read(project, web, suffix):
    files = random_files(30, 200_000)
    content = web.files[f"x{suffix}"] = archive_bytes(files, suffix.replace("bin", "tar"))
    web.etags, url = False, f"{web.url}/x{suffix}"
    staged(project, url)  # a copy that was never verified does not count
    with pytest.raises(
        NodestageError, match=f"sha256:{hashlib.sha256(content).hexdigest()}"
    ) as caught:
        staged(project, url, checksum=f"sha256:{'0' * 64}")
    assert not isinstance(caught.value, TransientError) and len(project.cache_entries()) == 1
    copy = stage_inline(project.dataset(url, checksum=f"MD5:{hashlib.md5(content).hexdigest()}"))
    assert read_tree(copy.path) == (web.files if suffix == ".bin" else files)
    assert copy.origin_bytes < 1.05 * len(content)
    assert stage_inline(project).origin_bytes == 0, "the checksum stands for a version"
