"""Finding where the members of an uncompressed tar lie, so that they can be read in place."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterator

from nodestage.errors import NodestageError
from nodestage.node.archives import tar_headers as kinds
from nodestage.node.archives.tar_headers import read_headers

_MOST_LINK_HOPS = 8
_FILES = (kinds.FILE, kinds.OLD_FILE, kinds.CONTIGUOUS_FILE)

Located = tuple[str, tuple[int, int]]  # a path, with its offset in the file and its length


def index_tar(
    file: str, start: int, length: int, shown: str, on_progress: Callable[[], None]
) -> Iterator[Located]:
    """Yield each file of the tar that begins at `start` in `file`.

    A path may come again, and then replaces the earlier one. Concatenated tars are read on.
    """
    fd = os.open(file, os.O_RDONLY)
    try:
        yield from _index(_FileRange(fd, start, length), on_progress)
    except ValueError as error:
        raise NodestageError(
            f"{shown} is not a whole tar: {error}. Download or pack it again."
        ) from None
    finally:
        os.close(fd)


class _FileRange:
    """Some bytes of an open file, which are read only where they are sliced."""

    def __init__(self, fd: int, start: int, length: int) -> None:
        self._fd, self.start, self.length = fd, start, length

    def __getitem__(self, where: slice) -> bytes:
        size = max(min(where.stop, self.length) - where.start, 0)
        return os.pread(self._fd, size, self.start + where.start)


def _index(tar: _FileRange, on_progress: Callable[[], None]) -> Iterator[Located]:
    links: dict[str, str] = {}
    yield from _files(tar, links, on_progress)
    for path, linked in links.items():
        for _ in range(_MOST_LINK_HOPS):
            linked = links.get(linked, linked)
        links[path] = linked
    # The links' targets are found in a second pass, so that no tar's members are held in memory.
    if targets := set(links.values()):
        found = {path: at for path, at in _files(tar, {}, on_progress) if path in targets}
        yield from ((path, found[linked]) for path, linked in links.items() if linked in found)


def _files(
    tar: _FileRange, links: dict[str, str], on_progress: Callable[[], None]
) -> Iterator[Located]:
    """Yield the regular files, and add the links' targets to `links`."""
    for kind, name, target, offset, size, _ in read_headers(tar, tar.length):
        if kind in _FILES:
            yield _clean(name), (tar.start + offset, size)
        elif kind in (kinds.HARD_LINK, kinds.SYMBOLIC_LINK):
            path = _clean(name)
            beside = posixpath.dirname(path) if kind == kinds.SYMBOLIC_LINK else ""
            links[path] = _clean(posixpath.join(beside, os.fsdecode(target)))
        elif kind == kinds.SPARSE:
            raise ValueError(f"{_clean(name)} is stored sparse, which needs `unpack: nested`")
        on_progress()


def _clean(path: bytes | str) -> str:
    return posixpath.normpath("/" + os.fsdecode(path)).lstrip("/")
