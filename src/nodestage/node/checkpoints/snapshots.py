"""Making a node's private copy of a checkpoint, since a script may change its own at any time."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.node.checkpoints.scanner import stamp_of
from nodestage.protocol.checkpoints import CommitFile, Snapshot, SnapshotPlan, SnapshotStatus, Stamp
from nodestage.system.cgroups import usable_cpus
from nodestage.system.checksums import crc32_of
from nodestage.system.files import clone_file, copy_file, remove_tree
from nodestage.system.parallel import in_parallel
from nodestage.system.units import format_size

_LARGEST_EXTRA_BYTES = 64 << 20
_MOST_CHECKSUMMED_AT_ONCE = 4  # the ranks need the other cores
# Where one checkpoint names another: in its JSON, or in the pickle at the start of a torch file.
_MAY_MENTION = re.compile(r".*\.(json|ya?ml|txt|ckpt|pt|pth|pth\.tar)")
_SEARCHED_BYTES, _SEARCHED_FILES, _MOST_WORDS = 2 << 20, 16, 64


class Snapshotter:
    def __init__(self, folder: Path, aside: Path, *, move: bool) -> None:
        """With `move`, a snapshot takes the files away from the script and needs no copy."""
        self.restored: Mapping[str, Stamp] = {}
        self.writers_ended = False
        self._folder = folder
        self._aside = aside
        self._move = move

    def take(self, plan: SnapshotPlan, target: Path) -> Snapshot:
        """Copy the files to `target`, unless any is no longer as the plan says."""
        aside = self._aside
        remove_tree(aside)
        if not self._is_unchanged(plan):
            return Snapshot(SnapshotStatus.STALE)
        try:
            self._require_space(plan)
            aside.mkdir()
            for path, (local, _) in plan.files.items():
                self._duplicate(local, path)
            paths = [*plan.files, *filter(self._duplicate_extra, plan.extras)]
        except (FileNotFoundError, NotADirectoryError):
            paths = []
        except OSError:
            remove_tree(aside)
            raise
        if len(paths) < len(plan.files) or not self._is_unchanged(plan):
            remove_tree(aside)
            return Snapshot(SnapshotStatus.STALE)
        files = in_parallel(self._describe, paths, min(usable_cpus(), _MOST_CHECKSUMMED_AT_ONCE))
        mentions = _mentions(aside, files, plan.series)
        aside.rename(target)
        for name in {path.partition("/")[0] for path in paths} if self._move else ():
            remove_tree(self._folder / name)
        return Snapshot(SnapshotStatus.TAKEN, files, mentions)

    def is_as_restored(self, path: str) -> bool:
        return self._is_unchanged(SnapshotPlan({path: (path, None)}))

    def _describe(self, path: str) -> CommitFile:
        return CommitFile(path, (self._aside / path).stat().st_size, crc32_of(self._aside / path))

    def _is_unchanged(self, plan: SnapshotPlan) -> bool:
        try:
            return all(
                stamp_of((self._folder / local).stat()) == (stamp or self.restored.get(local))
                for local, stamp in plan.files.values()
            )
        except (FileNotFoundError, NotADirectoryError):
            return False

    @property
    def _may_link(self) -> bool:
        return self._move or self.writers_ended

    def _require_space(self, plan: SnapshotPlan) -> None:
        """Refuse a copy that would fill the disk, and so fail the script's next write too."""
        size_bytes = sum((self._folder / local).stat().st_size for local, _ in plan.files.values())
        free_bytes = shutil.disk_usage(self._folder).free
        if size_bytes > free_bytes and not (self._may_link or self._can_clone(plan)):
            name = min(plan.files).partition("/")[0]
            raise NodestageError(
                f"{name} cannot be uploaded until its copy has room: it needs "
                f"{format_size(size_bytes)}, and {format_size(free_bytes)} is free. Free some "
                "space on `cluster.scratch`, or lower `cluster.cache_limit`."
            )

    def _can_clone(self, plan: SnapshotPlan) -> bool:
        try:
            return clone_file(self._folder / plan.files[min(plan.files)][0], self._aside)
        finally:
            self._aside.unlink(missing_ok=True)

    def _duplicate(self, local: str, path: str) -> None:
        source, target = self._folder / local, self._aside / path
        target.parent.mkdir(parents=True, exist_ok=True)
        if self._may_link and not source.is_symlink():
            with contextlib.suppress(OSError):  # not every file system has hard links
                os.link(source, target)
                return
        copy_file(source, target)

    def _duplicate_extra(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            if (self._folder / path).stat().st_size <= _LARGEST_EXTRA_BYTES:
                self._duplicate(path, path)
                return True
        return False


def _mentions(folder: Path, files: list[CommitFile], series: list[str]) -> list[str]:
    """Return the words in the smallest files that look like the names of checkpoints."""
    if not series:
        return []
    names = re.compile(os.fsencode("|".join(series)))
    smallest = sorted((f for f in files if _MAY_MENTION.fullmatch(f.path)), key=lambda f: f.size)
    words: dict[bytes, None] = {}
    for file in smallest[:_SEARCHED_FILES]:
        with (folder / file.path).open("rb") as content:
            words |= dict.fromkeys(names.findall(content.read(_SEARCHED_BYTES)))
    return [os.fsdecode(word) for word in words][:_MOST_WORDS]
