"""MinIO with a region, policies and keys that lapse, and behind a gateway that refuses things."""

import json
import random
import sys
import threading
import time

import pytest

from nodestage.control.lending import Lender
from nodestage.control.plan import plan_training
from nodestage.errors import NodestageError, TransientError
from nodestage.output.folder import Output, checkpoint_path
from nodestage.output.restore import Restorer
from nodestage.protocol.checkpoints import CommitFile, Restore
from nodestage.protocol.job import Credential, Location
from nodestage.protocol.timing import Timing
from nodestage.spec import load_job
from nodestage.stores import credentials, open_store, transfers
from nodestage.system.checksums import crc32
from support import read_tree, wait_for, write_tree
from support.data import FILES, random_files, tar_bytes
from support.gateway import Gateway, refusal
from support.inline import stage_inline
from support.keys import LapsingKeys, mc
from support.records import commit_of
from support.servers import minio_server

pytestmark = pytest.mark.services

BIG = random.Random(0).randbytes(1 << 20) * 40 + b"!"
MANY = random_files(2100, 100)


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """Every test here has to find the region, as no options name it."""
    with minio_server(tmp_path_factory.mktemp("minio"), "eu-north-1") as s3:
        s3.upload("data", FILES)
        s3.upload("many", MANY)
        yield s3


@pytest.fixture
def gateway(minio):
    gateway = Gateway(minio.endpoint)
    gateway.options = minio.options | {"endpoint_url": gateway.url}
    yield gateway
    gateway.close()


def staged(project, url, options, **keys):
    return read_tree(stage_inline(project.dataset(url, storage_options=options, **keys)).path)


def requests_with(gateway, text):
    return [request for request in gateway.requests if text in request.target]


def test_a_redirect_names_the_region(project, gateway):
    moved = refusal(301, "PermanentRedirect", x_amz_bucket_region="eu-north-1")
    gateway.answer = lambda r: "/eu-north-1/" not in r.headers.get("authorization", "") and moved
    assert staged(project, "s3://bucket/data", gateway.options) == FILES


def test_a_refused_question_for_the_region_is_asked_again(project, gateway):
    refusals = [refusal(503, "SlowDown")] * 2
    gateway.answer = lambda r: "authorization" not in r.headers and refusals and refusals.pop()
    assert staged(project, "s3://bucket/data", gateway.options) == FILES and not refusals


def test_a_refused_request_is_repeated_alone(project, gateway, tmp_path):
    gateway.refuse_every = 4
    store = open_store(Location("s3://bucket/refusing", gateway.options | {"region": "eu-north-1"}))
    transfers.upload(store, "big", write_tree(tmp_path, {"big": BIG}) / "big")
    assert len(requests_with(gateway, "partNumber=")) <= 13, "of 9 parts"
    assert staged(project, "s3://bucket/refusing", gateway.options) == {"big": BIG}


def test_a_refused_page_of_a_listing_is_repeated_alone(gateway):
    def refuse_once(request):
        is_new = (
            "continuation" in request.target and len(requests_with(gateway, request.target)) == 1
        )
        return is_new and refusal(503, "SlowDown")

    gateway.answer, options = refuse_once, gateway.options | {"region": "eu-north-1"}
    assert len(open_store(Location("s3://bucket/many", options)).scan().files) == len(MANY)
    assert len(requests_with(gateway, "list-type")) == 3 + 2


def test_an_upload_that_fails_is_aborted(gateway):
    gateway.answer = lambda r: "partNumber=9" in r.target and refusal(403, "AccessDenied")
    with pytest.raises(NodestageError, match="403"):
        open_store(Location("s3://bucket/aborted", gateway.options)).put("big", BIG)
    methods = [request.method for request in requests_with(gateway, "uploadId")]
    assert methods.count("DELETE") == 1 and "POST" not in methods


def test_an_upload_may_take_longer_than_a_silence(gateway):
    gateway.bytes_per_s = 2e6
    store = open_store(Location("s3://bucket/slow", gateway.options), Timing(object_silence_s=0.5))
    store.put("small", b"to learn the region")
    store.put("big", BIG[: 6 << 20])
    assert len(requests_with(gateway, "partNumber=")) == 2


def test_a_far_store_gets_many_connections_within_the_job_s_limit(project, minio, gateway):
    gateway.delay_s = 0.4
    minio.upload("far", {"x.tar": tar_bytes({"big": BIG})})
    assert staged(project, "s3://bucket/far/x.tar", gateway.options) == {"big": BIG}
    assert gateway.most_at_once > 12
    gateway.most_at_once = 0
    project.set(origin={"requests": 3})
    assert len(staged(project, "s3://bucket/far/x.tar", gateway.options, unpack="never")) == 1
    assert gateway.most_at_once == 3


