"""Storing a file that grows, such as a log, without sending its beginning again and again.

The writer cuts it into segments: NAME is the first, and NAME.from-OFFSET each later one. At a
path they are appended to NAME. Other stores cannot append, so there they lie side by side until
`join` makes NAME of them. Segments may overlap, so every call can be repeated after a kill.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nodestage.errors import NotFound
from nodestage.stores.base import WritableStore
from nodestage.stores.retries import retrying

_SEGMENT = re.compile(r"(.*)\.from-(\d{12,})", re.DOTALL)


def segment_name(name: str, offset: int) -> str:
    return f"{name}.from-{offset:012d}" if offset else name


def _parse(name: str) -> tuple[str, int]:
    found = _SEGMENT.fullmatch(name)
    return (found[1], int(found[2])) if found else (name, 0)


def whole_name(name: str) -> str:
    return _parse(name)[0]


def put(store: WritableStore, folder: str, segment: Path) -> None:
    """Store a segment under its own name, or append what is new of it. Put them in order."""
    name, offset = _parse(segment.name)
    if not (store.is_local and _append(store.url_of(f"{folder}/{name}"), segment, offset)):
        retrying(lambda: store.put(f"{folder}/{segment.name}", segment))


def _append(target: str, segment: Path, offset: int) -> bool:
    """Return False if the file does not reach `offset`, or cannot be written in place."""
    with contextlib.suppress(OSError), open(target, "r+b") as file, segment.open("rb") as source:
        if (end := file.seek(0, os.SEEK_END)) >= offset:
            source.seek(end - offset)
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
            return True
    return False


def _later_offsets(store: WritableStore, path: str) -> list[int]:
    folder, _, name = path.rpartition("/")
    found = map(_parse, retrying(lambda: store.names(folder)))
    return sorted(offset for of, offset in found if of == name and offset)


def _contents(store: WritableStore, path: str, later_offsets: list[int]) -> Iterator[bytes]:
    end = 0
    for offset in (0, *later_offsets):
        content = retrying(functools.partial(store.get, segment_name(path, offset)))
        yield content[max(end - offset, 0) :]
        end = max(end, offset + len(content))


def read(store: WritableStore, path: str) -> bytes:
    """Return all of the file that is stored, joined or not."""
    with contextlib.suppress(NotFound):  # a segment is gone if it was joined meanwhile
        return b"".join(_contents(store, path, _later_offsets(store, path)))
    return b"".join(_contents(store, path, _later_offsets(store, path)))


def join(store: WritableStore, path: str, temporary: Path) -> bool:
    """Make one file of the segments. Return False if `temporary` has too little room for it."""
    if not (offsets := _later_offsets(store, path)):
        return True
    if shutil.disk_usage(temporary).free < 2 * offsets[-1]:
        return False
    with tempfile.NamedTemporaryFile(dir=temporary) as whole:
        whole.writelines(_contents(store, path, offsets))
        whole.flush()
        retrying(lambda: store.put(path, Path(whole.name)))
    for offset in offsets:
        retrying(functools.partial(store.remove, segment_name(path, offset)))
    return True
