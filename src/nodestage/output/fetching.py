"""Downloading a job's folder, or one checkpoint, to a folder that a user names."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from nodestage.errors import NodestageError
from nodestage.output import catalog
from nodestage.output.folder import FILES, Output
from nodestage.output.layout import Layout, series_of
from nodestage.output.restore import Restorer
from nodestage.protocol.checkpoints import Commit, Restore, Trust
from nodestage.protocol.endings import AttemptStatus
from nodestage.system.files import remove_tree, sync_filesystem, walk


@dataclass(frozen=True)
class Fetched:
    commit: Commit | None  # None if the job has only logs and results
    files: int
    size_bytes: int
    warnings: list[str]


def fetch_folder(output: Output, dest: Path) -> Fetched:
    """Download the checkpoint to resume from, those beside it, the pointers and `output/files`."""
    commits, last = output.current_commits(), max(output.attempts(), default=None)
    restore = catalog.plan_restore(commits)
    if not restore and not output.files():
        raise NodestageError(
            f"{output.store.url} holds no checkpoint to resume from, and no files of the script's. "
            "`nodestage status JOB` says where the job is."
        )
    result = output.result(last) if last else None
    completed = result is not None and result.status is AttemptStatus.COMPLETED
    with _download_to(output, dest) as download:
        if restore:
            download.checkpoints(restore)
        download.other_files(restore, completed=completed)
        final = catalog.last_checkpoint(commits) if completed else None
        return download.finish(restore, final)


def fetch_checkpoint(output: Output, dest: Path, name: str) -> Fetched:
    """Download one checkpoint with its pointers, even a rejected or an abandoned one."""
    claim = output.last_claim()
    commits = output.commits(claim.first_attempt if claim else 1, every=True)
    commit = catalog.find(commits, name)
    with _download_to(output, dest) as download:
        download.checkpoints(Restore(commit))
        download.warnings.clear()  # of the checkpoints that it names, which were not asked for
        return download.finish(Restore(commit), None)


@contextlib.contextmanager
def _download_to(output: Output, dest: Path) -> Generator[_Download]:
    """Yield a download into a hidden folder, and publish that as `dest` if all goes well.

    A `dest` that exists is filled and not replaced: it may be a mount or the working directory.
    """
    if exists := os.path.lexists(dest):
        _require_empty(dest)
    partial = (dest if exists else dest.parent) / f".nodestage-partial-{secrets.token_hex(4)}"
    partial.mkdir(parents=True)
    stop = threading.Event()
    try:
        yield _Download(output, partial, stop)
        sync_filesystem(partial)
        if exists:
            _require_empty(dest, but_for=partial.name)
            for path in list(partial.iterdir()):
                path.rename(dest / path.name)
        else:
            partial.rename(dest)
    finally:
        stop.set()
        with contextlib.suppress(OSError):
            remove_tree(partial)


def _require_empty(dest: Path, but_for: str = "") -> None:
    if not dest.is_dir():
        raise NodestageError(f"{dest} is there already, and is no folder. Name a new folder.")
    if found := sorted(set(os.listdir(dest)) - {but_for}):
        raise NodestageError(
            f"{dest} is not empty: it holds {found[0]}. Name a new or an empty folder."
        )


class _Download:
    def __init__(self, output: Output, folder: Path, stop: threading.Event) -> None:
        self.warnings: list[str] = []
        self._output = output
        self._folder = folder.resolve()
        self._restorer = Restorer(output, self._folder, stop)

    def checkpoints(self, restore: Restore) -> None:
        restored = self._restorer.checkpoints(restore)
        if damaged := [restored.damaged_url] if restored.damaged_url else restored.damaged_beside:
            raise NodestageError(
                f"Missing or damaged, so nothing was fetched: {', '.join(damaged)}. Take another "
                "checkpoint with --checkpoint: `nodestage checkpoints JOB` lists them."
            )
        self.warnings += restored.warnings

    def other_files(self, restore: Restore | None, *, completed: bool) -> None:
        """Add `output/files`, except what lies in an older checkpoint or is already verified.

        A completed job's configs and results there are newer than a checkpoint's copies of them.
        """
        commits = [*restore.beside, restore.commit] if restore else []
        names = {name for commit in commits for name in commit.names}
        verified = {file.path: file.size for commit in commits for file in commit.files}
        stored, layout = self._output.files(), Layout()
        final = (file.path for file in stored if not layout.place(file.path).kind.is_mirrored)
        present = {folder for path in (*verified, *final) for folder in _folders_of(path)}
        series, wanted = set(map(series_of, names)), set()
        for file in stored:
            folders = _folders_of(file.path)
            is_own = not names.isdisjoint([file.path, *folders])
            if file.path in verified and (is_own or not completed):
                if completed and file.size != verified[file.path]:
                    self._leave_out(file.path, "a checkpoint has another version of it")
            elif all(each in present or series_of(each) not in series for each in folders):
                wanted.add(file.path)
        for path in self._restorer.files(wanted.__contains__):
            self._leave_out(path, "it has just been removed, or its path is taken")

    def _leave_out(self, path: str, why: str) -> None:
        url = self._output.store.url_of(f"{FILES}/{path}")
        self.warnings.append(f"{url} is left out, as {why}")

    def finish(self, restore: Restore | None, final: Commit | None) -> Fetched:
        """Write the pointers, with those of the `final` checkpoint on top, and count the files."""
        commit = restore.commit if restore else None
        if restore:
            pointers = restore.commit.pointers | (final.pointers if final else {})
            self._restorer.pointers(pointers)
            self._restorer.order_by_age(restore)
            for path in (path for path, pointer in pointers.items() if pointer.is_link):
                self._keep_inside(path)
        if commit and commit.trust is not Trust.WHOLE:
            self.warnings.append(f"{commit.label} is not known to be whole")
        self.warnings += [f"passed over: {damage}" for damage in self._output.damaged]
        found = (each for _, each in walk(self._folder) if each.is_file(follow_symlinks=False))
        sizes = [each.stat().st_size for each in found]
        return Fetched(commit, len(sizes), sum(sizes), self.warnings)

    def _keep_inside(self, path: str) -> None:
        """Point a link that holds a node's own path at the file here, or else remove it."""
        link = self._folder / path
        if not self._is_inside(link.parent) or not link.is_symlink():  # another took its place
            return
        target = PurePosixPath(os.readlink(link))
        if not target.is_absolute() and self._is_inside(link):
            return
        link.unlink()
        tails = (self._folder.joinpath(*target.parts[n:]) for n in range(1, len(target.parts)))
        here = (each for each in tails if os.path.exists(each) and self._is_inside(each))
        if target.is_absolute() and (found := next(here, None)):
            link.symlink_to(os.path.relpath(found, link.parent))
        else:
            self.warnings.append(f"the link {path} is left out, as {target} is not in the folder")

    def _is_inside(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._folder)


def _folders_of(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts))]