def test_it_reads_while_it_lists_and_nothing_twice(project, gateway):
    reading, overlapped = threading.Event(), threading.Event()

    def hold_the_last_page(request):
        if "/many/" in request.target:
            reading.set()
        elif len(requests_with(gateway, "continuation")) == 2:
            reading.wait(20) and overlapped.set()

    gateway.answer = hold_the_last_page
    project.set(cluster={"nodes": "a,b"}).dataset(
        "s3://bucket/many", storage_options=gateway.options
    )
    copies = project.stage_together()
    assert all(read_tree(copy.path) == MANY for copy in copies)
    assert sum(copy.origin_bytes for copy in copies) == 100 * len(MANY)
    assert overlapped.is_set() and project.leftovers() == []
    copies = project.set(cluster={"nodes": "c,a"}).stage_together()
    assert [copy.origin_bytes for copy in copies] == [0, 0], "a peer has it"


@pytest.mark.parametrize("damage", [None, "changed", "shorter", "longer", "gone"])
def test_a_checkpoint_is_restored_in_spans_and_checked(minio, gateway, tmp_path, damage):
    files = {"c/big": BIG, "c/empty": b"", "c/small": b"1"}
    commit = commit_of(1, "c")
    commit.files[:] = [CommitFile(path, len(data), crc32(data)) for path, data in files.items()]
    stored = {"changed": BIG[:-1] + b"?", "shorter": BIG[: 9 << 20], "longer": BIG + b"?"}
    stored = {
        p: d
        for p, d in (files | {"c/big": stored.get(damage, BIG)}).items()
        if not (damage == "gone" and p == "c/empty")
    }
    url = minio.upload(
        f"restore-{damage}", {checkpoint_path(commit.id, p): d for p, d in stored.items()}
    )
    output = Output(Location(url, gateway.options))
    restored = Restorer(output, tmp_path, threading.Event()).checkpoints(Restore(commit))
    assert bool(restored.damaged_url) == bool(damage)
    assert damage or (read_tree(tmp_path) == files and len(requests_with(gateway, "c/big")) > 8)


def test_rights_on_a_prefix_alone(project, minio, tmp_path):
    bucket, listing = "arn:aws:s3:::bucket", {"StringLike": {"s3:prefix": ["data/*"]}}
    statements = [
        {"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": [f"{bucket}/data/*"]},
        {
            "Effect": "Allow",
            "Action": ["s3:ListBucket"],
            "Resource": [bucket],
            "Condition": listing,
        },
    ]
    write_tree(tmp_path, {"policy": json.dumps({"Version": "2012-10-17", "Statement": statements})})
    keys = [
        "--access-key",
        "reader",
        "--secret-key",
        "reader-secret",
        "--policy",
        tmp_path / "policy",
    ]
    mc(minio, tmp_path, "admin", "user", "svcacct", "add", "s3", minio.KEY, *keys)
    options = minio.options | {"key": "reader", "secret": "reader-secret"}
    assert staged(project, "s3://bucket/data", options) == FILES
    assert staged(project, "s3://bucket/data/a.txt", options) == {"a.txt": FILES["a.txt"]}
    with pytest.raises(NodestageError, match="403"):
        staged(project, "s3://bucket/many", options)


def test_options_beat_variables(project, minio, web, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another-account")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", web.url)
    assert staged(project, "s3://bucket/data", minio.options) == FILES and web.requests == []


def test_a_server_with_no_bulk_delete(minio, gateway):
    gateway.answer = lambda r: r.target.endswith("?delete") and refusal(501, "NotImplemented")
    store = open_store(
        Location(minio.upload("deleting/folder", FILES).removesuffix("/folder"), gateway.options)
    )
    store.move("folder/deep", "moved")
    store.remove("folder")
    assert minio.keys("deleting") == [
        p.replace("deep", "moved") for p in sorted(FILES) if p.startswith("deep/")
    ]


def test_virtual_hosts_and_encryption_headers(gateway, monkeypatch):
    monkeypatch.setenv("http_proxy", gateway.url)  # no resolver knows the bucket's host
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    gateway.answer = lambda request: (200, {"ETag": '"1"'}, b"")
    options = gateway.options | {
        "endpoint_url": "http://store.localhost",
        "config_kwargs": {"s3": {"addressing_style": "virtual"}},
        "s3_additional_kwargs": {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "my-key"},
    }
    open_store(Location("s3://bucket/out", options)).put("f", b"1")
    ((_, target, headers),) = gateway.requests
    assert target == "http://bucket.store.localhost/out/f"
    assert headers["x-amz-server-side-encryption-aws-kms-key-id"] == "my-key"


