"""Copying small files from a path. It also runs as a process of its own, clear of the agent's GIL.

So it imports nothing of ours, and little else.
"""

import marshal
import os
import sys
import zlib

CHANGED = -1
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def copy_files(source: str, target: str, files: "list[tuple[str, int, str]]") -> "list[int]":
    """Copy the files, and return their CRC-32s. At one that is not as listed, end with CHANGED."""
    checksums: list[int] = []
    # Each folder is looked up once, which on a network's file system saves a call for each level.
    opened = None
    folders: list[int] = []
    try:
        for path, size, version in files:
            folder, _, name = path.rpartition("/")
            if folder != opened:
                while folders:
                    os.close(folders.pop())
                for root in (source, target):
                    folders.append(os.open(f"{root}/{folder}", os.O_RDONLY | os.O_DIRECTORY))
                opened = folder
            try:
                fd = os.open(name, os.O_RDONLY, dir_fd=folders[0])
            except FileNotFoundError:
                return [*checksums, CHANGED]
            try:
                data = os.read(fd, size)
                while len(data) < size and (more := os.read(fd, size - len(data))):
                    data += more
                found = os.fstat(fd)
            finally:
                os.close(fd)
            if f"{len(data)}-{found.st_mtime_ns}-{found.st_ctime_ns}" != version:
                return [*checksums, CHANGED]
            write_file(name, data, folders[1], 0o555 if found.st_mode & 0o100 else 0o444)
            checksums.append(zlib.crc32(data))
    finally:
        while folders:
            os.close(folders.pop())
    return checksums


def write_file(
    path: str, data: "bytes | memoryview", folder: "int | None" = None, mode: int = 0o444
) -> bool:
    """Write a file, and say if it replaced one. That is unlinked: another copy may share it."""
    replaced = False
    try:
        fd = os.open(path, _CREATE, mode, dir_fd=folder)
    except FileExistsError:
        os.unlink(path, dir_fd=folder)
        fd, replaced = os.open(path, _CREATE, mode, dir_fd=folder), True
    try:
        written = os.write(fd, data)
        while written < len(data):
            written += os.write(fd, data[written:])
    finally:
        os.close(fd)
    return replaced


def _serve() -> None:
    while size := int.from_bytes(sys.stdin.buffer.read(8), "big"):
        answer: object
        try:
            answer = copy_files(*marshal.loads(sys.stdin.buffer.read(size)))
        except OSError as error:
            answer = (error.errno, error.strerror, error.filename)
        encoded = marshal.dumps(answer)
        sys.stdout.buffer.write(len(encoded).to_bytes(8, "big") + encoded)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
