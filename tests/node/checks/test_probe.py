import os
from pathlib import Path

import pytest

from nodestage.errors import NodestageError
from nodestage.protocol.steps import Probe
from nodestage.system.disks import check_disk, find_disk
from support import write_tree

MOUNTS = r"""
20 1 0:50 / / rw - overlay overlay rw,lowerdir=/l
21 20 0:5 / /dev rw - devtmpfs udev rw
22 20 259:1 / /mnt/fast\040disk rw shared:1 - xfs /dev/nvme0n1p1 rw
23 20 9:0 / /raid rw - ext4 /dev/md0 rw
24 20 259:9 / /ebs rw - ext4 /dev/nvme2n1 rw
25 20 8:0 / /home rw - ext4 /dev/sda rw
26 20 0:60 / /home rw - nfs4 filer:/home rw
27 20 0:61 / /lustre rw - lustre 10.0.0.1@o2ib:/fs rw
28 20 0:62 / /bucket rw - fuse.s3fs s3fs rw
29 20 8:0 / /sata rw - ext4 /dev/sda rw
"""


@pytest.fixture
def disk(tmp_path):
    files = {
        "block/nvme0n1/nvme0n1p1/partition": "1",
        "block/nvme0n1/device/transport": "pcie\n",
        "block/nvme1n1/device/transport": "pcie\n",
        "block/nvme2n1/device/model": "Amazon Elastic Block Store\n",
        "block/sda/size": "1",
    }
    write_tree(tmp_path, files)
    links = {
        "dev/block/259:1": "nvme0n1/nvme0n1p1",
        "dev/block/9:0": "md0",
        "dev/block/259:9": "nvme2n1",
        "dev/block/8:0": "sda",
        "block/md0/slaves/nvme0n1p1": "nvme0n1/nvme0n1p1",
        "block/md0/slaves/nvme1n1": "nvme1n1",
    }
    for link, target in links.items():
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(tmp_path / "block" / target)
    return lambda path: find_disk(Path(path), MOUNTS, tmp_path)


@pytest.mark.parametrize(
    ("path", "backing", "nvme"),
    [
        ("/mnt/fast disk/x", ["nvme0n1"], True),
        ("/raid", ["nvme0n1", "nvme1n1"], True),
        ("/ebs", ["nvme2n1"], False),
        ("/sata", ["sda"], False),
    ],
)
def test_the_real_devices_are_found(disk, path, backing, nvme):
    assert (disk(path).backing, disk(path).nvme) == (backing, nvme)
    check_disk(path, disk(path), [], require_nvme=nvme)
    if not nvme:
        with pytest.raises(NodestageError, match="not a local NVMe disk"):
            check_disk(path, disk(path), [], require_nvme=True)


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/home/me", "nfs4"),
        ("/lustre", "lustre"),
        ("/bucket", "fuse.s3fs"),
        ("/dev/nvme0n1", "devtmpfs"),
        ("/raidless", "overlay"),
    ],
)
def test_an_unfit_file_system_is_refused_unless_allowed(disk, path, kind):
    with pytest.raises(NodestageError, match=rf"allow_filesystems: \[{kind}\]"):
        check_disk(path, disk(path), ["ceph"], require_nvme=False)
    check_disk(path, disk(path), [kind], require_nvme=False)


def test_the_probe_reports_the_mount_that_holds_scratch(project):
    with project.agents() as agents:
        probe = agents.ask("a", Probe())
    assert os.stat(probe.mount).st_dev == project.scratch.stat().st_dev
    assert f" {probe.mount} {probe.filesystem} " in Path("/proc/mounts").read_text()
    assert 0 < probe.free_bytes <= probe.total_bytes
