import gc
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

gc.set_threshold(50_000)  # as the command does, since Prefect and torch are imported here too

# Before Prefect is imported: the tests must not see the developer's servers or credentials.
_THEIRS = (
    "PREFECT_",
    "AWS_",
    "NODESTAGE_",
    "SLURM_",
    "KUBERNETES_",
    "AZURE_",
    "GOOGLE_",
    "HF_TOKEN",
)
for name in [name for name in os.environ if name.startswith(_THEIRS)]:
    del os.environ[name]
_home = tempfile.TemporaryDirectory(prefix="nodestage-tests-")
os.environ.update(
    PREFECT_HOME=_home.name,
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_LOGGING_TO_API_BATCH_INTERVAL="0.5",
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    KUBECONFIG=os.devnull,
    HF_TOKEN_PATH=os.devnull,
)

pytest.register_assert_rewrite("support")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Two workers a core, since tests wait a lot, and 2 GiB for each. With -s, there are none."""
    from nodestage.system.cgroups import usable_cpus

    if config.getoption("capture") == "no":  # what workers print is not shown
        return 0
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(2 * usable_cpus(), memory_bytes // (2 << 30), 8), 1)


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
def api(request, tmp_path_factory, state):
    """A real Prefect server, set as the one for this process and for its children.

    Each parallel worker has its own, so that the latest run is the test's own. Only `slow` tests
    have events stored and automations run.
    """
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from support.deployed import Api
    from support.servers import prefect_server

    own = tmp_path_factory.getbasetemp()
    shared = own.parent if hasattr(request.config, "workerinput") else own
    automations = any(test.get_closest_marker("slow") for test in request.session.items)
    home = tmp_path_factory.mktemp("prefect")
    with (
        prefect_server(home, shared / "prefect-seed", automations) as url,
        temporary_settings({PREFECT_API_URL: url}),
    ):
        os.environ["PREFECT_API_URL"] = url
        yield Api(url)
        APILogWorker.drain_all(timeout=20)  # at exit it would retry a dead server for a minute


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from support.servers import minio_server

    with minio_server(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    from support.servers import seaweed_server

    with seaweed_server(tmp_path_factory.mktemp("seaweed")) as s3:
        yield s3
