"""On real mounts, and as real other users. Needs root."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodestage import NodestageError
from nodestage.system.files import remove_tree
from support import read_tree, wait_for, write_tree
from support.data import random_files, tar_bytes

pytestmark = pytest.mark.services


@pytest.fixture
def mount(project):
    def mount(kind, options):
        project.scratch.mkdir()
        subprocess.run(["mount", "-t", kind, "-o", options, kind, project.scratch], check=True)

    yield mount
    subprocess.run(["umount", "--lazy", project.scratch], check=True)


def test_a_container_s_layer_is_refused_untouched_unless_allowed(project, mount):
    for name in ("lower", "upper", "work"):
        (project.folder / name).mkdir()
    mount("overlay", ",".join(f"{n}dir={project.folder}/{n}" for n in ("lower", "upper", "work")))
    project.dataset(write_tree(project.folder / "source", {"f": "1"}))
    with pytest.raises(NodestageError, match=r"container's own layer \(overlay\)"):
        project.set(cluster={"allow_filesystems": []}).stage()
    assert list(project.scratch.iterdir()) == []
    assert project.set(cluster={"allow_filesystems": ["overlay"]}).stage().files == 1
    with pytest.raises(NodestageError, match="not a local NVMe disk"):
        project.set(cluster={"require_nvme": True}).stage()


@pytest.mark.parametrize(
    ("options", "said"),
    [("size=1m", r"needs at least 2\.\d MiB, and .*KiB is free"), ("nr_inodes=100", "207 inodes")],
)
def test_room_and_inodes_are_checked_before_copying(project, mount, web, options, said):
    mount("tmpfs", options)
    web.files = {f"set/{path}": data for path, data in random_files(200, 10_000).items()}
    with pytest.raises(NodestageError, match=said):
        project.dataset(f"{web.url}/set/").stage()
    assert (web.sent_bytes, project.cache_entries()) == (0, [])


def test_a_full_disk_evicts_idle_data(project, mount):
    mount("tmpfs", "size=3m")
    for name in "xy":
        write_tree(project.folder, {f"{name}.tgz": tar_bytes({name: bytes(2_000_000)}, "gz")})
        project.dataset(f"{name}.tgz").stage()
    assert [os.listdir(entry / "data") for entry in project.cache_entries()] == [["y"]]


def test_a_disk_that_fills_midway_harms_nothing_else(project, mount, web):
    mount("tmpfs", "size=8m")
    web.files["f"], web.hold_after_bytes = bytes(5_000_000), 1_000_000
    with ThreadPoolExecutor() as pool:
        staging = pool.submit(project.dataset(f"{web.url}/f").stage)
        wait_for(lambda: web.sent_bytes >= web.hold_after_bytes)
        write_tree(project.scratch, {"someone else's": bytes(6_000_000)})
        web.hold_after_bytes = None
        with pytest.raises(
            NodestageError, match=r"needs at least 4\.8 MiB, and the disk .* filled"
        ):
            staging.result()
    assert project.cache_entries() == []
    assert read_tree(project.scratch)["someone else's"] == bytes(6_000_000)


AS_USER = """
import os, sys
from pathlib import Path
from nodestage.node.context import Context
from nodestage.node.staging.datasets import Datasets
from nodestage.control.plan import plan_upkeep
from nodestage.spec import load_job
import concurrent.futures.thread

uid, umask, folder = int(sys.argv[1]), int(sys.argv[2], 8), sys.argv[3]
request = plan_upkeep(load_job(f"{folder}/job.yaml", training=False), "stage").request
os.setgid(uid), os.setuid(uid), os.umask(umask)  # only now: the interpreter may be root's alone
for other in os.listdir(f"{folder}/a") if os.path.exists(f"{folder}/a") else []:
    assert not os.access(f"{folder}/a/{other}", os.R_OK | os.X_OK)
context = Context(Path("/nowhere"), request.job, "a", "127.0.0.1", "run-0", request.secrets)
cache, stager = context.cache, Datasets(context).stager("data")
path = stager.stage().path
assert not os.access(f"{path}/d", os.W_OK)
os.chmod(f"{path}/d", 0o755), os.unlink(f"{path}/d/f")
stager.release(drop=False)
stager = Datasets(context).stager("data")
assert stager.stage().origin_bytes == 1
stager.release(drop=True)
assert cache.entries() == [] and os.listdir(cache.scratch.trash) == []
"""


def test_two_ordinary_users_share_one_disk():
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    try:
        job = "{cluster: {nodes: a, scratch: .}, datasets: {data: source}}"
        write_tree(folder, {"source/d/f": "1", "job.yaml": job}).chmod(0o1777)
        for uid, umask in (("7801", "077"), ("7802", "022")):
            subprocess.run([sys.executable, "-c", AS_USER, uid, umask, folder], check=True)
        assert sorted(os.listdir(folder / "a")) == ["nodestage-7801", "nodestage-7802"]
    finally:
        remove_tree(folder)
