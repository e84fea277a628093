"""One node's `{checkpoints}` for one attempt: it is restored, watched, copied from and tidied."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from nodestage.errors import NodestageError, Stopped
from nodestage.node.checkpoints.local_copies import LocalCopies
from nodestage.node.checkpoints.mirror import Mirror
from nodestage.node.checkpoints.nearest import NearestCopies
from nodestage.node.checkpoints.peer_copies import CopyServer
from nodestage.node.checkpoints.scanner import FolderScanner
from nodestage.node.checkpoints.snapshots import Snapshotter
from nodestage.node.checkpoints.tracker import layout_of
from nodestage.node.checkpoints.undelivered import FILES_SUFFIX
from nodestage.node.checkpoints.uploader import Uploader
from nodestage.node.context import Context
from nodestage.node.ranks.workspace import Workspace
from nodestage.output.folder import Output
from nodestage.output.layout import Kind
from nodestage.output.restore import Restorer
from nodestage.protocol.checkpoints import (
    FileAction,
    FileChange,
    FolderOrder,
    FolderState,
    Restore,
    RestoreFigures,
    Scan,
)
from nodestage.system.deadline import Deadline
from nodestage.system.files import remove_tree

_CHANGES_AT_ONCE = 5000
_SAVES_MEASURED = 8
_ASK_FOR_ROOM_S = 2.0


@dataclass(frozen=True)
class NodeCheckpoints:
    """What a node has for checkpoints that outlasts an attempt."""

    output: Output
    copies: LocalCopies
    server: CopyServer
    uploader: Uploader


class CheckpointFolder:
    """It only reports what it sees and does as it is told. The coordinator decides."""

    def __init__(
        self, context: Context, workspace: Workspace, attempt: int, node: NodeCheckpoints
    ) -> None:
        self.path = workspace.checkpoints
        self.largest_save_bytes = 0
        self.figures: RestoreFigures | None = None
        self._context, self._attempt, self._node = context, attempt, node
        self._restored: Restore | None = None
        self._sizes: dict[str, dict[str, int]] = {}  # of the last few saves' files
        self._needs_room: Deadline | None = None
        self._layout = layout_of(context.job)
        self._workspace = workspace
        self._output, self._journal = node.output, context.journal
        self._scanner = FolderScanner(self.path, self._layout)
        move = context.training.program.checkpoints_may_move
        self.snapshotter = Snapshotter(self.path, workspace.root / "snapshot", move=move)
        self._uploader = node.uploader
        self._uploader.snapshotter = self.snapshotter
        self._mirror = Mirror(self.path, self._output, attempt, context.node.name, self._journal)
        self._order = FolderOrder()
        self._scans: list[Scan] = []  # those that the coordinator has not heard
        self._count = self._look = self._heard_file_order = 0
        self._announced: set[str] = set()  # logs, of which the coordinator hears only once
        self._temporary: set[str] = set()
        self._open: set[str] = set()
        self._cut_off: set[str] = set()  # files that were open when SIGTERM came
        self._signalled = self._ended = False

    @property
    def is_empty(self) -> bool:
        with contextlib.suppress(OSError), os.scandir(self.path) as found:
            return next(found, None) is None
        return True

    @property
    def is_being_written(self) -> bool:
        return bool(self._open - self._cut_off)

    @property
    def changes(self) -> int:
        return self._scanner.change_count

    @property
    def last_scan(self) -> int:
        return self._count

    def logs(self, wanted: Callable[[str], object]) -> list[str]:
        """Return the full paths of the logs that are wanted. Any thread may call it."""
        named = filter(wanted, self._scanner.paths())
        return [f"{self.path}/{p}" for p in named if self._layout.place(p).kind.is_mirrored]

    def restore(self, restore: Restore, stop: threading.Event) -> str | None:
        """Fill the folder. Return the URL of a file of which there is no sound copy."""
        node, began = self._node, Deadline()
        node.server.withdraw()
        remove_tree(self.path)
        self.path.mkdir()
        nearest = NearestCopies(self._context, self._output, node.copies, node.server, stop)
        present = nearest.bring(self._attempt, restore, self.path)
        restorer = Restorer(self._output, self.path, stop)
        restored = restorer.checkpoints(restore, present)
        if restored.damaged_url:
            return restored.damaged_url
        try:
            restorer.side_files(self._layout, restore.commit)
        except Stopped:
            raise
        except NodestageError as error:
            restored.warnings.append(f"the script's logs and results are not restored: {error}")
        restorer.pointers(restore.commit.pointers)
        restorer.order_by_age(restore)
        for warning in restored.warnings:
            self._journal.notice(warning, warning=True)
        self._scanner = FolderScanner(self.path, self._layout)
        self.snapshotter.restored = stamps = self._scanner.note_restored()
        paths = {file.path for each in (restore.commit, *restore.beside) for file in each.files}
        self._restored, self.figures = (
            restore,
            RestoreFigures(
                bytes=sum(stamps[path][0] for path in paths & stamps.keys()),
                local_bytes=nearest.local_bytes,
                peer_bytes=nearest.peer_bytes,
                origin_bytes=nearest.origin_bytes + restorer.downloaded_bytes,
                seconds=round(began.elapsed_s, 3),
            ),
        )
        return None

    def hand_to_ranks(self) -> None:
        self._node.server.withdraw()

    def free_copies(self) -> None:
        """Delete this disk's copies of the checkpoints that `output` has."""
        self._node.copies.keep_only(())

    def restore_results(self, stop: threading.Event) -> None:
        """With no checkpoint, bring back the results and configs, by which a script may go on.

        Logs stay away, since some scripts refuse a folder that has files and no checkpoint.
        """
        kinds = Kind.RESULT, Kind.CONFIG
        restorer = Restorer(self._output, self.path, stop)
        restorer.files(lambda path: (at := self._layout.place(path)).kind in kinds and not at.steps)
        self.snapshotter.restored = self._scanner.note_restored()

    def scan(self, open_files: Collection[str], *, trusted: bool) -> None:
        """Look for changes. A scan is not `trusted` while a rank may have crashed unnoticed."""
        if self._ended:
            return
        look, prefix = self._order.look if trusted else self._look, f"{self.path}/"
        open_paths = {path[len(prefix) :] for path in open_files if path.startswith(prefix)}
        self._open = {p for p in open_paths if self._layout.place(p).kind is Kind.CHECKPOINT}
        self._report(self._scanner.scan(open_paths), look, last=False)

    def end(self, *, ran: bool) -> None:
        """Look at every file for the last time, now that the ranks have ended or will not start."""
        self._ended = self.snapshotter.writers_ended = True
        found = []
        try:
            found = self._scanner.scan((), everything=True) if ran else []
        finally:
            self._report(found, self._look, last=True)

    def _report(self, found: list[FileChange], look: int, *, last: bool) -> None:
        self._measure(found)
        changes = [each for change in found if (each := self._for_coordinator(change))]
        if changes or last or look != self._look:
            pages = range(0, len(changes) or 1, _CHANGES_AT_ONCE)
            for start in pages:
                self._count += 1
                page, continued = changes[start : start + _CHANGES_AT_ONCE], start != pages[-1]
                self._scans.append(Scan(self._count, page, continued, look, self._signalled, last))
        for change in found:
            if self._layout.place(change.path).kind.is_mirrored and not _is_link(change):
                self._mirror.note(change.path, self._count)
        self._look = look

    def _measure(self, changes: list[FileChange]) -> None:
        groups = set()
        for change in changes:
            place = self._layout.place(change.path)
            if change.stamp and not change.is_open and place.kind is Kind.CHECKPOINT:
                self._sizes.setdefault(place.group, {})[place.path] = change.stamp[0]
                groups.add(place.group)
            elif not change.stamp:
                self._sizes.get(place.group, {}).pop(place.path, None)
        sizes = (sum(self._sizes[group].values()) for group in groups)
        self.largest_save_bytes = max([self.largest_save_bytes, *sizes])
        self._sizes = dict(list(self._sizes.items())[-_SAVES_MEASURED:])

    def ask_for_room(self) -> None:
        """Have the coordinator name the old checkpoints that this disk can do without."""
        self._needs_room = Deadline(_ASK_FOR_ROOM_S)

    def _for_coordinator(self, change: FileChange) -> FileChange | None:
        path, kind = change.path, self._layout.place(change.path).kind
        if change.anew or not change.stamp:
            self._cut_off.discard(path)
        if kind is Kind.CHECKPOINT or self._layout.is_marker(path):
            return replace(change, is_open=True) if path in self._cut_off else change
        known = self._temporary if kind is Kind.TEMPORARY else self._announced
        is_news = not change.stamp or path not in known
        (known.add if change.stamp else known.discard)(path)
        return change if is_news and kind.is_mirrored and not _is_link(change) else None

    def note_signal(self) -> None:
        """Never count what is open now as complete. A signal is about to interrupt its writer."""
        if not self._signalled:
            self._signalled, self._cut_off = True, set(self._open)

    def state(self) -> FolderState:
        scans, size = [], 0
        self._scans = [scan for scan in self._scans if scan.number > self._order.heard_scan]
        for scan in self._scans:
            if size < _CHANGES_AT_ONCE:
                scans.append(scan)
                size += len(scan.changes) + 1
        needs_room = self._needs_room is not None and not self._needs_room.expired
        return FolderState(scans, {}, None, self._heard_file_order, needs_room)

    def with_snapshots(self, state: FolderState) -> FolderState:
        return replace(state, snapshots=self._uploader.snapshots, upload_error=self._uploader.error)

    def follow(self, order: FolderOrder) -> None:
        """Take an order. It is called from another thread than the rest, and never waits."""
        self._uploader.follow(order)
        self._order = order

    def do_file_orders(self) -> bool:
        """Carry out the orders about single files, and return whether no more will come."""
        order = self._order
        for each in order.files:
            if each.number <= self._heard_file_order:
                continue
            self._heard_file_order = each.number
            if each.action is FileAction.SET_APART:
                self._mirror.set_apart(each.path)
            elif each.action is FileAction.KEEP:
                self._mirror.note(each.path)
            elif not self._ended:
                remove_tree(self.path / each.path)
        if not order.more_files:
            self._mirror.heard_scan = max(self._mirror.heard_scan, order.heard_scan)
        return order.no_more_files

    def finish_mirror(self, limit: Deadline, *, completed: bool) -> None:
        """Upload the last logs and results, and a completed job's temporary files too."""
        for path in self._temporary if completed else ():
            if "__pycache__" not in path and not (self.path / path).is_symlink():
                self._mirror.note(path)
        logs = self._workspace.logs
        self._mirror.finish(limit, logs.with_name(logs.name + FILES_SUFFIX))

    def close(self) -> None:
        """Keep what was restored and is unchanged, if the next start would restore it again."""
        self._node.server.withdraw()
        restore = self._restored
        for commit in (restore.commit, *restore.beside) if restore else ():
            if commit.id in (self._order.kept or ()):
                paths = filter(self.snapshotter.is_as_restored, (f.path for f in commit.files))
                self._node.copies.keep(commit.id, self.path, list(paths))


def _is_link(change: FileChange) -> bool:
    return change.pointer is not None and change.pointer.is_link
