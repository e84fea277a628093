"""A site with accounting, QOS limits, a submit filter and cgroups: `LAB_STRICT=1 bin/test-lab`."""

import json
import os
import re
import sys

import pytest
import yaml

from nodestage.errors import NodestageError
from nodestage.protocol.steps import Probe
from support import ROOT, wait_for
from support.lab import STEADY, stock_python

pytestmark = [
    pytest.mark.lab,
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("LAB_STRICT"), reason="needs LAB_STRICT=1"),
    pytest.mark.usefixtures("api"),
]


@pytest.fixture
def cluster():
    """Over ssh, only a login shell finds sbatch here."""
    site = {"partition": "gpu", "account": "vision", "time": "10:00"}
    return {"kind": "slurm", "login": "login", "shared": "/mnt/shared", **site}


@pytest.mark.timeout(3000)
def test_the_guide_s_job_and_commands_work_for_a_plain_user(job, lab):
    """Only what names this site's disks, sizes and software differs from the guide."""
    guide = (ROOT / "docs/slurm.md").read_text()
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", guide)[:2]
    # As text, since PyYAML's usual loader takes 4:00:00 for a number.
    first, upkeep = (yaml.load(block, yaml.BaseLoader) for block in blocks)
    folder = lab.shared / job.prefix
    lab.user("sh", "-c", f"mkdir -p {job.prefix}/data && echo content >{job.prefix}/data/f")
    (folder / "code").mkdir()
    (folder / "code/run.py").write_text(
        "import os, sys\n"
        "print('found', open(sys.argv[1] + '/f').read().strip(), len(os.sched_getaffinity(0)))"
    )
    setup = [f"source {stock_python().removesuffix('python')}activate"]
    first["cluster"] |= upkeep["cluster"]
    first["cluster"] |= {"nodes": 2, "ranks_per_node": 1, "scratch": "/mnt/nvme", "setup": setup}
    first["cluster"]["upkeep"] |= {"sbatch_args": "--exclude=n1"}  # Slurm would choose that one
    first["train"] = {"code": "code", "command": "python run.py {images}", "device": "cpu"}
    first |= {"datasets": {"images": "data"}, "output": "out"}
    (folder / "job.yaml").write_text(yaml.safe_dump(first))
    env = [f"{k}={v}" for k, v in os.environ.items() if re.match("PREFECT_(?!.*HOME)", k)]
    env.append("AWS_EC2_METADATA_DISABLED=true")

    said = {}
    for words in re.findall(r"(?m)^nodestage (\w+ job.yaml)", guide):
        command = [sys.executable, "-m", "nodestage", *words.split(), "--json"]
        said[words.split()[0]] = json.loads(lab.user("env", "-C", job.prefix, *env, *command))
    assert list(said) == ["plan", "doctor", "stage", "run", "sweep"]
    for command in ("stage", "run", "sweep"):
        assert [node["name"] for node in said[command]["nodes"]] == ["n2", "n3"]
    copies = [node["datasets"]["images"] for node in said["run"]["nodes"]]
    assert {(each["origin_bytes"], each["peer_bytes"]) for each in copies} == {(0, 0)}
    cpus = min(8, os.cpu_count())
    assert (folder / "out/logs/0001/rank-1.log").read_text().endswith(f"found content {cpus}\n")
    jobs = lab.user("squeue", "-h", "--states=all", "--sort=i", "-o", "%j %P %T").splitlines()
    assert [re.sub(r"nodestage-|-\S+", "", row) for row in jobs[-4:]] == [
        "doctor gpu COMPLETED",
        "stage transfer COMPLETED",
        "train gpu COMPLETED",
        "sweep transfer COMPLETED",
    ]


def test_upkeep_with_no_gpu_is_told_what_to_set_and_then_works(job):
    job.set(cluster={"nodes": "n1,n2"}).data({"f": b"1"})
    with pytest.raises(NodestageError, match=r"QOSMinGRES.*`cluster.upkeep`"), job.agents():
        pass
    with job.set(cluster={"upkeep": {"gpus": 1}}).agents() as agents:
        assert agents.ask("n2", Probe()).cpus >= 1


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"nodes": "n1:2", "qos": "small"}, r"never start job \d+ \(QOSMaxGRESPerNode\)"),
        ({"nodes": "n1", "time": None}, "This site wants --account and --time"),
        ({"nodes": "n1", "partition": "gpu,transfer", "time": "5:00:00"}, "4.0 h.*30 min"),
    ],
)
def test_what_the_site_never_allows_is_named(job, keys, said):
    with pytest.raises(NodestageError, match=said):
        job.set(cluster=keys).script("").train()


def test_a_job_that_one_of_its_partitions_refuses_waits_for_the_other(job, lab, api):
    job.set(cluster={"nodes": "n2", "partition": "gpu,transfer", "time": "1:00:00"})
    blocker = lab.user("sbatch", "--parsable", "--exclusive", "-w", "n2", "--wrap", "sleep 600")
    running = job.script("").in_background()
    wait_for(lambda: re.search(r"is pending \([A-Z]", api.log(api.latest_run())), 120)
    lab.user("scancel", blocker.strip())
    assert running.result()["status"] == "completed"


def test_where_a_job_cannot_be_changed_it_is_submitted_anew_for_any_nodes(job, lab):
    from nodestage.flows import prestage

    upkeep = {"partition": "transfer", "sbatch_args": "--exclude=n1,n2"}
    job.set(cluster={"nodes": 1, "upkeep": upkeep, "warm_wait": 3}).data({"f": b"1"}).script("")
    prestage(str(job.file))
    lab.user("sbatch", "--exclusive", "-w", "n3", "--wrap", "sleep 600")
    assert job.train()["nodes"][0]["name"] != "n3"
    jobs = lab.user("squeue", "-h", "--states=all", "--sort=i", "-o", "%n %T").splitlines()
    assert jobs[-2] == "n3 CANCELLED"
    lab.user("scancel", "-u", "lab")


def test_a_job_on_another_cluster_is_followed_and_removed(job, lab):
    """The login host's own cluster has no nodes, and knows nothing of the job."""
    profile = lab.dir / "home/.profile"
    profile.write_text('[ -n "$SLURM_JOB_ID" ] || export SLURM_CONF=/etc/slurm/front.conf\n')
    try:
        job.set(cluster={"nodes": "n1,n2", "sbatch_args": "--clusters=lab"})
        running = job.script(STEADY).begin()
        assert {node["state"] for node in job.cli("status", "job.yaml")[1]["nodes"]} == {"training"}
        job.go()
        assert running.result()["status"] == "completed"
        job.set(cluster={"sbatch_args": "-M lab --hold"}).data({"f": b"1"})
        queued = job.start("stage", "job.yaml")
        wait_for(lambda: "JobHeldUser" in queued.log.read_text(), 120)
        queued.terminate()
        queued.wait(120)
        assert lab.user("squeue", "-h") == ""
    finally:
        profile.unlink()


def test_slurm_s_module_may_come_from_the_setup_lines(job, lab):
    profile = lab.dir / "home/.profile"
    profile.write_text("PATH=/usr/bin\n")
    try:
        job.set(cluster={"nodes": "n1", "upkeep": {"gpus": 1}}).data({"f": b"1"})
        with pytest.raises(NodestageError, match="even in a login shell"), job.agents():
            pass
        with job.set(cluster={"setup": "PATH=$PATH:/run/slurm/bin"}).agents() as agents:
            assert agents.ask("n1", Probe()).cpus >= 1
    finally:
        profile.unlink()
