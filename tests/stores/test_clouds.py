"""The fast paths for GCS and Azure, on a node that has neither gcsfs nor adlfs."""

import base64
import datetime
import gzip
import hmac
import json
import random
import shutil

import httpx
import pytest

from nodestage.errors import NodestageError
from nodestage.node.cache.ledger import RANGE_BYTES
from nodestage.protocol.job import Location
from nodestage.stores import open_store
from nodestage.stores.cloud_options import azure_settings
from support import free_ports, read_tree, wait_for, write_tree
from support.data import FILES
from support.servers import answers, running

TREE = {**FILES, "big": random.Random(0).randbytes(RANGE_BYTES + 5)}


@pytest.mark.services
def test_gcs(project, seaweed):
    """Against the XML protocol that GCS shares with S3."""
    assert seaweed.put_raw("public")
    for path, content in TREE.items():
        seaweed.bucket("public").put(f"set/{path}", content)
    options = {"token": "anon", "endpoint_url": seaweed.endpoint}
    assert (
        read_tree(project.dataset("gs://public/set", storage_options=options).stage().path) == TREE
    )
    assert project.stage().origin_bytes == 0


@pytest.mark.services
def test_gcs_objects_that_are_stored_compressed(project, seaweed):
    files = {"a.csv": b"a" * 5000, "b.csv": b"b" * 5000, "c.jpg": b"c"}
    seaweed.put_raw("public")
    for path, content in files.items():
        encoded = {"attributes": {"Content-Encoding": "gzip"}} if path.endswith("csv") else {}
        seaweed.bucket("public").put(
            f"z/{path}", gzip.compress(content) if encoded else content, **encoded
        )
    options = {"token": "anon", "endpoint_url": seaweed.endpoint}
    assert (
        read_tree(project.dataset("gs://public/z", storage_options=options).stage().path) == files
    )


def test_federated_gcs_credentials_are_exchanged_by_the_flow(project, web, monkeypatch):
    def exchange(request):
        request.rfile.read(int(request.headers.get("Content-Length", 0)))
        if request.path == "/sts":
            return 200, {}, json.dumps({"access_token": "exchanged", "expires_in": 3600}).encode()
        return "list-type" in request.path and (200, {}, b"<ListBucketResult></ListBucketResult>")

    account = {
        "type": "external_account",
        "audience": "a-pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{web.url}/sts",
        "credential_source": {"file": str(project.folder / "jwt")},
    }
    write_tree(project.folder, {"account.json": json.dumps(account), "jwt": "a-jwt"})
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(project.folder / "account.json"))
    web.answer, web.authorization, web.files["b/f"] = exchange, "Bearer exchanged", b"1"
    web.headers["b/f"] = {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    project.dataset("gs://b/f", storage_options={"endpoint_url": web.url})
    assert read_tree(project.stage().path) == {"f": b"1"}
    assert web.requests.count(("POST", "sts")) == 1


def test_azure_s_options_beat_its_variables_and_name_the_cloud(monkeypatch):
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING",
        "AccountName=theirs;AccountKey=a2V5;BlobEndpoint=http://127.0.0.1:1",
    )
    own = azure_settings({"account_name": "mine", "sas_token": "?sig=1"}, "")
    assert own.config == {"account_name": "mine", "sas_key": "?sig=1"}
    assert own.credential().values == {"sas_token": "sig=1"}
    assert azure_settings({}, "").config["account_name"] == "theirs"
    sovereign = azure_settings({}, "mine.dfs.core.chinacloudapi.cn").config
    assert sovereign == {
        "account_name": "mine",
        "endpoint": "https://mine.blob.core.chinacloudapi.cn",
    }


def test_azure_with_no_credentials_says_that_az_login_is_not_used(web, monkeypatch):
    monkeypatch.setenv("AZURE_MSI_ENDPOINT", f"{web.url}/metadata/identity/oauth2/token")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", web.url)
    with pytest.raises(NodestageError, match="cannot use `az login`"):
        open_store(Location("az://data/f", {"account_name": "mine"})).get("")


@pytest.fixture
def azurite(tmp_path):
    """A connection string for an account with the container `data`."""
    program = shutil.which("azurite-blob")
    assert program, "npm install azurite, and put it on PATH"
    (port,), key = free_ports(1), base64.b64encode(b"k" * 32).decode()
    url = f"http://127.0.0.1:{port}/test"
    command = [program, "--blobPort", str(port), "--inMemoryPersistence", "--disableTelemetry"]
    command = ["env", f"AZURITE_ACCOUNTS=test:{key}", *command, "--skipApiVersionCheck"]
    with running(command, tmp_path / "azurite.log"):
        wait_for(lambda: answers(url))
        now = datetime.datetime.now(datetime.timezone.utc).strftime("%a, %d %b %Y %H:%M:%S GMT")
        headers = {"x-ms-date": now, "x-ms-version": "2021-08-06"}
        signed = ["PUT", *[""] * 11, *(f"{k}:{v}" for k, v in headers.items())]
        text = "\n".join([*signed, "/test/test/data", "restype:container"]).encode()
        signature = base64.b64encode(hmac.digest(b"k" * 32, text, "sha256")).decode()
        headers["Authorization"] = f"SharedKey test:{signature}"
        httpx.put(f"{url}/data?restype=container", headers=headers).raise_for_status()
        yield f"AccountName=test;AccountKey={key};BlobEndpoint={url};"


@pytest.mark.slow
def test_azure(project, azurite, api):
    options = {"connection_string": azurite}
    store = open_store(Location("az://data/set", options))
    for path, content in TREE.items():
        store.put(path, content)
    assert read_tree(project.dataset("az://data/set", storage_options=options).stage().path) == TREE
    project.script('(checkpoints / "c").write_text("x")')
    result = project.set(output="az://data/out", output_options=options).train()
    assert result["checkpoint"] == "az://data/out/checkpoints/0001-000001/c"
    assert project.train(fresh=True)["nodes"][0]["datasets"]["data"]["origin_bytes"] == 0
