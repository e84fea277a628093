"""Finding what has changed in one node's `{checkpoints}`, at a cost that old files do not raise.

Each scan looks at the files that are open or have lately changed, at the folders around them, and
at a few of the rest in turn. A folder is listed again only when its own time has changed.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import time
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nodestage.output.layout import Kind, Layout, may_be_pointer
from nodestage.protocol.checkpoints import FileChange, Pointer, Stamp

# How many paths are looked at in every scan: of those that a script writes once, such as numbered
# checkpoints, and of those that it may write again at any time, such as `last.pt`.
_RECENT_WRITTEN_ONCE, _RECENT_WRITTEN_AGAIN = 128, 4096
_OLD_PER_SCAN = 128
_SMALL_FOLDER = 256  # when such a one changes, a file in it may have been replaced by a rename
_POINTER_BYTES = _TAIL_BYTES = 4096
# A change this soon after a folder's last one may leave its time the same.
_FINE_TIME_S, _COARSE_TIME_S = 0.02, 2.0


def stamp_of(found: os.stat_result) -> Stamp:
    return found.st_size, found.st_mtime_ns, found.st_ino


@dataclass
class _File:
    stamp: Stamp
    is_open: bool = False
    at_rest: bool = False  # two scans in a row have found it closed and the same
    tail: int | None = None  # the checksum of its last bytes, when it was at rest


@dataclass
class _Folder:
    mtime_ns: int = -1
    names: set[str] = field(default_factory=set)
    sure_at: float | None = None  # it is listed once more after this time


class FolderScanner:
    def __init__(self, folder: Path, layout: Layout) -> None:
        self._root = str(folder)
        self._layout = layout
        self._files: dict[str, _File] = {}
        self._folders: dict[str, _Folder] = {"": _Folder()}
        self._restless: set[str] = set()
        self._written_once: dict[str, None] = {}  # these two have the most recent last
        self._written_again: dict[str, None] = {}
        self._turns: deque[str] = deque()
        self._open: Collection[str] = ()
        self._looked: set[str] = set()
        self._changes: list[FileChange] = []
        self._earlier_changes = 0

    @property
    def change_count(self) -> int:
        """How many changes have been found. Other threads see it rise during a long scan."""
        return self._earlier_changes + len(self._changes)

    def paths(self) -> list[str]:
        """List the files. Any thread may call it."""
        return list(self._files)

    def stamp(self, path: str) -> Stamp | None:
        return file.stamp if (file := self._files.get(path)) else None

    def note_restored(self) -> dict[str, Stamp]:
        """Take the folder as it is now for unchanged, and return its files."""
        self.scan((), everything=True)
        for path in self._restless:
            self._files[path].at_rest = True
        self._restless.clear()
        return {path: file.stamp for path, file in self._files.items()}

    def scan(self, open_paths: Collection[str], *, everything: bool = False) -> list[FileChange]:
        """Return the changes: writes from the oldest on, and then deletions."""
        self._open, self._looked = open_paths, set()
        self._earlier_changes, self._changes = self.change_count, []
        if everything:
            paths = {*self._folders, *self._files}
        else:
            recent = (*self._restless, *self._written_once, *self._written_again)
            around_open = (above for path in open_paths for above in _with_folders(path))
            paths = {"", *recent, *around_open, *self._next_old()}
        for path in sorted(paths):
            if path in self._files or path in self._folders:
                self._look(path)
        return sorted(self._changes, key=lambda c: (not c.stamp, c.stamp[1] if c.stamp else 0))

    def _next_old(self) -> Iterator[str]:
        if not self._turns:
            self._turns.extend(itertools.chain(self._folders, self._files))
        return (self._turns.popleft() for _ in range(min(_OLD_PER_SCAN, len(self._turns))))

    def _look(self, path: str) -> None:
        if path in self._looked:
            return
        self._looked.add(path)
        try:
            found = os.lstat(f"{self._root}/{path}")
            if stat.S_ISDIR(found.st_mode):
                self._look_in(path, found.st_mtime_ns)
            elif stat.S_ISLNK(found.st_mode):
                self._look_at_link(path, found)
            elif stat.S_ISREG(found.st_mode):
                self._look_at_file(path, stamp_of(found))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            self._forget(path)
            # It may be back before its folder is next listed, and must then count as new.
            above, _, name = path.rpartition("/")
            if folder := self._folders.get(above):
                folder.names.discard(name)
                folder.sure_at = 0.0

    def _look_in(self, path: str, mtime_ns: int) -> None:
        if path in self._files:
            self._forget(path)
        folder, now = self._folders.setdefault(path, _Folder()), time.monotonic()
        changed = mtime_ns != folder.mtime_ns
        if not changed and (folder.sure_at is None or now < folder.sure_at):
            return
        before, folder.names = folder.names, set(os.listdir(f"{self._root}/{path}"))
        unsure_s = _FINE_TIME_S if mtime_ns % 10**9 else _COARSE_TIME_S
        folder.mtime_ns, folder.sure_at = mtime_ns, now + unsure_s if changed else None
        if changed:
            self._keep_watching(path, again=not self._layout.place(f"{path}/_").steps)
        prefix = f"{path}/" if path else ""
        for name in before - folder.names:
            self._forget(prefix + name)
        for name in folder.names - (set() if len(before) <= _SMALL_FOLDER else before):
            if name not in before or prefix + name not in self._folders:
                self._look(prefix + name)

    def _look_at_link(self, path: str, found: os.stat_result) -> None:
        """A link to a file within a checkpoint counts as that file. Any other is a pointer."""
        full, place = f"{self._root}/{path}", self._layout.place(path)
        if place.kind is Kind.CHECKPOINT and place.is_named and place.name != place.path:
            with contextlib.suppress(OSError):
                if stat.S_ISREG((target := os.stat(full)).st_mode):
                    return self._look_at_file(path, stamp_of(target))
        if self.stamp(path) != (stamp := stamp_of(found)):
            if path in self._folders:
                self._forget(path)
            pointer = Pointer(os.readlink(full), is_link=True)
            self._files[path] = _File(stamp, at_rest=True)
            self._changes.append(FileChange(path, stamp, anew=True, pointer=pointer))
            self._keep_watching(path, again=True)

    def _look_at_file(self, path: str, stamp: Stamp) -> None:
        if path in self._folders:
            self._forget(path)
        known, is_open = self._files.get(path), path in self._open
        if known and (known.stamp, known.is_open) == (stamp, is_open):
            if not (known.at_rest or is_open):
                known.at_rest, known.tail = True, self._tail_of(path, stamp[0])
                self._restless.discard(path)
            return
        if known and known.stamp == stamp:
            known.is_open, anew = is_open, False
        else:
            anew = self._is_written_anew(path, known, stamp)
            self._files[path] = _File(stamp, is_open)
        self._restless.add(path)
        place = self._layout.place(path)
        self._keep_watching(path, again=place.kind is not Kind.RESULT and not place.steps)
        pointer = None if is_open else self._pointer_in(path, stamp[0])
        self._changes.append(FileChange(path, stamp, is_open, anew, pointer))

    def _is_written_anew(self, path: str, known: _File | None, stamp: Stamp) -> bool:
        """Tell a file that is replaced or rewritten from one that is still growing."""
        if known is None or known.stamp[2] != stamp[2]:
            return True
        size = known.stamp[0]
        if stamp[0] < size or not known.at_rest:
            return stamp[0] < size and not known.is_open
        return stamp[0] == size or known.tail is None or known.tail != self._tail_of(path, size)

    def _tail_of(self, path: str, size: int) -> int | None:
        if self._layout.place(path).kind is not Kind.CHECKPOINT:
            return None
        with contextlib.suppress(OSError), open(f"{self._root}/{path}", "rb") as file:
            file.seek(start := max(size - _TAIL_BYTES, 0))
            return zlib.crc32(file.read(size - start))
        return None

    def _pointer_in(self, path: str, size: int) -> Pointer | None:
        if size <= _POINTER_BYTES and (may_be_pointer(path) or self._layout.is_marker(path)):
            with contextlib.suppress(OSError, UnicodeDecodeError):
                return Pointer(Path(self._root, path).read_bytes()[:_POINTER_BYTES].decode())
        return None

    def _keep_watching(self, path: str, *, again: bool) -> None:
        recent = self._written_again if again else self._written_once
        for each in _with_folders(path):
            if each == path or each not in self._written_again:
                recent.pop(each, None)
                recent[each] = None
        while len(recent) > (_RECENT_WRITTEN_AGAIN if again else _RECENT_WRITTEN_ONCE):
            del recent[next(iter(recent))]

    def _forget(self, path: str) -> None:
        if self._files.pop(path, None):
            self._changes.append(FileChange(path, None))
        if folder := self._folders.pop(path, None):
            for name in folder.names:
                self._forget(f"{path}/{name}" if path else name)
        self._folders.setdefault("", _Folder())
        self._restless.discard(path)
        self._written_once.pop(path, None)
        self._written_again.pop(path, None)


def _with_folders(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]
