"""Warning of files that a script writes in its working directory, which is not kept."""

from __future__ import annotations

import collections
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from nodestage.node.journal import Journal
from nodestage.node.ranks.workspace import Workspace
from nodestage.system.deadline import Deadline
from nodestage.system.units import format_size

_FIRST_LOOK_S, _RAREST_LOOK_S = 2.0, 60.0
_MOST_LOOKED_AT = 100_000
_MOST_NAMED = 5
_GROWTH_WORTH_A_WARNING = 100  # a small log must not use up the warning that a model deserves
# What tools make again by themselves.
_NO_LOSS = re.compile(
    r"__pycache__|\.cache|\.\w+_cache|\.(ipynb_checkpoints|nv|triton|venv|eggs|git)|\.nfs\w+"
    r"|.*\.(pyc|pyo|lock|pid|egg-info|nbi|nbc)"
)


class StrayFiles:
    """Compares the working directory with the code that was shipped."""

    def __init__(self, workspace: Workspace, journal: Journal) -> None:
        self._workspace = workspace
        self._journal = journal
        self._pause: Deadline | None = None  # from the ranks' start
        self._warned_of_bytes = 0

    @property
    def is_due(self) -> bool:
        self._pause = self._pause or Deadline(_FIRST_LOOK_S)
        return self._pause.expired

    def warn_early(self) -> None:
        """Warn while there is time to change the job: once, and again if they grow a lot."""
        sizes, whole = self._find()
        if sizes.total() > self._warned_of_bytes * _GROWTH_WORTH_A_WARNING:
            self._warned_of_bytes = max(sizes.total(), 1 << 20)
            self._warn(
                "the script writes in its working directory, which is not kept", sizes, whole
            )
        self._pause = Deadline(min(2 * self._pause.limit_s if self._pause else 0, _RAREST_LOOK_S))

    def warn_at_end(self) -> None:
        sizes, whole = self._find()
        if sizes:
            self._warn("discarding what the script wrote in its working directory", sizes, whole)

    def _warn(self, what: str, sizes: collections.Counter[str], whole: bool) -> None:
        names = ", ".join(name for name, _ in sizes.most_common(_MOST_NAMED))
        more = f" and {len(sizes) - _MOST_NAMED:,} more" if len(sizes) > _MOST_NAMED else ""
        size = ("" if whole else "over ") + format_size(sizes.total())
        remedy = "To keep such files, have it write them under {checkpoints}."
        self._journal.notice(f"{what}: {names}{more} ({size}). {remedy}", warning=True)

    def _find(self) -> tuple[collections.Counter[str], bool]:
        """Return the bytes written under each top-level name, and whether all were counted."""
        sizes: collections.Counter[str] = collections.Counter()
        code, shipped = self._workspace.code, self._workspace.shipped
        for count, (path, found) in enumerate(_files_under(code)):
            if count == len(shipped) + _MOST_LOOKED_AT:
                return sizes, False
            if found.st_size and shipped.get(path) != (found.st_size, found.st_mtime_ns):
                top, slash, _ = str(path.relative_to(code)).partition("/")
                sizes[top + slash] += found.st_size
        return sizes, True


def _files_under(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield the plain files that would be a loss. Links are not followed, and files may vanish."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _NO_LOSS.fullmatch(name)]
        for path in (Path(parent, name) for name in names if not _NO_LOSS.fullmatch(name)):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    yield path, path.stat()