@pytest.mark.parametrize(("odd", "pattern"), [("tmp//b", "tmp"), ("Icon\r", "Icon?")])
def test_an_odd_key_is_left_out_or_named(project, minio, gateway, odd, pattern):
    def rename(body):  # MinIO itself refuses such keys
        written = odd.replace("\r", "%0D" if b"EncodingType" in body else "&#xD;")
        return body.replace(b"the-odd-one", written.encode())

    url, gateway.rewrite = minio.upload("odd", FILES | {"the-odd-one": b"1"}), rename
    assert staged(project, url, gateway.options, exclude=[pattern]) == FILES
    with pytest.raises(NodestageError, match="is no plain path") as caught:
        staged(project, url, gateway.options)
    assert repr(f"{url}/{odd}") in str(caught.value)


def test_an_object_in_glacier_is_named(project, gateway):
    gateway.answer = lambda r: r.target.endswith("a.txt") and refusal(403, "InvalidObjectState")
    with pytest.raises(NodestageError, match=r"data/a\.txt: it is in an archive tier") as caught:
        staged(project, "s3://bucket/data", gateway.options)
    assert not isinstance(caught.value, TransientError)


def test_a_range_and_a_glob_in_a_bucket(project, minio):
    url = minio.upload("shards", {f"s-{n:03d}.tar": b"%d" % n for n in range(4)})
    assert staged(project, f"{url}/s-{{001..002}}.tar", minio.options) == {
        "s-001.tar": b"1",
        "s-002.tar": b"2",
    }
    assert len(staged(project, f"{url}/*.tar", minio.options)) == 4


def test_a_profile_s_role_is_assumed(project, minio, monkeypatch):
    profiles = f"""
        [profile base]
        aws_access_key_id = {minio.KEY}
        aws_secret_access_key = {minio.SECRET}
        [profile assumed]
        role_arn = arn:aws:iam::123456789012:role/any
        source_profile = base
        region = eu-north-1
    """
    config = write_tree(project.folder, {"config": profiles.replace("        ", "")}) / "config"
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-north-1")
    project.dataset("s3://bucket/data", storage_options={"profile": "assumed"})
    assert read_tree(project.stage().path) == FILES


def test_keys_that_lapse_are_renewed_while_the_flow_lives(project, minio, api, monkeypatch):
    script = """
        for step in range(3):
            time.sleep(5)
            (checkpoints / f"step-{step}").write_text("x")
    """
    project.script(script).set(output="s3://bucket/lapsing", cluster={"time_scale": 0.25})
    with LapsingKeys(minio, project.folder, life_s=9) as keys:
        for name, value in keys.env.items():
            monkeypatch.setenv(name, value)
        assert project.train()["checkpoint"].endswith("0001-000003/step-2")
    assert keys.lapsed
    run = api.latest_run()
    wait_for(lambda: "are renewed only while a flow follows the job" in api.log(run))
    assert not any(secret in api.log(run) for secret in keys.secrets)


def test_keys_that_lapse_within_an_upload_are_worth_waiting_for(
    gateway, minio, tmp_path, monkeypatch
):
    config = write_tree(tmp_path, {"config": "[profile lent]\ncredential_process = false"})
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config / "config"))
    keys = {"access_key_id": minio.KEY, "secret_access_key": minio.SECRET}
    good, lapsed = Credential(keys, time.time() + 3600), Credential(keys, 1.0)
    monkeypatch.setitem(credentials.lent, "aws:lent", good)
    options = {"profile": "lent", "endpoint_url": gateway.url}
    store = open_store(Location("s3://bucket/lapsing-within", options), Timing())

    def lapse_once_it_has_begun(request):
        if request.method == "POST":
            credentials.lent["aws:lent"] = lapsed
            time.sleep(0.3)  # the driver keeps keys for a tenth of a second

    store.put("small", b"x")
    gateway.answer = lapse_once_it_has_begun
    for _ in ("within the upload", "before it"):
        with pytest.raises(TransientError, match=r"/big: The credentials of .* expired.*job\.$"):
            store.put("big", BIG)
    gateway.answer, credentials.lent["aws:lent"] = lambda request: None, good
    store.put("big", BIG)
    assert "big" in minio.keys("lapsing-within")


def test_keys_that_cannot_be_renewed_are_warned_of(project, minio, monkeypatch):
    def warnings(**options):
        project.script("").set(output="s3://bucket/out").job["output_options"] = options
        return " ".join(
            Lender(plan_training(load_job(str(project.set().file), training=True))).warnings()
        )

    assert warnings(**minio.options) == ""
    assert "temporary, and cannot be renewed" in warnings(**minio.options, token="session")
    config = f"[profile sso]\ncredential_process = {sys.executable} -c 'exit(\"log in first\")'"
    monkeypatch.setenv("AWS_CONFIG_FILE", str(write_tree(project.folder, {"c": config}) / "c"))
    said = warnings(profile="sso")
    assert "no credentials for the AWS profile sso" in said and "log in first" in said
