import contextlib
import os
import subprocess
import sys

import pytest

from nodestage.clusters import open_cluster
from nodestage.clusters.transport import remote_helper
from nodestage.errors import NodestageError, Stopped
from nodestage.spec import load_job
from support import sharded, wait_for, write_tree
from support.lab import QUICK, STEADY, call, stock_python
from support.losses import Losses
from support.scenarios import RemoteContract, Scenarios
from support.slurm_lab import SCRIPT

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("api")]

WHERE = """
    report(devices=env.get("CUDA_VISIBLE_DEVICES"), host=socket.gethostname(),
           job=env["SLURM_JOB_ID"], procid=env["SLURM_PROCID"], data=sys.argv[1:],
           threads=int(env["OMP_NUM_THREADS"]), cpus=len(os.sched_getaffinity(0)),
           ranks=int(env["LOCAL_WORLD_SIZE"]), mark=env.get("MARK"),
           step=[v for v in Path(f"/proc/{os.getppid()}/environ").read_text().split("\\0")
                 if v.startswith("SLURM_STEP_NODELIST")][0])
"""


@pytest.fixture
def cluster():
    return {"kind": "slurm", "login": "login", "shared": "/mnt/shared"}


class TestContract(RemoteContract):
    pass


class TestLosses(Losses):
    @pytest.fixture
    def kind(self):
        return "slurm"


class TestScenarios(Scenarios):
    """With GRES, except for the MPI jobs."""


def on_login_host(job, lab, *wrapper):
    """The command line as the lab's user runs it there, with no ssh."""
    for key in ("login", "ssh_options"):
        del job.job["cluster"][key]
    job.set()
    call("cp", "-r", job.folder, lab.shared / job.prefix)
    call("chmod", "-R", "a+rX", lab.shared / job.prefix)
    env = [
        f"{k}={v}" for k, v in os.environ.items() if k.startswith("PREFECT_") and "HOME" not in k
    ]
    command = [sys.executable, "-m", "nodestage", "run", f"{job.prefix}/job.yaml"]
    lab.user("env", *env, "AWS_EC2_METADATA_DISABLED=true", *wrapper, *command)
    return job.reports()


