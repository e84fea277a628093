import os
import tempfile

import pytest
from hypothesis import settings

# Before Prefect is imported: the tests must not see the developer's servers or credentials.
_THEIRS = ("PREFECT_", "AWS_", "NODESTAGE_", "SLURM_", "KUBERNETES_")
for name in [name for name in os.environ if name.startswith(_THEIRS)]:
    del os.environ[name]
_home = tempfile.TemporaryDirectory(prefix="nodestage-tests-")
os.environ.update(
    PREFECT_HOME=_home.name,
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_LOGGING_TO_API_BATCH_INTERVAL="0.2",
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    KUBECONFIG=os.devnull,
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def state(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    os.environ["NODESTAGE_STATE_DIR"] = str(folder)
    return folder


@pytest.fixture
def project(tmp_path, state):
    from nodestage.system.files import remove_tree
    from support.project import Project

    project = Project(tmp_path, state)
    yield project
    project.close()
    remove_tree(state / "allocations")
    remove_tree(project.scratch)


@pytest.fixture
def web():
    from support.web import Web

    web = Web()
    yield web
    web.close()


@pytest.fixture(scope="session")
def api(tmp_path_factory, state):
    """A real Prefect server, set as the one for this process and for its children."""
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from support.deployed import Api
    from support.servers import prefect_server

    with (
        prefect_server(tmp_path_factory.mktemp("prefect")) as url,
        temporary_settings({PREFECT_API_URL: url}),
    ):
        os.environ["PREFECT_API_URL"] = url
        yield Api(url)
        APILogWorker.drain_all(timeout=20)  # at exit it would retry a dead server for a minute


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from support.servers import s3_server

    with s3_server(tmp_path_factory.mktemp("s3")) as s3:
        yield s3
