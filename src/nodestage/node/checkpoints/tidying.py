"""Deciding which files the nodes remove from `{checkpoints}`, and which they keep at the end."""

from __future__ import annotations

from collections.abc import Iterable

from nodestage.node.checkpoints.drafts import Drafts
from nodestage.node.checkpoints.saves import RESTORED, Save, SaveTable
from nodestage.node.checkpoints.series import SeriesHistory
from nodestage.node.checkpoints.side_files import SideFiles
from nodestage.protocol.checkpoints import FileAction


class Tidier:
    """It removes only numbered checkpoints, and only those that a whole one has outdated."""

    def __init__(
        self,
        nodes: list[str],
        table: SaveTable,
        history: SeriesHistory,
        drafts: Drafts,
        side_files: SideFiles,
    ) -> None:
        self._nodes = nodes
        self._table = table
        self._history = history
        self._drafts = drafts
        self._side_files = side_files
        self._leftovers: set[str] = set()  # deleted on one node, and perhaps still on others
        self._removed: set[tuple[str, Save]] = set()

    def note_deleted(self, names: Iterable[str]) -> None:
        self._leftovers.update(name for name in names if self._table.groups[name].place.steps)

    def remove_leftovers(self) -> None:
        """Have all nodes delete what one has deleted, once a newer checkpoint is whole."""
        for name in list(self._leftovers):
            if name not in self._table.deleted:
                self._leftovers.discard(name)
            elif self._history.is_outdated(self._table.groups[name].last):
                self._remove_everywhere(name)

    def _remove_everywhere(self, name: str) -> None:
        self._leftovers.discard(name)
        if (key := (name, self._table.groups[name].last)) not in self._removed:
            self._removed.add(key)
            for node in self._nodes:
                self._side_files.order(node, FileAction.REMOVE, name)

    def free_uploaded(self) -> None:
        """Have the nodes delete the old checkpoints that `output` has, and no newer one names."""
        recent = (save for saves in self._table.recent.values() for save in saves)
        current = (save for save in recent if not self._history.is_outdated(save))
        in_use = {name for save in current if save.commit for name in save.commit.needs}
        for name, group in self._table.groups.items():
            save = group.last
            is_stored = save.commit and self._drafts.is_current(save) and name not in in_use
            if group.place.steps and is_stored and self._history.is_outdated(save):
                self._remove_everywhere(name)

    def keep_final_files(self, not_whole: Iterable[Save]) -> None:
        """Have a completed job's unnumbered files, and its unfinished saves, put in `files`."""
        loose = {group for group in self._table.groups.values() if group.place.group == ""}
        unfinished = {save.group for save in not_whole}
        for group in loose | unfinished:
            for path, copies in (pair for files in group.files.values() for pair in files.items()):
                if group not in unfinished and self._table.is_named(path):
                    continue
                newest = max(copy.save.number for copy in copies.values())
                writers = {n for n, copy in copies.items() if copy.save.number == newest}
                node = next((n for n in self._nodes if n in writers), self._drafts.holder_of(path))
                local = copies.get(node, copies.get(RESTORED))
                self._side_files.order(node, FileAction.KEEP, local.local if local else path)
