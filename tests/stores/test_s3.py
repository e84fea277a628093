"""Against MinIO and SeaweedFS."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodestage.errors import NodestageError, SourceChanged, TransientError
from nodestage.protocol.job import Location
from nodestage.stores import open_store
from nodestage.stores.retries import retrying
from support import ROOT, read_tree, write_tree
from support.data import FILES, archive_bytes, random_files
from support.lab import call

pytestmark = pytest.mark.services


@pytest.fixture(params=["MinIO", "SeaweedFS"])
def server(request):
    """Not on `s3` itself, where it would restart MinIO for each change of the parameter."""
    return request.param


@pytest.fixture
def s3(server, s3, seaweed):
    return s3 if server == "MinIO" else seaweed


def test_a_folder_with_markers_is_one_tree_and_one_copy(project, s3):
    url = s3.upload("folder", FILES)
    s3.upload("folder-too", {"not ours": b"x"})
    assert all(s3.put_raw(f"{s3.BUCKET}/folder/{marker}") for marker in ("", "deep/", "bare/"))
    first = project.dataset(url, storage_options=s3.options).stage()
    assert read_tree(first.path) == FILES
    again = project.dataset(f"{url}/", storage_options=s3.options).stage()
    assert (again.path, again.origin_bytes) == (first.path, 0)
    s3.upload("folder", {"a.txt": b"other"})
    assert read_tree(project.stage().path) == {**FILES, "a.txt": b"other"}


@pytest.mark.parametrize("suffix", [".zip", ".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst"])
def test_archives_with_the_standard_variables(project, s3, monkeypatch, suffix):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    url = s3.upload("archives", {f"x{suffix}": archive_bytes(FILES, suffix)})
    assert read_tree(project.dataset(f"{url}/x{suffix}").stage().path) == FILES


def test_a_large_object_with_keys_from_a_profile(project, s3, monkeypatch):
    profile = f"[lab]\naws_access_key_id = {s3.KEY}\naws_secret_access_key = {s3.SECRET}\n"
    write_tree(project.folder, {"credentials": profile})
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(project.folder / "credentials"))
    files = {"big.bin": b"".join(random_files(70, 1_000_003).values())}
    options = {"profile": "lab", "client_kwargs": {"endpoint_url": s3.endpoint}}
    project.dataset(s3.upload("big", files) + "/big.bin", storage_options=options)
    assert read_tree(project.stage().path) == files


@pytest.mark.parametrize(
    ("url", "options", "said"),
    [
        ("s3://bucket/ready", {"secret": "wrong"}, "403"),
        ("s3://bucket/ready", {"key": ""}, "No S3 keys were found"),
        ("s3://bucket/absent", {}, "There is nothing at s3://bucket/absent"),
        ("s3://absent/x", {}, "NoSuchBucket"),
    ],
)
def test_permanent_errors(project, s3, url, options, said):
    with pytest.raises(NodestageError, match=said) as caught:
        project.dataset(url, storage_options={**s3.options, **options}).stage()
    assert not isinstance(caught.value, TransientError)


def test_a_server_that_is_down_is_a_transient_error(s3):
    options = {**s3.options, "endpoint_url": "http://127.0.0.1:1"}
    with pytest.raises(TransientError):
        open_store(Location("s3://bucket/x", options)).scan()


def test_a_read_is_pinned_to_the_listed_version(s3):
    store = open_store(Location(s3.upload("pinned", {"f": b"old"}), s3.options))
    (file,) = store.scan().files
    s3.upload("pinned", {"f": b"new"})
    with pytest.raises(SourceChanged):
        list(store.read(file, 0, file.size))


def test_of_many_rivals_one_creates(s3):
    store = open_store(Location("s3://bucket/race", s3.options))
    with ThreadPoolExecutor(8) as pool:  # MinIO hangs up on a loser, unknown to the next request
        won = list(pool.map(lambda n: retrying(lambda: store.create("claim", b"%d" % n)), range(8)))
    assert (won.count(True), store.get("claim")) == (1, b"%d" % won.index(True))


def test_checkpoints_are_drained_pruned_restored_and_set_aside(project, s3, api):
    project.script(
        """
        step = int(Path(resume, "step").read_text()) + 1 if resume else 1
        (checkpoints / f"c-{step}").mkdir()
        (checkpoints / f"c-{step}/step").write_text(str(step))
        (checkpoints / f"c-{step}/empty").touch()
        if step == 1:
            time.sleep(3)
            sys.exit(1)
        """,
        restarts=1,
        keep_checkpoints=1,
    )
    project.set(output="s3://bucket/out", output_options=s3.options)
    assert project.train()["checkpoint"] == "s3://bucket/out/checkpoints/0002-000001/c-2"
    kept = ["0002-000001.json", "0002-000001/c-2/empty", "0002-000001/c-2/step"]
    assert s3.keys("out/checkpoints") == kept
    project.train(fresh=True)
    assert s3.keys("out/earlier/before-0003/checkpoints") == kept
    assert s3.keys("out/checkpoints") == [key.replace("0002", "0004") for key in kept]


def test_the_declared_floor_of_the_driver_opens_a_bucket(seaweed, tmp_path):
    floor = re.search(r'"obstore>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
    install = ["-m", "pip", "install", "--no-deps", "--target", tmp_path, f"obstore=={floor}"]
    call(sys.executable, *install)
    script = f"""if True:
        import obstore
        from nodestage.protocol.job import Location
        from nodestage.stores import open_store
        assert obstore.__file__.startswith("{tmp_path}")
        store = open_store(Location("s3://bucket/floor", {seaweed.options}))
        store.put("a/big", bytes(11 << 20)), store.create("claim", b"1"), store.move("a", "b")
        print([(file.path, len(store.get(file.path))) for file in store.scan().files])
    """
    found = call(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert found.strip() == str([("b/big", 11 << 20), ("claim", 1)])
