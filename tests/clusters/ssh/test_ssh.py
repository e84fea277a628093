import subprocess
import sys
import tempfile
import time

import pytest

from nodestage.clusters import open_cluster
from nodestage.clusters.transport.channel import LoginRefused
from nodestage.errors import NodestageError
from nodestage.protocol.steps import Probe
from nodestage.report.observer import observed_by
from nodestage.spec import load_job
from support import wait_for
from support.lab import QUICK, QUICK_TIMING, STEADY, call
from support.losses import Losses, Stopwatch
from support.scenarios import RemoteContract, Scenarios

pytestmark = pytest.mark.lab


@pytest.fixture
def cluster():
    return {"kind": "ssh"}


class TestContract(RemoteContract):
    pass


class TestLosses(Losses):
    @pytest.fixture
    def kind(self):
        return "ssh"

    def test_a_node_that_is_lost_in_training(self, job, lab, kind, site, watch):
        """By a crash. The next test cuts one off, and checks more."""
        super().test_a_node_that_is_lost_in_training(job, lab, kind, site, watch, "crash", "boot")

    def test_a_host_that_is_cut_off_is_named_and_ends_its_own_ranks(self, job, lab):
        from nodestage.flows import sweep

        with observed_by(watch := Stopwatch("n2")):
            running = job.set(cluster=QUICK).script(STEADY).begin()
        watch.start()
        lab.control("cut", "n2")
        try:
            watch.check("ssh, cut", running.result)
            assert str(running.exception()).startswith("n2: the node ")
            wait_for(lambda: not any(" agent " in str(each) for each in lab.leftovers()), 90)
        finally:
            lab.control("heal")
        assert len(sweep(str(job.file))["released"]) == 1


class TestScenarios(Scenarios):
    pass


def test_a_host_file_of_aliases_and_a_named_network(job, api):
    (job.folder / "hosts").write_bytes(b"\xef\xbb\xbfalias1 slots=2\r\n# spare\r\nlab@alias2\r\n")
    del job.job["cluster"]["nodes"]
    job.set(cluster={"hostfile": "hosts", "interface": "eth", "port": 29517, "python": "python3"})
    job.script('report(at=[env[k] for k in ("MASTER_ADDR", "MASTER_PORT", "NCCL_SOCKET_IFNAME")])')
    job.train()
    at = {"at": ["10.78.0.11", "29517", "=eth0"]}
    assert job.reports() == {"alias1-0": at, "alias1-1": at, "lab@alias2-2": at}


def test_a_network_that_fails_one_pair_is_passed_over_or_the_pair_is_named(job, lab, api):
    job.script('report(interface=env["GLOO_SOCKET_IFNAME"])')
    lab.control("root", "n2", "ip", "route", "add", "unreachable", "10.79.0.13")
    try:
        job.train()
        assert {each["interface"] for each in job.reports().values()} == {"eth0"}
        with pytest.raises(NodestageError, match=r"n2 cannot reach n3 at 10.79.0.13 \(ib0\)"):
            job.set(cluster={"interface": "ib0"}).train(fresh=True)
    finally:
        lab.control("root", "n2", "ip", "route", "del", "unreachable", "10.79.0.13")


@pytest.mark.slow
def test_gloo_works_where_each_host_s_name_resolves_only_there_and_to_loopback(job, lab, api):
    own = "cp /etc/hosts /etc/hosts.kept; echo 127.0.1.1 $(hostname) >/etc/hosts"
    for node in ("n1", "n2"):
        lab.control("root", node, "sh", "-c", own)
    try:
        job.set(cluster={"nodes": "n1,n2", "python": sys.executable}).script("")
        code, found = job.cli("doctor", "job.yaml")
        assert code == 0 and "agree, over gloo" in found["nodes"][0]["checks"][-1]["detail"], found
    finally:
        for node in ("n1", "n2"):
            lab.control("root", node, "cp", "/etc/hosts.kept", "/etc/hosts")


@pytest.mark.slow
def test_doctor_tells_when_output_is_each_node_s_own_folder(job):
    job.set(cluster={"nodes": "n1,n2"}).script("").set(output="/mnt/nvme/out")
    code, found = job.cli("doctor", "job.yaml", "--quick")
    assert code == 1 and found["error"].startswith("n2: it does not show what n1 writes there")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"ssh_options": ["-oUserKnownHostsFile=/dev/null"]}, "Host key verification failed.*once"),
        ({"nodes": "nobody@n1"}, "Permission denied.*no prompt"),
        ({"python": "/no/python"}, "/no/python.*cluster.python"),
        ({"setup": ["true", "module load nothing"]}, "cluster.setup failed at: module load"),
        ({"scratch": "/mnt/unmounted"}, "n1: scratch /mnt/unmounted is not a folder"),
        ({"scratch": "$NO_SUCH/x"}, "a variable in it is not set"),
    ],
)
def test_mistakes_are_named(job, lab, keys, said):
    options = [*keys.get("ssh_options", []), *lab.ssh_options]
    job.set(cluster={"nodes": "n1", **keys, "ssh_options": options})
    with pytest.raises(NodestageError, match=f"(?s){said}"), job.agents() as agents:
        agents.ask("n1", Probe())


def test_a_master_connection_serves_where_a_new_login_is_refused(job, lab):
    """As at a site with a second factor, which only the login by hand can give."""
    with tempfile.TemporaryDirectory() as short:  # a socket's path may have 108 bytes
        options = [f"-oControlPath={short}/%C", "-oControlMaster=auto", *lab.ssh_options]
        job.set(cluster={"nodes": "n1", "ssh_options": ["-oPubkeyAuthentication=no", *options]})
        cluster = open_cluster(load_job(str(job.data({"f": b"1"}).file), training=False))
        subprocess.run(["ssh", *options, "-oControlPersist=60", "n1", "true"], check=True)
        try:
            assert cluster.list() == []
        finally:
            cluster.close()
            call("ssh", *options, "-O", "exit", "n1")
        with pytest.raises(LoginRefused, match="ControlMaster"):
            cluster.list()


def test_in_apptainer_with_a_path_as_source_and_output(job, lab, container, api):
    folder = lab.shared / job.prefix
    lab.user("sh", "-c", f"mkdir -p {job.prefix}/data && echo content >{job.prefix}/data/f")
    job.set(cluster={**container, "container_args": ["--cleanenv"], "nodes": "n1:1,n2:1"})
    job.dataset(f"/mnt/shared/{job.prefix}/data").script(
        """
        assert Path("/in-container").exists()
        (checkpoints / node).write_text(f"{rank} {(Path(sys.argv[1]) / 'f').read_text()}")
        """,
        "{data}",
    )
    job.set(output=f"/mnt/shared/{job.prefix}/new/out").train()
    saved = {path.name: path.read_text() for path in folder.glob("new/out/checkpoints/*/*")}
    assert saved == {"n1": "0 content\n", "n2": "1 content\n"}


def test_training_outlasts_a_silent_loss_of_the_flow_s_own_network(job, lab, api):
    running = job.set(cluster=QUICK).script(STEADY).begin()
    lab.control("cut", "login")
    try:
        time.sleep(QUICK_TIMING.idle_exit_s + 5)  # past every limit for a silent flow or node
    finally:
        lab.control("heal")
    job.go()
    assert running.result()["checkpoint"].endswith("0001-000001/final")
