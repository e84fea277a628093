"""Deciding in which order checkpoints are uploaded, and by which nodes. It does no IO.

Each node that holds some of a *pending* checkpoint takes a snapshot; each file is assigned to one
node; the nodes upload; and the coordinator commits.

While `output` is behind, only the newest few are held, which bounds the room that snapshots take.
A script's other checkpoints are *deferred*, and are uploaded later if it still has them.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nodestage.node.checkpoints.saves import Save
from nodestage.output.catalog import surplus
from nodestage.output.folder import snapshot_key
from nodestage.protocol.checkpoints import (
    CheckpointOrder,
    Commit,
    CommitFile,
    Snapshot,
    SnapshotPlan,
    SnapshotStatus,
    UndeliveredNote,
)
from nodestage.system.deadline import Clock

Snapshots = Mapping[str, Mapping[str, Snapshot]]  # by node, then by key

_HELD_OF_A_SERIES, _HELD_IN_ALL = 2, 8
_MOST_PENDING = 16  # while `output` keeps up


@dataclass(eq=False)
class PendingCheckpoint:
    """A save that is to be committed, or a record that is to be revised."""

    save: Save
    draft: Commit  # with only the files that an earlier revision has stored
    plans: dict[str, SnapshotPlan]  # by node
    queued_at: float
    owners: dict[str, list[CommitFile]] | None = None  # by node, the files that it uploads
    is_needed: bool = False  # a newer checkpoint names it
    deferrals: int = 0

    @property
    def key(self) -> str:
        return snapshot_key(self.draft.id, self.draft.revision, self.deferrals)

    def as_commit(self) -> Commit:
        assert self.owners is not None
        files = [file for owned in self.owners.values() for file in owned]
        return replace(self.draft, files=sorted([*self.draft.files, *files], key=lambda f: f.path))

    def snapshots_in(self, snapshots: Snapshots) -> dict[str, Snapshot | None]:
        """Return the snapshot of each node that is to take one, or None while it has not."""
        return {node: snapshots.get(node, {}).get(self.key) for node in self.plans}

    def statuses_in(self, snapshots: Snapshots) -> set[SnapshotStatus | None]:
        return {each.status if each else None for each in self.snapshots_in(snapshots).values()}


@dataclass
class QueueNews:
    """What became of pending checkpoints, for the tracker."""

    stale: list[PendingCheckpoint] = field(default_factory=list)
    skipped: list[PendingCheckpoint] = field(default_factory=list)
    mentions: list[tuple[PendingCheckpoint, list[str]]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class CheckpointQueue:
    def __init__(
        self, claim: tuple[int, float], keep: int | None, clock: Clock = time.monotonic
    ) -> None:
        self.pending: list[PendingCheckpoint] = []  # oldest first
        self.deferred: list[PendingCheckpoint] = []
        self._uploading: PendingCheckpoint | None = None
        # A lost node has some of each of these. The other nodes keep their snapshots.
        self._stranded: list[PendingCheckpoint] = []
        self._claim = claim
        self._keep = keep
        self._clock = clock
        self._news = QueueNews()

    @property
    def is_empty(self) -> bool:
        return not (self.pending or self.deferred)

    @property
    def not_uploaded(self) -> list[str]:
        return [each.save.label for each in (*self.deferred, *self.pending) if each.plans]

    @property
    def lag_s(self) -> float:
        """For how long the oldest pending checkpoint has waited."""
        now = self._clock()
        return now - min((checkpoint.queued_at for checkpoint in self.pending), default=now)

    def add(self, checkpoints: list[PendingCheckpoint]) -> None:
        """Queue these, and skip whatever would then be pruned on arrival."""
        if not checkpoints:
            return
        self.pending += checkpoints
        waiting = [each for each in (*self.deferred, *self._waiting()) if not each.draft.files]
        outdated = {commit.id for commit in surplus([each.draft for each in waiting], self._keep)}
        skipped = {each for each in waiting if each.draft.id in outdated and not each.is_needed}
        self._news.skipped += skipped
        self.pending = [each for each in self.pending if each not in skipped]
        self.deferred = [each for each in self.deferred if each not in skipped]
        if len(self.pending) > _MOST_PENDING:
            new = sorted(set(checkpoints) & set(self._waiting()), key=_importance)
            self._defer(new[: min(len(self.pending) - _MOST_PENDING, len(new) - _HELD_OF_A_SERIES)])

    def _waiting(self) -> list[PendingCheckpoint]:
        return [each for each in self.pending if each is not self._uploading and each.plans]

    def hold_only_the_newest(self) -> bool:
        """Defer all but the newest few, and return whether there were any to defer."""
        held: Counter[str] = Counter()
        extra = []
        for each in sorted(self._waiting(), key=_importance, reverse=True):
            series = min(each.save.series)
            if held[series] < _HELD_OF_A_SERIES and held.total() < _HELD_IN_ALL:
                held[series] += 1
            else:
                extra.append(each)
        self._defer(extra)
        return bool(extra)

    def _defer(self, checkpoints: list[PendingCheckpoint]) -> None:
        if chosen := set(checkpoints):
            for each in chosen:
                each.owners, each.deferrals = None, each.deferrals + 1  # it gets a new snapshot
            self.pending = [each for each in self.pending if each not in chosen]
            self.deferred = sorted([*self.deferred, *chosen], key=_importance)

    def drop_deferred(self) -> list[str]:
        """Give up the deferred checkpoints that no other needs, and return their names."""
        dropped = [each for each in self.deferred if not each.is_needed]
        self.deferred = [each for each in self.deferred if each.is_needed]
        return [each.save.label for each in dropped if not each.save.is_gone]

    def orders_for(self, node: str, snapshots: Mapping[str, Snapshot]) -> list[CheckpointOrder]:
        """Return what one node is to hold. It gets each commit record too, to deliver it alone."""
        orders = []
        for each in (*self._stranded, *self.pending):
            if node not in each.plans:
                continue
            snapshot, note = snapshots.get(each.key), None
            if each.owners is not None and not (snapshot and snapshot.is_noted):
                own = [file.path for file in each.owners.get(node, [])]
                note = UndeliveredNote(each.as_commit(), own, self._keep, self._claim)
            plan = None if snapshot else each.plans[node]
            orders.append(CheckpointOrder(each.key, plan, note, each is self._uploading))
        return orders

    def give_up_on(self, lost: set[str], snapshots: Snapshots) -> None:
        """Stop waiting for what needs a lost node. It may be delivered once that node is back."""
        if not lost:
            return
        for checkpoint in [each for each in self.pending if lost & set(each.plans)]:
            if checkpoint is not self.uploaded(snapshots):
                self.done(checkpoint)
                self._stranded += [checkpoint] if checkpoint.owners is not None else []
        self.deferred = [each for each in self.deferred if not lost & set(each.plans)]

    def done(self, checkpoint: PendingCheckpoint) -> None:
        self.pending.remove(checkpoint)
        self._uploading = None if checkpoint is self._uploading else self._uploading

    def advance(self, snapshots: Snapshots, *, behind: bool = False) -> QueueNews:
        """Drop what changed under its snapshot, assign the files, and choose the next upload."""
        news, self._news = self._news, QueueNews()
        for checkpoint in list(self.pending):
            statuses = checkpoint.statuses_in(snapshots)
            if SnapshotStatus.STALE in statuses:
                self.done(checkpoint)
                news.stale.append(checkpoint)
            elif checkpoint.owners is None and statuses == {SnapshotStatus.TAKEN}:
                taken = {n: s for n, s in checkpoint.snapshots_in(snapshots).items() if s}
                checkpoint.owners, clashes = assign_files({n: s.files for n, s in taken.items()})
                news.mentions.append((checkpoint, [w for s in taken.values() for w in s.mentions]))
                for path, node in clashes:
                    news.warnings.append(f"several nodes wrote different {path}; {node}'s is kept")
        while self.deferred and len(self.pending) < (1 if behind else _HELD_OF_A_SERIES):
            if not (checkpoint := self.deferred.pop()).save.is_gone:
                self.pending.append(checkpoint)
        ready = [each for each in self.pending if each.owners is not None]
        if self._uploading is None and ready:
            urgent = behind or self.deferred
            self._uploading = max(ready, key=_importance) if urgent else ready[0]
        return news

    def uploaded(self, snapshots: Snapshots) -> PendingCheckpoint | None:
        """Return the checkpoint that is being uploaded, once every node's files are durable."""
        head = self._uploading
        return head if head and head.statuses_in(snapshots) <= {SnapshotStatus.UPLOADED} else None

    def awaits_snapshots(self, snapshots: Snapshots) -> bool:
        """Return whether some pending checkpoint could not yet be delivered by a later run."""
        found = (each for one in self.pending for each in one.snapshots_in(snapshots).values())
        return not all(each and each.is_noted for each in found)


def _importance(checkpoint: PendingCheckpoint) -> tuple[int, int, int]:
    return checkpoint.draft.priority, checkpoint.save.number, checkpoint.draft.revision


def assign_files(
    files: Mapping[str, list[CommitFile]],
) -> tuple[dict[str, list[CommitFile]], list[tuple[str, str]]]:
    """Give each path to the first node that has it.

    Also returns the (path, chosen node) of each path that nodes wrote differently.
    """
    first: dict[str, tuple[str, CommitFile]] = {}
    owners: dict[str, list[CommitFile]] = {node: [] for node in files}
    clashes = {}
    for node, held in files.items():
        for file in held:
            owner, kept = first.setdefault(file.path, (node, file))
            if owner == node:
                owners[node].append(file)
            elif kept != file:
                clashes[file.path] = owner
    return owners, sorted(clashes.items())
