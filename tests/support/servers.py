"""Real servers on loopback or in a lab: Prefect's, and MinIO and SeaweedFS for S3."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys

import httpx
from obstore.store import S3Store

from support import HOST, free_ports, wait_for

# Prefect's own command, which starts sooner with fewer garbage collections.
_PREFECT_MAIN = "import gc; gc.set_threshold(100_000); from prefect.cli import app; app()"
PREFECT = [sys.executable, "-Pc", _PREFECT_MAIN]
_UNUSED_SERVICES = ("LATE_RUNS", "FOREMAN", "PAUSE_EXPIRATIONS", "CLEANUP_RECONCILER")
_UNUSED_SERVICES += ("REPOSSESSOR", "DB_VACUUM")
# Storing and matching each event alone is two thirds of what a flow costs a server.
WITHOUT_AUTOMATIONS = {
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "50",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
}
_HTTP = httpx.Client()  # making one loads the certificates, which is too dear for every poll


@contextlib.contextmanager
def running(command, log, **options):
    with open(log, "w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=subprocess.STDOUT, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def answers(url):
    with contextlib.suppress(httpx.TransportError):
        return _HTTP.get(url).status_code < 500
    return False


@contextlib.contextmanager
def prefect_server(home, seed, automations=False):
    """Start a server. Those that share the folder `seed` set up a database only once."""
    (port,) = free_ports(1)
    url = f"http://{HOST}:{port}/api"
    env = {
        **os.environ,
        "PREFECT_HOME": str(home),
        "PREFECT_API_URL": url,
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "15",
        "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "3600",
        **{f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in _UNUSED_SERVICES},
        **({} if automations else WITHOUT_AUTOMATIONS),
    }
    command = [*PREFECT, "server", "start", "--host", HOST, "--port", str(port)]
    with open(f"{seed}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if seeded := seed.exists():
            shutil.copytree(seed, home, dirs_exist_ok=True)
            fcntl.flock(lock, fcntl.LOCK_UN)
        with running(command, home / "server.log", env=env):
            wait_for(lambda: answers(f"{url}/health"), 180, "the Prefect server")
            if not seeded:
                _save_database(home, seed)
                fcntl.flock(lock, fcntl.LOCK_UN)
            yield url


def _save_database(home, seed):
    """Copy the new database, and the note that Prefect's own block types are in it."""
    (partial := home / "seed").mkdir()
    with (
        contextlib.closing(sqlite3.connect(home / "prefect.db")) as database,
        contextlib.closing(sqlite3.connect(partial / "prefect.db")) as copy,
    ):
        database.backup(copy)
    shutil.copy(home / "memo_store.toml", partial)
    partial.rename(seed)


class S3:
    KEY, SECRET, BUCKET = "test-key-id", "test-secret-value", "bucket"

    def __init__(self, endpoint, region="us-east-1"):
        self.endpoint, self.region = endpoint, region
        self.options = {"key": self.KEY, "secret": self.SECRET, "endpoint_url": endpoint}
        self.env = {
            "AWS_ACCESS_KEY_ID": self.KEY,
            "AWS_SECRET_ACCESS_KEY": self.SECRET,
            "AWS_ENDPOINT_URL": endpoint,
        }
        self.store = self.bucket(self.BUCKET)

    def bucket(self, name):
        keys = {"access_key_id": self.KEY, "secret_access_key": self.SECRET}
        place = {"endpoint": self.endpoint, "region": self.region}
        return S3Store(name, client_options={"allow_http": True}, **place, **keys)

    def put_raw(self, path):
        """For what the driver will not create: buckets and folder markers."""
        login = ["--aws-sigv4", f"aws:amz:{self.region}:s3", "-u", f"{self.KEY}:{self.SECRET}"]
        unsigned = ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-d", ""]
        command = ["curl", "-sf", "-X", "PUT", *login, *unsigned, f"{self.endpoint}/{path}"]
        return subprocess.run(command).returncode == 0

    def upload(self, prefix, files):
        for path, content in files.items():
            self.store.put(f"{prefix}/{path}", content)
        return f"s3://{self.BUCKET}/{prefix}"

    def keys(self, prefix):
        return sorted(m["path"][len(prefix) + 1 :] for m in self.store.list(prefix).collect())


def weed_command(folder, address, ports):
    weed = shutil.which("weed")
    assert weed, "SeaweedFS's `weed` must be on PATH; .ci/run installs it"
    keys = [{"accessKey": S3.KEY, "secretKey": S3.SECRET}]
    identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    anyone = {"name": "anonymous", "actions": ["Read:public", "List:public"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, anyone]}))
    names = [f"{p}.port{g}" for p in ("s3", "master", "volume", "filer") for g in ("", ".grpc")]
    return [
        *(weed, "server", f"-dir={folder}", f"-ip={address}", f"-ip.bind={address}", "-s3"),
        *(f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=100"),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]


@contextlib.contextmanager
def _s3_server(s3, command, folder, **options):
    with running(command, folder / "server.log", **options) as server:
        s3.pid = server.pid
        wait_for(lambda: s3.put_raw(S3.BUCKET), 120, command[0])
        s3.upload("ready", {"ready": b"ready"})
        yield s3


def seaweed_server(folder):
    """Keep it only as long as it is used: even idle, it takes a quarter of a core."""
    ports = free_ports(8)
    return _s3_server(S3(f"http://{HOST}:{ports[0]}"), weed_command(folder, HOST, ports), folder)


def minio_server(folder, region=None):
    assert shutil.which("minio"), "MinIO's `minio` must be on PATH; .ci/run installs it"
    (port,) = free_ports(1)
    settings = {"ROOT_USER": S3.KEY, "ROOT_PASSWORD": S3.SECRET, "BROWSER": "off", "UPDATE": "off"}
    settings |= {"SITE_REGION": region} if region else {}
    env = {**os.environ, **{f"MINIO_{name}": value for name, value in settings.items()}}
    command = ["minio", "server", "--address", f"{HOST}:{port}", "--certs-dir", folder / "certs"]
    s3 = S3(f"http://{HOST}:{port}", region or "us-east-1")
    return _s3_server(s3, [*command, folder / "data"], folder, env=env)