def check_places(reports):
    assert {name: (r["host"], r["devices"], r["procid"]) for name, r in reports.items()} == {
        "n1-0": ("n1", "0,1", "0"),
        "n1-1": ("n1", "0,1", "1"),
        "n2-2": ("n2", "0", "2"),
        "n3-3": ("n3", "0", "3"),
    }
    assert all(r["threads"] == max(1, r["cpus"] // r["ranks"]) for r in reports.values())


def test_from_the_login_host_each_node_sees_its_own_gpus(job, lab):
    setup = ["export MARK='set up'", "run=mine"]
    job.set(cluster={"setup": setup, "cpus_per_rank": 4, "memory_per_rank": "1GiB"})
    options = ["--comment", 'it\'s #1 "of" $two\\', "--hint=nomultithread"]
    job.set(cluster={"sbatch_args": options, "time": "10:00"})
    reports = on_login_host(job.script(WHERE), lab)
    check_places(reports)
    # The lab binds each task to one CPU. Its nodes' 4 or 8 CPUs are all of this machine's.
    assert min(each["cpus"] for each in reports.values()) >= min(4, os.cpu_count())
    assert {each["mark"] for each in reports.values()} == {"set up"}
    shown = lab.user("scontrol", "show", "job", reports["n1-0"]["job"])
    assert 'Comment=it\'s #1 "of" $two\\' in shown and "TimeLimit=00:10:00" in shown
    assert len({each["step"] for each in reports.values()}) == 2  # n2 and n3 share one
    assert "MinCPUsNode=8 MinMemoryNode=2G" in shown and "JobState=CANCELLED" not in shown


def test_within_salloc_it_uses_that_allocation_and_not_the_login_host(job, lab):
    del job.job["cluster"]["nodes"]
    reports = on_login_host(job.script(WHERE), lab, "salloc", "-N3", "--gpus=4", "--ntasks=6")
    check_places(reports)
    (job_id,) = {each["job"] for each in reports.values()}
    assert "JobName=nodestage" not in lab.user("scontrol", "show", "job", job_id)


def test_a_failing_squeue_stops_nothing_and_a_secret_stays_out_of_slurm(job, lab):
    folder = lab.shared / f"bin-{job.prefix}"
    fails = f"[ ! -e /mnt/shared/{folder.name}/down ] || {{ echo Protocol error >&2; exit 1; }}"
    write_tree(folder, {"squeue": f'#!/bin/sh\n{fails}\nexec /usr/bin/squeue "$@"'})
    (folder / "squeue").chmod(0o755)
    folder.chmod(0o777)
    setup = ['test -z "$MY_KEY"']
    job.set(cluster={"nodes": "n1", "setup": setup}).script(
        f"""
        down = Path("/mnt/shared/{folder.name}/down")
        down.touch(), time.sleep(4), down.unlink()
        report(key=env["K"])
        """,
        env={"K": "${MY_KEY}"},
    )
    path = f"PATH=/mnt/shared/{folder.name}:/usr/bin"
    assert on_login_host(job, lab, "env", path, "MY_KEY=hush-hush") == {
        "n1-0": {"key": "hush-hush"}
    }


def test_a_count_waits_its_turn_and_gets_a_scratch_of_its_own(job, lab, api):
    from nodestage.flows import prestage

    job.set(cluster={"nodes": 2, "gres": "none", "scratch": "/mnt/nvme/$SLURM_JOB_ID/x"})
    job.data({"f": b"1"}).script(WHERE, "{data}")
    lab.user("sbatch", "--exclusive", "-w", "n1", "--wrap", "sleep 600")
    blocker = lab.user("sbatch", "--parsable", "--exclusive", "-w", "n2", "--wrap", "sleep 600")
    running = job.in_background()
    wait_for(lambda: "is pending (Resources)" in api.log(api.latest_run()), 60)
    lab.user("scancel", blocker.strip())
    assert [node["name"] for node in running.result()["nodes"]] == ["n2", "n3"]
    for name, facts in job.reports().items():
        assert facts["host"] == name[:2] and facts["data"][0].startswith(
            f"/mnt/nvme/{facts['job']}/x/"
        )
    prestage(str(job.file))
    wait_for(lambda: "pre-staging cannot help" in api.log(api.latest_run()), 10)
    lab.user("scancel", "-u", "lab")


def test_a_count_goes_back_to_the_warmed_node_and_root_in_a_container_has_its_own_cache(job, lab):
    """pyxis is a stand-in: `srun` drops its options, and enters a user namespace as enroot does."""
    from nodestage.flows import prestage

    srun = """#!/bin/bash
        while [[ $1 == --* ]]; do
            [[ $1 == --container-* ]] && root=(unshare -r) || kept+=("$1")
            shift
        done
        exec "$(PATH=${PATH#*:} command -v srun)" "${kept[@]}" "${root[@]}" "$@" """
    (write_tree(lab.shared / job.prefix, {"srun": srun}) / "srun").chmod(0o755)
    keys = {"container_runtime": "pyxis", "image": "x", "nodes": 1}
    job.set(cluster={**keys, "setup": f"PATH=/mnt/shared/{job.prefix}:$PATH"})
    job.set(cluster={"upkeep": {"sbatch_args": "--exclude=n1,n2"}})  # Slurm would choose those
    job.data({"f": b"1"}).script("report(uid=os.getuid(), data=sys.argv[1])", "{data}")
    prestage(str(job.file))
    (node,) = job.train()["nodes"]
    assert (node["name"], node["datasets"]["data"]["origin_bytes"]) == ("n3", 0)
    facts = job.reports()["n3-0"]
    assert facts["uid"] == 0 and facts["data"].startswith("/mnt/nvme/nodestage-7800/")


def test_a_job_longer_than_its_time_limit_finishes_over_two_allocations(job):
    job.set(cluster={"nodes": "n1,n2", "time": "1:00", "save_before": "52s"}).script(STEADY).train()
    assert [(c["id"][:4], c["name"]) for c in job.commits()] == [
        ("0001", "saved"),
        ("0002", "final"),
    ]


def test_preempted_the_trainer_saves_and_goes_on_elsewhere_in_apptainer(job, lab, container):
    keys = {"nodes": 2, "gres": "none", "warm_wait": 3}  # it holds out in vain for n1
    job.set(cluster={**container, **keys}).trainer(checkpoint_every=10)
    running = job.in_background()
    wait_for(lambda: running.done() or job.commits(), 180)
    lab.user("sbatch", "-p", "urgent", "--exclusive", "-w", "n1", "--wrap", "sleep 600")
    result = running.result()
    print(result["training"])
    assert '"status": "interrupted"' in job.stored("records/0001.result.json")
    assert result["training"]["resumed_from"] >= 10 and result["training"]["val_top1"] > 0.6
    staged = {node["name"]: node["datasets"]["data"]["peer_bytes"] for node in result["nodes"]}
    assert staged["n2"] == 0 and staged["n3"] > 0
    lab.user("scancel", "-u", "lab")


def test_scancel_is_a_cancel_and_no_reason_to_submit_again(job, lab):
    job.tidy = False  # the agents are killed, so their folders wait for the next run
    running = job.set(cluster={"nodes": "n1,n2"}).script(STEADY, restarts=1).begin()
    lab.user("scancel", "-u", "lab")
    with pytest.raises(Stopped, match="was cancelled"):
        running.result()
    assert lab.user("squeue", "-h") == ""


def test_a_launcher_on_the_head_can_start_steps_of_its_own(job):
    job.set(cluster={"nodes": "n1,n2", "gpus": False}).script("", launcher="head")
    job.set(train={"command": ["srun", "-N2", "-n2", "hostname"]}).train()
    assert sorted(job.stored("logs/0001/rank-0.log").split()) == ["n1", "n2"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"partition": "nowhere"}, "sbatch failed.*partition"),
        ({"gres": "tpu"}, "sbatch failed.*cluster.gres: none"),
        (
            {"time": "2-00"},
            r"will never start job \d+ \(Partition.*main gives a job at most 24.0 h",
        ),
        ({"shared": "/dev/shm"}, "Check that the nodes see `cluster.shared`"),
    ],
)
def test_mistakes_are_named(job, keys, said):
    with pytest.raises(NodestageError, match=f"(?s){said}"):
        job.set(cluster={"nodes": "n1", **keys}).script("").train()


