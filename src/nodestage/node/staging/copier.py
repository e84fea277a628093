"""Copying small files from a path. It also runs as a helper process, clear of the agent's GIL.

So it imports nothing of ours, and little else.
"""

import marshal
import os
import sys
import zlib

CHANGED = -1


def copy_files(source: str, target: str, files: "list[tuple[str, int, str]]") -> "list[int]":
    """Each file's CRC-32. The list ends early, in CHANGED, at one that is not as it was listed."""
    checksums: list[int] = []
    for path, size, version in files:
        try:
            fd = os.open(f"{source}/{path}", os.O_RDONLY)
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
        write_file(f"{target}/{path}", data)
        checksums.append(zlib.crc32(data))
    return checksums


def write_file(path: str, data: "bytes | memoryview") -> bool:
    """True if it took the place of another. That one is unlinked: it may be another copy's too."""
    replaced = False
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444)
    except FileExistsError:
        os.unlink(path)
        fd, replaced = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444), True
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
