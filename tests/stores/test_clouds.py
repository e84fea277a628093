"""The fast paths for GCS and Azure, on a node that has neither gcsfs nor adlfs."""

import base64
import datetime
import hmac
import random
import shutil

import httpx
import pytest

from nodestage.node.cache.ledger import RANGE_BYTES
from nodestage.protocol.job import Location
from nodestage.stores import open_store
from support import free_ports, read_tree, wait_for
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
