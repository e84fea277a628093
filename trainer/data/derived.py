"""What is made from a dataset once and kept beside it: indexes, checks and shrunk images.

For a cached copy that is the entry's `derived/` folder, which is counted and evicted with it.

lock             held by the one process that is making something; touched as it advances
NAME/            a product, which appears whole by a rename
NAME/made.json   the size of each file that it needs, and the checksum of each small one
unpacked/        compressed shards, decompressed
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import functools
import json
import os
import tempfile
import time
import zlib
from collections.abc import Callable, Generator, Iterable
from pathlib import Path

from nodestage.errors import NodestageError, explain
from nodestage.protocol.codec import digest
from nodestage.system.files import Lock, remove_tree, sync_path
from nodestage.system.units import format_size

OnProgress = Callable[[str], None]  # called with what is being done, whenever that has advanced

FORMAT = 1
_MAKER_SILENT_S = 900
_CHECKED_BYTES = 256 << 20
_CHUNK_BYTES = 1 << 20
_MARGIN_BYTES = 64 << 20  # for checkpoints' and logs' sake


class DerivedDiskFull(NodestageError):
    """The disk has no room. That says nothing of the data, so it is not stored as a finding."""


def no_progress(activity: str) -> None:
    pass


@functools.cache
def _temporary() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="nodestage-derived-"))
    owner = os.getpid()
    atexit.register(lambda: remove_tree(folder) if os.getpid() == owner else None)
    return folder


class Derived:
    """Makes each product of one dataset once, however many processes ask for it."""

    def __init__(
        self, dataset: Path, on_progress: OnProgress = no_progress, folder: Path | None = None
    ) -> None:
        """Outside a cache, products last only for this process: such a folder may change.

        A stream has a `folder` of its own for them.
        """
        self.root = dataset.resolve()
        self._on_progress = on_progress
        self._touched_at, self._holds_lock = 0.0, False
        above = (self.root, *self.root.parents)
        copy = next((p for p in above if p.name == "data" and _is_entry(p.parent)), None)
        self.folder = folder or (
            copy.with_name("derived") if copy else Path(tempfile.mkdtemp(dir=_temporary()))
        )
        self._within = str(self.root if folder else self.root.relative_to(copy or self.root))

    def product(
        self, kind: str, key: object, activity: str, make: Callable[[Path], Iterable[Path] | None]
    ) -> Path:
        """The product's folder. `make` fills a new one, and returns any other files it needs."""
        folder = self.folder / f"{kind}-{digest([FORMAT, self._within, key])}"
        if _is_whole(folder):
            return folder
        try:
            with self._locked(activity):
                if not _is_whole(folder):
                    self._make(folder, make)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise explain(error, f"Cannot finish {activity}") from error
            raise self._no_room(f"{activity.capitalize()} filled the disk") from None
        return folder

    def advanced(self, activity: str) -> None:
        """Report progress, also to the processes that wait for the lock. For `make` to call."""
        self._on_progress(activity)
        if self._holds_lock and time.monotonic() - self._touched_at > 0.5:
            self._touched_at = time.monotonic()
            os.utime(self.folder / "lock")

    def require_room(self, size_bytes: float, what: str) -> None:
        usage = os.statvfs(self.folder)
        free = usage.f_bavail * usage.f_frsize - _MARGIN_BYTES
        if size_bytes > free:
            free_text = format_size(max(free, 0))
            raise self._no_room(f"{what} needs {format_size(size_bytes)}, and {free_text} is free")

    def unpacked(self, key: str, chunks: Iterable[bytes]) -> Path:
        """Write the chunks to a file in `unpacked/`. Only for `make`, which holds the lock."""
        target, aside = self.folder / "unpacked" / digest(key), self.folder / ".unpacking"
        target.parent.mkdir(exist_ok=True)
        with aside.open("wb") as file:
            for chunk in chunks:
                self.require_room(len(chunk), f"The next part of {key}, decompressed,")
                file.write(chunk)
                self.advanced("indexing")
        sync_path(aside)
        return aside.rename(target)

    def _no_room(self, problem: str) -> DerivedDiskFull:
        return DerivedDiskFull(
            f"{problem} in {self.folder}. Free some space, as with `nodestage cache evict`, "
            "or point `cluster.scratch` at a larger disk."
        )

    def _make(self, folder: Path, make: Callable[[Path], Iterable[Path] | None]) -> None:
        aside = self.folder / ".making"
        for path in (folder, aside):
            remove_tree(path)
        aside.mkdir()
        try:
            others = list(make(aside) or ())
            needs = {os.path.relpath(p, aside): [p.stat().st_size, None] for p in others}
            for path in aside.iterdir():
                sync_path(path)
                size = path.stat().st_size
                needs[path.name] = [size, _crc32(path) if size < _CHECKED_BYTES else None]
            (aside / "made.json").write_text(json.dumps({"version": FORMAT, "needs": needs}))
            aside.rename(folder)
        finally:
            remove_tree(aside)
            remove_tree(self.folder / ".unpacking")

    @contextlib.contextmanager
    def _locked(self, activity: str) -> Generator[None]:
        self.folder.mkdir(exist_ok=True)
        path, seen, seen_at = self.folder / "lock", None, time.monotonic()
        with Lock(path) as lock:
            while not lock.acquire():
                if seen != (seen := path.stat().st_mtime_ns):
                    seen_at = time.monotonic()
                    self._on_progress(activity)
                if time.monotonic() - seen_at > _MAKER_SILENT_S:
                    raise NodestageError(
                        f"Another process has held {path} for {_MAKER_SILENT_S} s and made no "
                        "progress. End it, and try again."
                    )
                time.sleep(0.02)
            self._holds_lock = True
            try:
                yield
            finally:
                self._holds_lock = False


def _is_entry(folder: Path) -> bool:
    return (folder / "entry.json").is_file() and (folder / "lease").is_file()


def _is_whole(folder: Path) -> bool:
    """Whether a product's files are as they were made. Sites purge old files from scratch disks."""
    try:
        record = json.loads((folder / "made.json").read_text())
        return record["version"] == FORMAT and all(
            (folder / name).stat().st_size == size
            and (crc32 is None or crc32 == _crc32(folder / name))
            for name, (size, crc32) in record["needs"].items()
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _crc32(path: Path) -> int:
    crc32 = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc32 = zlib.crc32(chunk, crc32)
    return crc32
