"""Bringing a job's folder back from `output`, with each checkpoint checked against its record."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nodestage.errors import NodestageError, NotFound, SourceChanged
from nodestage.output.catalog import holds
from nodestage.output.folder import FILES, Output, checkpoint_path
from nodestage.output.layout import Layout
from nodestage.protocol.checkpoints import Commit, CommitFile, Pointer, Restore
from nodestage.stores import FileInfo, transfers
from nodestage.stores.workers import Job, run_all
from nodestage.system.files import remove_tree
from nodestage.system.parallel import within

_SECONDS_PER_FILE = 1.0
_FOLDER_AGE_STEP_S = 2.0  # Hugging Face's Trainer takes folders within a second for equally old


@dataclass
class Restored:
    damaged_url: str | None = None  # a file of the checkpoint itself, so nothing else was restored
    warnings: list[str] = field(default_factory=list)
    damaged_beside: list[str] = field(default_factory=list)  # URLs; `warnings` tells of them too


class Restorer:
    """Fills one folder from `output`."""

    def __init__(self, output: Output, folder: Path, stop: threading.Event) -> None:
        self._output = output
        self._store = output.store
        self._folder = folder
        self._stop = stop
        self._present: Container[tuple[str, str]] = ()
        self.downloaded_bytes = 0  # of checkpoints

    def checkpoints(self, restore: Restore, present: Container[tuple[str, str]] = ()) -> Restored:
        """Download a checkpoint and those beside it, without what is `present`, by id and path."""
        commit, self._present = restore.commit, present
        if url := self._download_commit(commit, commit.files):
            return Restored(url)
        result, taken = Restored(), {file.path for file in commit.files}
        for other in reversed(restore.beside):
            files = [file for file in other.files if file.path not in taken]
            if url := self._download_commit(other, files):
                result.damaged_beside.append(url)
                result.warnings.append(
                    f"{url} is missing or damaged, so {other.name} is not restored"
                )
                for file in files:
                    self._target(file.path).unlink(missing_ok=True)
            else:
                taken |= {file.path for file in files}
        for name in commit.needs:
            if not any(holds(name, path) for path in taken):
                result.warnings.append(f"{commit.name} names {name}, which `output` does not hold")
        return result

    def files(self, wanted: Callable[[str], bool]) -> list[str]:
        """Download those of `output/files` that are wanted. Return those that could not be."""
        files = [file for file in self._output.files() if wanted(file.path)]

        failed: set[str] = set()

        def download(path: str) -> None:
            """Take it as it is now, since a live job may be rewriting it."""
            remote = FileInfo(f"{FILES}/{path}", None, "")
            try:
                transfers.download(self._store, remote, self._emptied(path), 0, None, self._stop)
            except NotFound:
                self._target(path).unlink()
                failed.add(path)
            except (FileExistsError, NotADirectoryError, IsADirectoryError):
                failed.add(path)

        jobs = (functools.partial(download, file.path) for file in files)
        self._run(jobs, [file.size or 0 for file in files])
        return [file.path for file in files if file.path in failed]

    def side_files(self, layout: Layout, commit: Commit) -> None:
        """Download the logs, configs and results, except those that the checkpoint brought.

        One that lies in another checkpoint is left out too, as a script would find that folder.
        """
        brought = {file.path for file in commit.files}

        def is_wanted(path: str) -> bool:
            place = layout.place(path)
            in_absent_one = place.steps and not (self._folder / place.name).exists()
            return place.kind.is_mirrored and not in_absent_one and path not in brought

        self.files(is_wanted)

    def pointers(self, pointers: dict[str, Pointer]) -> None:
        """Write the pointers. Do it last, so that nothing is written through a link."""
        for path, pointer in sorted(
            pointers.items(), key=lambda pair: (pair[1].is_link, -len(pair[0]))
        ):
            if self._is_behind_link(target := self._target(path)):
                raise self._outside(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            remove_tree(target)
            if pointer.is_link:
                target.symlink_to(pointer.text)
            else:
                target.write_bytes(pointer.text.encode())

    def order_by_age(self, restore: Restore) -> None:
        """Give the checkpoints times in their own order, by which scripts find the oldest."""
        newest_first = sorted(
            [restore.commit, *restore.beside], key=lambda commit: commit.age_order, reverse=True
        )
        now = time.time()
        for count, commit in enumerate(newest_first, 1):
            for name in commit.names:
                target, times = self._target(name), (now, now - count * _FOLDER_AGE_STEP_S)
                if not self._is_behind_link(target):
                    with contextlib.suppress(FileNotFoundError):
                        os.utime(target, times, follow_symlinks=False)

    def _download_commit(self, commit: Commit, files: list[CommitFile]) -> str | None:
        """Return the URL of a file that is missing or damaged, if there is one."""
        files = [file for file in files if (commit.id, file.path) not in self._present]
        # Twice, as the damage may have been done on the way.
        unsound = self._download_files(commit, self._download_files(commit, files))
        return self._store.url_of(checkpoint_path(commit.id, unsound[0].path)) if unsound else None

    def _download_files(self, commit: Commit, files: list[CommitFile]) -> list[CommitFile]:
        """Return those that are missing, or differ from their record."""
        sizes, checksums = [file.size for file in files], dict[str, int]()
        step, lacking = transfers.span_bytes(self._store, sum(sizes)), set[str]()

        def jobs_for(file: CommitFile) -> Iterator[Job]:
            remote = FileInfo(checkpoint_path(commit.id, file.path), file.size, "")

            def copy(start: int, end: int) -> int:
                try:
                    if file.path not in lacking:
                        target = self._emptied(file.path) if is_one else self._target(file.path)
                        until = end or None  # so that an empty file is asked for too
                        return transfers.download(
                            self._store, remote, target, start, until, self._stop
                        )
                except (NotFound, SourceChanged):
                    lacking.add(file.path)
                return 0

            if not (is_one := file.size <= step):
                self._emptied(file.path)
            done = functools.partial(checksums.__setitem__, file.path)
            return transfers.span_jobs(0, file.size, step, copy, done)

        self._run((job for file in files for job in jobs_for(file)), sizes)
        self.downloaded_bytes += sum(file.size for file in files if file.path not in lacking)
        return [f for f in files if f.path in lacking or checksums[f.path] != f.crc32]

    def _run(self, jobs: Iterator[Job], sizes: list[int]) -> None:
        if sizes:
            limit_s = self._output.transfer_limit_s(sum(sizes)) + len(sizes) * _SECONDS_PER_FILE
            within(limit_s, lambda: run_all(self._store.concurrency, jobs), self._store.url)

    def _emptied(self, path: str) -> Path:
        target = self._target(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(b"")
        return target

    def _target(self, path: str) -> Path:
        if {"..", ".", ""} & set(path.split("/")) or "\0" in path:
            raise self._outside(path)
        return self._folder / path

    def _is_behind_link(self, target: Path) -> bool:
        folders = target.relative_to(self._folder).parents[:-1]
        return any((self._folder / folder).is_symlink() for folder in folders)

    def _outside(self, path: str) -> NodestageError:
        return NodestageError(
            f"{self._output.store.url} names {path!r}, which is outside the job's folder. "
            "Remove the commit record that does."
        )