def test_the_login_host_runs_the_job_s_python(job):
    cluster = open_cluster(load_job(str(job.data({"f": b"1"}).file), training=False))
    with contextlib.closing(cluster):
        parent = ["sh", "-c", "cat /proc/$PPID/cmdline"]
        helper = cluster._channel("login").call(remote_helper.run, parent, 30)["out"]
    assert helper.startswith(stock_python())


def test_doctor_tells_when_the_container_hides_the_gpus(job, lab, container):
    """The driver is a stand-in that counts CUDA_VISIBLE_DEVICES."""
    driver = lab.shared / "driver"
    driver.mkdir(exist_ok=True)
    (driver / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Stand-in (UUID: GPU-0)'\n")
    (driver / "nvidia-smi").chmod(0o755)
    source = """
        char *getenv(const char *);
        int cuInit(int flags) { return 0; }
        int cuDeviceGetCount(int *count) {
            char *text = getenv("CUDA_VISIBLE_DEVICES");
            for (*count = text && *text; text && *text; text++) *count += *text == ',';
            return 0;
        }"""
    call("cc", "-shared", "-fPIC", "-o", driver / "libcuda.so.1", "-xc", "-", input=source)
    setup = ["export PATH=/mnt/shared/driver:$PATH LD_LIBRARY_PATH=/mnt/shared/driver"]
    job.set(cluster={"nodes": "n1:2,n2:1", "setup": setup}).data({"f": b"1"})
    code, result = job.script("", device="cuda").cli("doctor", "job.yaml", "--quick")
    found = [{c["check"]: c["detail"] for c in node["checks"]} for node in result["nodes"]]
    assert (code, [each["gpus"] for each in found]) == (0, ["2 visible", "1 visible"])
    assert found[1]["network"] == "10.79.0.12 on ib0"

    job.set(cluster={**container, "setup": [*setup, container["setup"]]})
    job.set(cluster={"container_args": "--nv=false"})
    code, result = job.cli("doctor", "job.yaml")
    assert code == 1 and result["error"].count("outside the container, and none in it") == 2


def test_plan_prints_a_script_that_sbatch_accepts(job, lab):
    command = [sys.executable, "-m", "nodestage", "plan", job.script("").file]
    text = subprocess.run(command, capture_output=True, check=True).stdout
    test = [SCRIPT, "exec", "login", "sbatch", "--test-only"]
    assert b"to start at" in subprocess.run(test, input=text, capture_output=True).stderr


def test_a_sharded_job_survives_a_lost_node_and_then_a_crash_with_no_flow(job, lab):
    def lose_a_node(host):
        lab.control("crash", host)
        mending.callback(lab.control, "boot", host)

    with contextlib.ExitStack() as mending:
        sharded.survive_a_lost_node_and_then_a_crash_with_no_flow(job, lab, lose_a_node, QUICK)
    wait_for(
        lambda: not lab.user("squeue", "-h"), 120, "the old job to end, now that its node is back"
    )


@pytest.mark.slow
def test_the_trainer_on_uneven_nodes_without_gres_in_apptainer(job, container):
    training = job.set(cluster={**container, "gres": "none"}).trainer().train()["training"]
    print(training)
    assert training["val_samples"] == 500 and training["val_top1"] > 0.6
