"""Turning a save that is fit to commit into a record's draft, and each node's part of the work.

A save is committed again whenever more is learnt of it. If that only adds files or trust, the
record is revised, so no byte is stored twice. If a stored file has changed, it is a new commit.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

from nodestage.node.checkpoints.queue import PendingCheckpoint
from nodestage.node.checkpoints.saves import RESTORED, Copy, Save, SaveTable
from nodestage.node.checkpoints.side_files import SideFiles
from nodestage.output.folder import checkpoint_id
from nodestage.output.layout import Layout, main_name, series_pattern
from nodestage.protocol.checkpoints import Commit, Identity, SnapshotPlan, Stamp, Trust
from nodestage.system.deadline import Clock

_MOST_SERIES_SOUGHT = 16


@dataclass
class Draft:
    """What has been queued for one save."""

    id: str
    version: int  # of the save
    revision: int = 0
    stamps: dict[str, dict[str, Stamp | None]] = field(default_factory=dict)  # by path and node
    pending: PendingCheckpoint | None = None
    is_skipped: bool = False  # as it would have been pruned on arrival


class Drafts:
    def __init__(
        self,
        attempt: int,
        nodes: list[str],
        identity: Identity,
        layout: Layout,
        table: SaveTable,
        side_files: SideFiles,
        clock: Clock,
    ) -> None:
        self.of: dict[Save, Draft] = {}
        self._attempt = attempt
        self._nodes = nodes
        self._identity = identity
        self._layout = layout
        self._table = table
        self._side_files = side_files
        self._clock = clock
        self._count = 0
        self.restored_on: dict[str, str] = {}  # by path, a node that has what not all have

    def add_restored(self, save: Save) -> None:
        if commit := save.commit:
            stamps: dict[str, dict[str, Stamp | None]]
            stamps = {path: {RESTORED: None} for path, _, _ in save.copies()}
            self.of[save] = Draft(commit.id, save.version, commit.revision, stamps)

    def holder_of(self, path: str) -> str:
        """Return a node that has this restored file."""
        return self.restored_on.get(path, self._nodes[0])

    def is_current(self, save: Save) -> bool:
        """Return whether all of the save's files are committed or queued."""
        draft = self.of.get(save)
        return draft.version == save.version if draft else save.is_restored and not save.version

    def revise(self, save: Save) -> PendingCheckpoint | None:
        """Bring the record of a save whose files are current up to its trust and its pointers."""
        if not (draft := self.of.get(save)):
            return None
        if draft.pending:
            draft.pending.draft = self._described(draft.pending.draft, save)
        elif (commit := save.commit) and (revised := self._described(commit, save)) != commit:
            draft.revision += 1
            draft.pending = self._pending(save, replace(revised, revision=draft.revision), {})
            return draft.pending
        return None

    def queue(self, save: Save, needs: list[str]) -> PendingCheckpoint:
        """Draft the commit of all that the save holds now."""
        copies: dict[str, dict[str, Copy]] = defaultdict(dict)
        for path, node, copy in save.copies():
            copies[path][node] = copy
        stamps = {path: {n: c.stamp for n, c in held.items()} for path, held in copies.items()}
        draft = self.of.get(save)
        if draft and all(
            old.items() <= stamps.get(p, {}).items() for p, old in draft.stamps.items()
        ):
            draft.revision += 1
            draft.stamps = stamps | draft.stamps  # a path stays with the nodes that it had
        else:
            self._count += 1
            draft = self.of[save] = Draft(checkpoint_id(self._attempt, self._count), 0, 0, stamps)
            save.commit = None
        base = save.commit
        if base and base.trust is Trust.WHOLE:
            save.trust = Trust.WHOLE
        matches = list(filter(self._layout.match, save.in_written_order))
        commit = Commit(
            id=draft.id,
            name=self._layout.resume_name(main_name(matches or save.in_written_order)),
            files=base.files if base else [],
            nodes=[node for node in self._nodes if node in save.writers],
            written_ns=base.written_ns if base else save.written_ns,
            identity=self._identity,
            names=sorted(name for name in save.names if save.group.files[name]),
            needs=sorted({*needs, *(base.needs if base else ())}),
            revision=draft.revision,
        )
        if base and save.is_restored:
            commit = replace(commit, nodes=base.nodes, identity=base.identity)
        plans = self._plans(save, draft, copies, {file.path for file in commit.files})
        draft.version, draft.is_skipped = save.version, False
        draft.pending = self._pending(save, self._described(commit, save), plans)
        return draft.pending

    def _pending(
        self, save: Save, commit: Commit, plans: dict[str, SnapshotPlan]
    ) -> PendingCheckpoint:
        return PendingCheckpoint(save, commit, plans, self._clock(), None if plans else {})

    def _described(self, commit: Commit, save: Save) -> Commit:
        assert save.trust
        named = filter(None, map(self._table.named_in, save.pointers.values()))
        needs = {*commit.needs, *(name for name in named if name not in self._table.deleted)}
        return replace(
            commit,
            trust=save.trust,
            priority=save.priority,
            shape=commit.shape if save.is_restored else save.shape,
            pointers=dict(save.pointers),
            needs=sorted(needs - save.names),
        )

    def _plans(
        self, save: Save, draft: Draft, copies: dict[str, dict[str, Copy]], stored: set[str]
    ) -> dict[str, SnapshotPlan]:
        series = self._series_sought()
        plans: dict[str, SnapshotPlan] = defaultdict(lambda: SnapshotPlan({}, [], series))
        for path, held in copies.items():
            for node in draft.stamps[path] if path not in stored else ():
                plans[node or self.holder_of(path)].files[path] = held[node].local, held[node].stamp
        # An earlier revision that is still on its way may hold other versions of these.
        if plans and (stored or not draft.pending):
            for name in [*save.names, ""] if save.group.place.group == "" else save.names:
                for path, node in self._side_files.extras_of(name).items():
                    if path not in stored and path not in copies:
                        plans[node].extras.append(path)
        return {node: plans[node] for node in self._nodes if node in plans}

    def _series_sought(self) -> list[str]:
        """Return patterns for the names by which one checkpoint may refer to another."""
        if self._layout.appear_whole:
            return []
        newest_first = (each for each in reversed(self._table.recent) if "#" in each)
        found: list[str] = []
        for series in newest_first:
            if any(character.isalpha() for character in series.rpartition("/")[2]):
                found.append(series_pattern(series))
            if len(found) == _MOST_SERIES_SOUGHT:
                break
        return found
