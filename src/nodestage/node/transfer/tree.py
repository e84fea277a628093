"""Writing a dataset's files into an entry's unpublished tree, and sealing it.

Links are made only when the tree is sealed, so no write can ever pass through one.
"""

from __future__ import annotations

import collections
import contextlib
import os
import posixpath
import shutil
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from nodestage.errors import NodestageError, TransientError
from nodestage.node.archives.limits import LONGEST_PATH_BYTES, check_length
from nodestage.node.cache.eviction import Space
from nodestage.node.cache.ledger import RANGE_BYTES, Contents, Range
from nodestage.node.cache.reservation import Reservation
from nodestage.node.transfer.copier import write_file
from nodestage.system import checksums
from nodestage.system.files import unlock_folders, walk

BLOCK_BYTES = _FOLDER_BYTES = 4096
_LARGE_WRITE_BYTES = 1 << 20
_WRITE_LOCKS = 256

Content = Iterable[bytes] | Iterable[memoryview]


class Written(NamedTuple):
    path: str
    offset: int
    length: int


def inside_path(name: str) -> str:
    """Turn a name from a source into a path within the dataset; empty for the dataset itself."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or "\0" in name:
        raise NodestageError(
            f"{name!r} would land outside the dataset. Pack it again with relative paths."
        )
    return "/".join(parts)


def leads_out(path: str, target: str) -> NodestageError:
    return NodestageError(
        f"{path!r} is a link to {target!r}, outside the dataset. Pack the file itself instead."
    )


def check_link(path: str, target: str) -> None:
    if not target or "\0" in target or len(os.fsencode(target)) > LONGEST_PATH_BYTES:
        raise NodestageError(f"{path!r} is a link to no possible file. Pack it again.")
    lands = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
    if lands.startswith("/") or lands.partition("/")[0] == "..":
        raise leads_out(path, target)


class TreeWriter:
    def __init__(self, root: Path, reservation: Reservation) -> None:
        self.root = root
        self.reservation = reservation
        self.replaced = 0  # how many writes took the place of a file
        self.large_writes: collections.deque[Written] = collections.deque()  # for the flusher
        self._folders = {""}
        self._writable: set[str] = set()
        self._unsharing = threading.Lock()
        # The kernel takes writes to one file in turn, and a thread that waits there burns CPU.
        self._turns = [threading.Lock() for _ in range(_WRITE_LOCKS)]

    def start(self, sizes: dict[str, int]) -> None:
        """Remove all that an earlier try left unfinished, and count what stays."""
        self.root.mkdir(mode=0o700, exist_ok=True)
        unlock_folders(self.root)
        size_bytes = files = 0
        for path, entry in walk(self.root):
            if entry.is_dir(follow_symlinks=False):
                try:
                    os.rmdir(entry.path)
                except OSError:
                    self._folders.add(path)
            elif path in sizes and entry.is_file(follow_symlinks=False):
                if entry.stat().st_size > sizes[path]:
                    self._make_writable(path)
                    os.truncate(entry.path, sizes[path])
                if os.lstat(entry.path).st_mode & 0o222:
                    self._writable.add(path)
                size_bytes += self.reservation.on_disk(sizes[path])
                files += 1
            else:
                os.unlink(entry.path)
        folders = len(self._folders) - 1
        self.reservation.used = Space(size_bytes + folders * _FOLDER_BYTES, files + folders)

    def space_for(self, files: Iterable[tuple[str, int]]) -> Space:
        """Return the space that these (path, size) would add."""
        size_bytes = count = 0
        folders = set()
        for path, size in files:
            size_bytes += self.reservation.on_disk(size)
            count += 1
            check_length(path)
            while (path := path.rpartition("/")[0]) not in self._folders and path not in folders:
                folders.add(path)
        return Space(size_bytes + len(folders) * _FOLDER_BYTES, count + len(folders))

    def make_folder(self, path: str) -> None:
        if path in self._folders:
            return
        check_length(path)
        self.make_folder(path.rpartition("/")[0])
        try:
            os.mkdir(f"{self.root}/{path}", 0o755)
            self.reservation.spend(_FOLDER_BYTES, 1)
        except FileExistsError:
            if not os.path.isdir(f"{self.root}/{path}"):
                raise _both(path) from None
        self._folders.add(path)

    def prepare_for(self, files: Iterable[tuple[str, int]]) -> None:
        """Make the folders of these (path, size), and reserve space for the files."""
        blocks = count = 0
        folders = set()
        for path, size in files:
            blocks, count = blocks - -size // BLOCK_BYTES, count + 1
            folders.add(path.rpartition("/")[0])
            check_length(path)
        for folder in folders:
            self.make_folder(folder)
        self.reservation.spend(blocks * BLOCK_BYTES, count)

    def write_small(self, files: Sequence[tuple[str, bytes | memoryview]]) -> None:
        self.prepare_for((path, len(data)) for path, data in files)
        root = f"{self.root}/"
        for path, data in files:
            if path in self._folders:
                raise _both(path)
            if write_file(root + path, data):
                self.replaced += 1

    def link_in(self, source: str, path: str) -> bool:
        """Hard-link an older copy's file into the tree. Returns False if another is there.

        Its space is counted, as the older copy may be evicted first.
        """
        self.make_folder(path.rpartition("/")[0])
        with contextlib.suppress(FileExistsError):  # for another of its ranges
            os.link(source, f"{self.root}/{path}", follow_symlinks=False)
            self.reservation.used += Space(self.reservation.on_disk(os.lstat(source).st_size), 1)
        return os.path.samefile(source, f"{self.root}/{path}")

    def move_in(self, source: str, path: str, size_bytes: int) -> None:
        """Take a file from elsewhere on this disk."""
        check_length(path)
        self.make_folder(path.rpartition("/")[0])
        if path in self._folders:
            raise _both(path)
        self.reservation.used += Space(self.reservation.on_disk(size_bytes), 1)
        os.rename(source, f"{self.root}/{path}")

    def make_executable(self, path: str) -> None:
        with self._unsharing:
            os.chmod(full := f"{self.root}/{path}", os.lstat(full).st_mode | 0o111)

    def write(self, path: str, chunks: Content) -> list[Range]:
        """Write a whole file, in place of any earlier one."""
        self._clear(path)
        fd = os.open(f"{self.root}/{path}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444)
        return self._fill(fd, path, 0, chunks)

    def write_at(self, path: str, offset: int, chunks: Content) -> list[Range]:
        """Write some of a file: from the start of one of its ranges on, or within one."""
        check_length(path)
        self.make_folder(path.rpartition("/")[0])
        self._make_writable(path)
        fd = os.open(f"{self.root}/{path}", os.O_WRONLY | os.O_CREAT, 0o644)
        return self._fill(fd, path, offset, chunks)

    def _make_writable(self, path: str) -> None:
        """Make a file writable. One that an older copy shares first gets an inode of its own."""
        full, aside = f"{self.root}/{path}", f"{self.root}.copy"
        with self._unsharing, contextlib.suppress(FileNotFoundError):
            self._writable.add(path)
            if (found := os.lstat(full)).st_nlink > 1:
                shutil.copyfile(full, aside)
                os.rename(aside, full)
            os.chmod(full, found.st_mode | 0o200)

    def hard_link(self, path: str, target: str) -> list[Range]:
        if not os.path.isfile(f"{self.root}/{target}"):
            raise NodestageError(
                f"{path!r} is a hard link to {target!r}, which the archive lacks. Pack it again."
            )
        if path != target:
            self._clear(path)
            os.link(f"{self.root}/{target}", f"{self.root}/{path}")
        ranges: list[Range] = []
        with open(f"{self.root}/{path}", "rb") as file:
            while (data := file.read(RANGE_BYTES)) or not ranges:
                ranges.append((path, len(ranges) * RANGE_BYTES, len(data), checksums.crc32(data)))
        return ranges

    def _clear(self, path: str) -> None:
        check_length(path)
        self.make_folder(path.rpartition("/")[0])
        if path in self._folders:
            raise _both(path)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.root}/{path}")
            self.replaced += 1

    def _fill(self, fd: int, path: str, offset: int, chunks: Content) -> list[Range]:
        ranges: list[Range] = []
        length = crc32 = reserved = total = 0
        inodes, turn = int(offset == 0), self._turns[hash(path) % _WRITE_LOCKS]
        try:
            for chunk in chunks:
                total += len(chunk)
                self.reservation.spend(self.reservation.on_disk(total) - reserved, inodes)
                reserved, inodes = self.reservation.on_disk(total), 0
                rest = memoryview(chunk)
                while rest:
                    with turn:
                        count = os.pwrite(fd, rest[: RANGE_BYTES - length], offset + length)
                    crc32 = checksums.crc32(rest[:count], crc32)
                    length, rest = length + count, rest[count:]
                    if length == RANGE_BYTES:
                        ranges.append((path, offset, length, crc32))
                        self.large_writes.append(Written(path, offset, length))
                        offset, length, crc32 = offset + length, 0, 0
        finally:
            os.close(fd)
        if inodes:
            self.reservation.spend(0, inodes)
        if length >= _LARGE_WRITE_BYTES:
            self.large_writes.append(Written(path, offset, length))
        if length or not ranges:
            ranges.append((path, offset, length, crc32))
        return ranges

    def seal(self, contents: Contents, empty_folders: list[str]) -> None:
        """Add the links, count the files against the ledger, and make the folders read-only."""
        for folder in (*contents.folders, *empty_folders):
            self.make_folder(folder)
        for path in contents.links:
            self.make_folder(path.rpartition("/")[0])
        for path, target in contents.links.items():
            self._clear(path)
            os.symlink(target, self.root / path)
        for path, target in contents.links.items():
            if not Path(os.path.realpath(self.root / path)).is_relative_to(self.root):
                raise leads_out(path, target)
        for path in self._writable:
            with contextlib.suppress(FileNotFoundError):
                os.chmod(full := f"{self.root}/{path}", os.lstat(full).st_mode & 0o111 | 0o444)
        names = 0
        for folder in self._folders:
            names += len(os.listdir(f"{self.root}/{folder}"))
            os.chmod(f"{self.root}/{folder}", 0o555)
        if names != contents.files + len(contents.links) + len(self._folders) - 1:
            raise TransientError(f"Something else changed {self.root} while it was being filled.")


def _both(path: str) -> NodestageError:
    if not path:
        return NodestageError("a file in it has no name. Pack it again.")
    return NodestageError(f"{path!r} is both a folder and a file or link. Rename one of them.")
