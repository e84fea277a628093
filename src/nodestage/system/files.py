"""Local file operations that survive a crash, and locks that end with their holder."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import json
import os
import shutil
import stat
import struct
import uuid
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, ClassVar

from nodestage.system.deadline import Deadline

_FICLONE = 0x40049409


def write_json(path: Path, value: Any) -> None:
    """Replace the file in one step: a reader sees the old content or the new."""
    aside = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        aside.write_text(json.dumps(value))
        os.replace(aside, path)
    finally:
        aside.unlink(missing_ok=True)


def sync_path(path: str | Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_filesystem(path: Path) -> None:
    """Flush the one file system that holds `path`: far cheaper than an fsync per small file."""
    fd = os.open(path, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(fd) != 0:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code), str(path))
    finally:
        os.close(fd)


def clone_file(source: Path, target: Path) -> bool:
    """Make a copy that shares its blocks, as XFS and btrfs can. Return whether this disk could."""
    with source.open("rb") as old, target.open("wb") as new, contextlib.suppress(OSError):
        fcntl.ioctl(new, _FICLONE, old.fileno())
        return True
    return False


def copy_file(source: Path, target: Path) -> None:
    if not clone_file(source, target):
        shutil.copyfile(source, target)


def remove_tree(path: str | Path) -> None:
    """Remove a file or a folder, read-only or not. Links are removed, never followed."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
        unlock_folders(path)
        shutil.rmtree(path)


def walk(root: Path, folder: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield every path under `root`, with a folder after its contents. Links are not followed."""
    with os.scandir(root / folder) as found:
        entries = list(found)
    for entry in entries:
        path = f"{folder}/{entry.name}" if folder else entry.name
        if entry.is_dir(follow_symlinks=False):
            yield from walk(root, path)
        yield path, entry


def disk_bytes(path: Path) -> int:
    """Return the space that a file takes, or a folder's files, which may vanish meanwhile."""
    inside = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names)
    blocks = {}
    for each in inside if path.is_dir() else [str(path)]:
        with contextlib.suppress(OSError):
            found = os.lstat(each)
            blocks[found.st_ino] = found.st_blocks
    return sum(blocks.values()) * 512


def unlock_folders(path: str | Path) -> None:
    """Make a folder and all below it writable again."""
    os.chmod(path, 0o700)
    with os.scandir(path) as entries:
        folders = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    for folder in folders:
        unlock_folders(folder)


def private_folder(path: Path) -> Path:
    """Create a folder for this user alone. Refuse one that someone else planted there."""
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise PermissionError(f"{path} is not a folder of this user's own")
    return path


def user_folder(parent: Path, stem: str) -> Path:
    """Create this user's own folder `STEM-UID`, in a parent that others use too.

    A container may show every user as root, as pyxis often does, so the id is the one outside it.
    """
    own, outer = os.geteuid(), os.geteuid()
    with contextlib.suppress(OSError):
        outer = outer_uid(own, Path("/proc/self/uid_map").read_text())
    named, earlier = parent / f"{stem}-{outer}", parent / f"{stem}-{own}"
    if outer != own and not named.exists():
        with contextlib.suppress(OSError):  # earlier releases went by the id within the container
            if earlier.lstat().st_uid == own:
                return private_folder(earlier)
    return private_folder(named)


def outer_uid(uid: int, uid_map: str) -> int:
    """Return the id that a user namespace shows as `uid`, if it maps that one id by itself.

    A whole range, as a pod gets, differs from one start to the next, and so names no user.
    """
    rows = (map(int, line.split()) for line in uid_map.splitlines())
    return next((outer for inner, outer, count in rows if (inner, count) == (uid, 1)), uid)


class NoFlock(OSError):
    """The file system has no locks."""


class Lock:
    """An `flock` on a file. The kernel releases it when the holder dies, however it dies."""

    # If set, a file that cannot be locked has a byte of this one locked in its place.
    stand_in: ClassVar[Path | None] = None

    def __init__(self, path: Path) -> None:
        self._fd: int | None = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._stand_in_fd: int | None = None

    def acquire(self, *, shared: bool = False) -> bool:
        """Take the lock if that needs no wait."""
        assert self._fd is not None
        try:
            fcntl.flock(self._fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            if self.stand_in is None:
                raise NoFlock(error.errno, "the file system has no flock") from error
            return self._acquire_stand_in(self.stand_in, os.fstat(self._fd), shared)
        return True

    def share(self, limit_s: float) -> None:
        """Take a shared lock. Others take these exclusively only to look, which is soon over."""
        if not Deadline(limit_s).wait_for(lambda: self.acquire(shared=True)):
            raise TimeoutError("another process keeps a lease locked; look for a frozen agent")

    def _acquire_stand_in(self, path: Path, found: os.stat_result, shared: bool) -> bool:
        """Lock the stand-in's byte for this file, with a lock that ends as an flock does."""
        if self._stand_in_fd is None:
            self._stand_in_fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        byte = int(hashlib.sha256(f"{found.st_dev} {found.st_ino}".encode()).hexdigest()[:15], 16)
        kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
        try:
            fcntl.fcntl(
                self._stand_in_fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi", kind, 0, byte, 1, 0)
            )
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        for fd in (self._stand_in_fd, self._fd):
            if fd is not None:
                os.close(fd)
        self._fd = self._stand_in_fd = None

    def __enter__(self) -> Lock:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_locked(path: Path) -> bool:
    try:
        with Lock(path) as lock:
            return not lock.acquire()
    except (FileNotFoundError, NotADirectoryError):
        return False


@contextlib.contextmanager
def short_path(path: Path) -> Generator[str]:
    """Give another name for the path, which is within a Unix socket's limit of 107 bytes."""
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
