"""What really lies under a path: the mount, the file system and the devices."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from nodestage.errors import NodestageError

_NETWORK = re.compile(
    r"nfs4?|cifs|smb3|smbfs|lustre|gpfs|ceph|beegfs|wekafs|panfs|afs|9p|virtiofs|pvfs2|dvs|davfs"
    r"|glusterfs|gfs2|ocfs2|fuse(\.(?!.*overlay|mergerfs|bindfs).*)?"
)
_CONTAINER_LAYER = re.compile(r"overlay(fs)?|aufs|fuse\..*overlay.*")
# Cloud block storage presents itself as NVMe, and crosses a network all the same.
_REMOTE_MODELS = re.compile(r"Elastic Block Store|nvme_card-pd|MSFT NVMe Accelerator")


@dataclass(frozen=True)
class Disk:
    mount: str
    filesystem: str
    device: str
    backing: list[str]  # the whole disks under any partitions, RAID and LVM
    nvme: bool
    root: str = "/"  # the folder of the file system that is mounted


def disk_of(path: Path) -> Disk:
    return find_disk(path, Path("/proc/self/mountinfo").read_text(errors="surrogateescape"))


def find_disk(path: Path, mountinfo: str, sys_root: Path = Path("/sys")) -> Disk:
    """Find the disk under `path`, whose links are resolved, in the text of a mountinfo file."""
    best: tuple[str, str, str, str, str] | None = None
    for line in mountinfo.split("\n"):
        head, separator, tail = line.partition(" - ")
        if not separator:
            continue
        fields = head.split(" ")
        mount = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), fields[4])
        # A later mount hides every earlier one at or below its mount point.
        if path.is_relative_to(mount) and (mount != "/" or best is None or best[0] == "/"):
            filesystem, device = tail.split(" ")[:2]
            best = (mount, filesystem, device, fields[2], fields[3])
    if best is None:
        return Disk("/", "unknown", "unknown", [], False)
    mount, filesystem, device, number, root = best
    block = sys_root / "dev/block" / number
    if not block.exists() and device.startswith("/dev/"):  # btrfs makes its numbers up
        block = sys_root / "class/block" / os.path.basename(os.path.realpath(device))
    disks = _whole_disks(block.resolve()) if block.exists() else []
    nvme = bool(disks) and all(map(_is_local_nvme, disks))
    return Disk(mount, filesystem, device, sorted({disk.name for disk in disks}), nvme, root)


def _whole_disks(block: Path) -> list[Path]:
    if (block / "partition").exists():
        block = block.parent
    lower = list((block / "slaves").glob("*"))
    return [disk for each in lower for disk in _whole_disks(each.resolve())] or [block]


def _is_local_nvme(disk: Path) -> bool:
    def facts(name: str) -> list[str]:
        # With multipath, `device` is the subsystem and the controllers lie one level down.
        files = [*disk.glob(f"device/{name}"), *disk.glob(f"device/nvme*/{name}")]
        return [file.read_text().strip() for file in files]

    return (
        disk.name.startswith("nvme")
        and all(transport == "pcie" for transport in facts("transport"))
        and not any(map(_REMOTE_MODELS.search, facts("model")))
    )


def is_allowed(filesystem: str, allowed: Collection[str]) -> bool:
    return bool({"any", filesystem, filesystem.removesuffix("4")} & set(allowed))


def check_disk(scratch: str, disk: Disk, allowed: list[str], require_nvme: bool) -> None:
    """Refuse a disk on which staging would be pointless or harmful."""
    kind = disk.filesystem
    if _NETWORK.fullmatch(kind):
        what = f"a network file system ({kind}, from {disk.device})"
    elif _CONTAINER_LAYER.fullmatch(kind):
        what = f"the container's own layer ({kind}), so no volume is mounted there"
    elif kind == "devtmpfs":
        what = "devtmpfs: a device was named in place of the folder where it is mounted"
    else:
        what = ""
    if what and not is_allowed(kind, allowed):
        raise NodestageError(
            f"scratch {scratch} is on {what}. Point `cluster.scratch` at the node's own disk, "
            f"or accept this with `cluster.allow_filesystems: [{kind}]`."
        )
    if require_nvme and not disk.nvme:
        raise NodestageError(
            f"scratch {scratch} is on {disk.device} ({kind}), which is not a local NVMe disk. "
            "Point `cluster.scratch` at one, or drop `cluster.require_nvme`."
        )
