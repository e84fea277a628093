"""The Hub, as a stand-in serves its API. `tests/flows/test_hub_model.py` uses the real one."""

import hashlib
import json
import random
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from nodestage.errors import NodestageError
from nodestage.stores.hub_names import HubName
from support import read_tree
from support.inline import stage_inline
from support.web import Web

WEIGHTS = random.Random(0).randbytes(1 << 20) * 34
MODEL = {
    "config.json": b"{}",
    "model.safetensors": WEIGHTS,
    "onnx/a b.txt": b"1",
    "onnx/c.txt": b"2",
}
TOKEN = "hf_the-user-s-token"


class Hub:
    """One repository, whose large files lie on another host. Its listing has two entries a page."""

    def __init__(self, web, cdn):
        self.web, self.cdn, self.commits, self.refs = web, cdn, {}, {}
        self.gated, self.tokens_at_cdn = False, set()
        web.answer, cdn.answer = (
            self._answer,
            lambda r: self.tokens_at_cdn.add(r.headers["Authorization"]),
        )

    def push(self, files, ref="main"):
        commit = self.refs[ref] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = [self._entry(path, content) for path, content in files.items()]
        for path, content in files.items():
            self.cdn.files[f"org/name/resolve/{commit}/{path}"] = content
        return commit

    @staticmethod
    def _entry(path, content):
        blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
        large = {"lfs": {"oid": hashlib.sha256(content).hexdigest()}} if len(content) > 99 else {}
        return {"type": "file", "path": path, "size": len(content), "oid": blob, **large}

    def _answer(self, request):
        url = urlsplit(request.path)
        if "/resolve/" in url.path:
            is_refused = self.gated and request.headers["Authorization"] != f"Bearer {TOKEN}"
            return (401,) if is_refused else (302, {"Location": self.cdn.url + url.path})
        if not url.path.startswith("/api/models/org/name/"):
            return 401, {"X-Error-Code": "RepoNotFound"}
        kind, revision, *folder = map(unquote, url.path.split("/")[5:])
        if (commit := self.refs.get(revision, revision)) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}
        if kind == "revision":
            return 200, {}, json.dumps({"sha": commit}).encode()
        found = [
            e for e in self.commits[commit] if e["path"].split("/")[:-1][: len(folder)] == folder
        ]
        at = int(parse_qs(url.query).get("at", [0])[0])
        more = (
            {"Link": f'<{self.web.url}{url.path}?at={at + 2}>; rel="next"'}
            if found[at + 2 :]
            else {}
        )
        return (200, more, json.dumps(found[at : at + 2]).encode()) if found else (404,)


@pytest.fixture
def hub(web, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", web.url)
    hub = Hub(web, Web())
    hub.push(MODEL)
    yield hub
    hub.cdn.close()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("hf://org/name/", HubName("models", "org/name", "main", "")),
        (
            "hf://datasets/org/n.1@v2/data/*.parquet",
            HubName("datasets", "org/n.1", "v2", "data/*.parquet"),
        ),
        ("hf://org/name@refs/pr/7/a/b", HubName("models", "org/name", "refs/pr/7", "a/b")),
        ("hf://org/name@my%2Fbranch", HubName("models", "org/name", "my/branch", "")),
        ("hf://buckets/org/name", None),
    ],
)
def test_names(url, expected):
    assert HubName.of(url) == expected


def test_one_commit_is_read_once_and_a_new_one_costs_what_changed(
    project, hub, monkeypatch, tmp_path
):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    hub.gated = True
    copies = project.set(cluster={"nodes": "a,b,c"}).dataset("hf://org/name").stage_together()
    assert all(read_tree(copy.path) == MODEL for copy in copies)
    assert hub.cdn.sent_bytes == sum(map(len, MODEL.values())) and hub.tokens_at_cdn == {None}

    newer = hub.push(MODEL | {"config.json": b"[ ]"})
    copies = project.stage_together()
    assert {copy.hub.commit for copy in copies} == {newer}
    assert sum(copy.origin_bytes for copy in copies) == 3


def test_a_push_in_mid_copy_changes_nothing(project, hub):
    hub.cdn.answer = lambda request: hub.push({"config.json": b"pushed"}) and None
    assert read_tree(stage_inline(project.dataset("hf://org/name")).path) == MODEL


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/onnx", {"a b.txt": b"1", "c.txt": b"2"}),
        ("/onnx/c.txt", {"c.txt": b"2"}),
        ("/**/c*", {"config.json": b"{}", "onnx/c.txt": b"2"}),
        ("@refs/pr/1", {"new": b"3"}),
    ],
)
def test_a_part_of_a_repository(project, hub, path, expected):
    hub.push({"new": b"3"}, "refs/pr/1")
    assert read_tree(stage_inline(project.dataset(f"hf://org/name{path}")).path) == expected


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("hf://org/other", "has no org/other among its models.*hf://datasets/"),
        ("hf://org/name@v9", "has no branch, tag or commit v9"),
        ("hf://org/name/absent", "There is nothing at hf://org/name/absent"),
        ("hf://org/name", "org/name is gated.*set HF_TOKEN"),
    ],
)
def test_refusals(project, hub, url, said):
    hub.gated = True
    with pytest.raises(NodestageError, match=said):
        stage_inline(project.dataset(url))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_that_is_not_the_commit_s_is_never_published(project, hub, name):
    hub.cdn.files[f"org/name/resolve/{hub.refs['main']}/{name}"] = MODEL[name][::-1]
    with pytest.raises(NodestageError, match=f"{name} has the checksum"):
        stage_inline(project.dataset("hf://org/name"))
    assert project.cache_entries() == []


def test_the_hub_s_client_finds_the_copy_by_name_with_no_request(project, hub, web):
    hub.push({"config.json": b"tagged", "sub/f": b"1"}, "v1")
    script = """
        from huggingface_hub import hf_hub_download, snapshot_download
        folder = snapshot_download("org/name", revision="v1")
        found = [hf_hub_download("org/name", "config.json"), f"{folder}/sub/f"]
        (notes / "found").write_text(" ".join(Path(path).read_text() for path in found))
    """
    project.dataset("hf://org/name@v1").script(
        script, env={"HF_HUB_CACHE": str(project.folder / "their own")}
    )
    assert project.attempt().status == "completed"
    assert (project.notes / "found").read_text() == "tagged 1"
    assert len(web.requests) == 4, "two to list, and one for each file"
