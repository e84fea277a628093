"""A path on any mounted file system."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Generator, Iterator
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.stores.base import CHUNK_BYTES, EVERYTHING, FileInfo, Listing, Search, WritableStore
from nodestage.stores.concurrency import Concurrency
from nodestage.system.files import remove_tree, sync_path
from nodestage.system.parallel import in_parallel

SCRAP = re.compile(r"\.[0-9a-f]{32}\.tmp")  # the name of a file until it is whole
_AT_ONCE = 32
_STATS_AT_A_TIME = 2000
_SLOW_STATS, _SLOW_STAT_S = 4, 0.0002


def _version(found: os.stat_result) -> str:
    # The change time catches a rewrite that kept the size and put the old mtime back.
    # `node/transfer/copier.py` makes the same text.
    return f"{found.st_size}-{found.st_mtime_ns}-{found.st_ctime_ns}"


class LocalStore(WritableStore):
    is_local = True

    def __init__(self, path: str) -> None:
        self.url = os.path.abspath(path)
        self.concurrency = Concurrency(_AT_ONCE, adapts=False)

    @property
    def identity(self) -> str:
        return os.path.realpath(self.url)

    def at(self, path: str) -> LocalStore:
        return LocalStore(self.url_of(path))

    def scan(self, search: Search = EVERYTHING) -> Listing:
        with self._errors("list"):
            found = os.stat(self.url)
        listing = Listing([], [])
        self._add("", found, listing, search, ())
        return listing

    def _add(
        self,
        path: str,
        found: os.stat_result | OSError,
        into: Listing,
        search: Search,
        parents: tuple[tuple[int, int], ...],
    ) -> None:
        """List a file or a folder. Links are followed, or the copy would lead to the source."""
        is_folder = not isinstance(found, OSError) and stat.S_ISDIR(found.st_mode)
        if path and not search.wants(f"{path}/" if is_folder else path):
            return
        if isinstance(found, OSError):
            raise self._unlisted(path, found) from found
        if stat.S_ISREG(found.st_mode):
            into.files.add(path, found.st_size, _version(found))
            return
        if not is_folder:
            raise NodestageError(
                f"{self.url_of(path)} is a device, socket or pipe. Name it in `exclude`."
            )
        if (found.st_dev, found.st_ino) in parents:
            raise NodestageError(
                f"{self.url_of(path)} links to a folder that contains it. Remove the link."
            )
        prefix, add, others = f"{path}/" if path else "", into.files.add, []
        with self._errors("list", path):
            folder = os.open(self.url_of(path), os.O_RDONLY | os.O_DIRECTORY)
            try:
                names = os.listdir(folder)
                for name, facts in zip(names, self._stat_all(folder, names), strict=True):
                    if not isinstance(facts, OSError) and stat.S_ISREG(facts.st_mode):
                        add(prefix + name, facts.st_size, _version(facts))
                    else:
                        others.append((prefix + name, facts))
            finally:
                os.close(folder)
        if not names and path:
            into.empty_folders.append(path)
        for child, facts in others:
            self._add(child, facts, into, search, (*parents, (found.st_dev, found.st_ino)))

    def _stat_all(self, folder: int, names: list[str]) -> Iterator[os.stat_result | OSError]:
        """Stat each name; many at once, if the first few show that each waits for a network."""

        def look_at(name: str) -> os.stat_result | OSError:
            try:
                return os.stat(name, dir_fd=folder)
            except OSError as error:
                return error

        for at in range(0, len(names), _STATS_AT_A_TIME):
            found, rest = [], iter(names[at : at + _STATS_AT_A_TIME])
            for name in itertools.islice(rest, _SLOW_STATS):
                began = time.perf_counter()
                found.append(look_at(name))
                if time.perf_counter() - began < _SLOW_STAT_S and len(found) > 1:
                    break
            else:
                found += in_parallel(look_at, list(rest), _AT_ONCE)
            yield from [*found, *map(look_at, rest)]

    def _unlisted(self, path: str, error: OSError) -> NodestageError:
        full = self.url_of(path)
        if not isinstance(error, FileNotFoundError):
            return self._explain(error, f"Cannot list {full}")
        if os.path.islink(full):
            return NodestageError(f"{full} is a broken link. Mend it, or name it in `exclude`.")
        return self.changed(path)

    def read(self, file: FileInfo, start: int, end: int | None) -> Generator[bytes]:
        with self._errors("read", file.path):
            try:
                fd = os.open(self.url_of(file.path), os.O_RDONLY)
            except FileNotFoundError:
                if file.version:
                    raise self.changed(file.path) from None
                raise
            try:
                while end is None or start < end:
                    wanted = CHUNK_BYTES if end is None else min(CHUNK_BYTES, end - start)
                    chunk = os.pread(fd, wanted, start)
                    found = os.fstat(fd)
                    if file.size not in (None, found.st_size) or file.version not in (
                        "",
                        _version(found),
                    ):
                        raise self.changed(file.path)
                    if not chunk:
                        break
                    start += len(chunk)
                    yield chunk
            finally:
                os.close(fd)

    def is_executable(self, path: str) -> bool:
        with self._errors("read", path):
            return bool(os.stat(self.url_of(path)).st_mode & stat.S_IXUSR)

    def put(self, path: str, content: bytes | Path) -> None:
        with self._errors("write", path), self._written_aside(path, content) as aside:
            os.replace(aside, self.url_of(path))

    def create(self, path: str, content: bytes) -> bool:
        with self._errors("write", path), self._written_aside(path, content) as aside:
            try:
                _link_or_create(aside, self.url_of(path), content)
            except FileExistsError:
                return False
        return True

    @contextlib.contextmanager
    def _written_aside(self, path: str, content: bytes | Path) -> Generator[Path]:
        folder = Path(self.url_of(path)).parent
        _make_folder(folder)
        aside = folder / f".{uuid.uuid4().hex}.tmp"
        try:
            if isinstance(content, Path):
                shutil.copyfile(content, aside)
            else:
                aside.write_bytes(content)
            sync_path(aside)
            yield aside
            sync_path(folder)
        finally:
            aside.unlink(missing_ok=True)

    def names(self, folder: str) -> list[str]:
        with self._errors("list", folder), contextlib.suppress(FileNotFoundError):
            return sorted(os.listdir(self.url_of(folder)))
        return []

    def files_in(self, folder: str) -> list[FileInfo]:
        found = []
        with self._errors("list", folder):
            for at, _, names in os.walk(root := self.url_of(folder)):
                for path in (os.path.join(at, name) for name in names):
                    with contextlib.suppress(FileNotFoundError):
                        found.append(FileInfo(path[len(root) + 1 :], os.stat(path).st_size, ""))
        return found

    def remove(self, path: str) -> None:
        with self._errors("remove", path):
            remove_tree(self.url_of(path))

    def move(self, path: str, to: str) -> None:
        with self._errors("move", path):
            if os.path.isdir(self.url_of(path)) and os.path.isdir(self.url_of(to)):
                for name in self.names(path):
                    self.move(f"{path}/{name}", f"{to}/{name}")
                os.rmdir(self.url_of(path))
            elif os.path.lexists(self.url_of(path)):
                _make_folder(Path(self.url_of(to)).parent)
                os.rename(self.url_of(path), self.url_of(to))


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_path(folder.parent)


def _link_or_create(aside: Path, target: str, content: bytes) -> None:
    """Create `target` by a hard link, which is exclusive even on NFS and never half-written."""
    try:
        os.link(aside, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        with open(target, "xb") as file:
            file.write(content)
        sync_path(target)
