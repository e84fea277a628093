"""Deciding in which order checkpoints are uploaded, and by which nodes. It does no IO.

Each node that holds some of a *pending* checkpoint takes a snapshot; each file is assigned to one
node; the nodes upload; and the coordinator commits.

While `output` is behind, only the newest few are held, which bounds the room that snapshots take.
A script's other checkpoints are *deferred*, and are uploaded later if it still has them.

With `upload_every`, a checkpoint waits on the nodes until an upload is due, and is dropped once a
newer one is as safe there. After a restart in place, those that are not yet uploaded are *carried*
into the next attempt's queue.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nodestage.node.checkpoints.saves import Save
from nodestage.node.checkpoints.tiers import Tiers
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
from nodestage.protocol.replies import LocalCheckpoint
from nodestage.system.deadline import Clock, Deadline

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
    replicas: Mapping[str, dict[str, list[CommitFile]]] = field(default_factory=dict)  # by holder
    is_due: bool = True  # for its upload
    is_carried: bool = False  # from an earlier attempt, whose `save` says nothing any more
    _made: tuple[Commit, Commit] | None = None  # the last `as_commit`, after its draft

    @property
    def key(self) -> str:
        return snapshot_key(self.draft.id, self.draft.revision, self.deferrals)

    def as_commit(self) -> Commit:
        assert self.owners is not None
        if not self._made or self._made[0] is not self.draft:
            files = [*self.draft.files, *(f for owned in self.owners.values() for f in owned)]
            self._made = self.draft, replace(self.draft, files=sorted(files, key=lambda f: f.path))
        return self._made[1]

    def assign(self, owners: dict[str, list[CommitFile]]) -> None:
        self.owners, self._made = owners, None

    def snapshots_in(self, snapshots: Snapshots) -> dict[str, Snapshot | None]:
        """Return the snapshot of each node that is to take one, or None while it has not."""
        return {node: snapshots.get(node, {}).get(self.key) for node in self.plans}

    def statuses_in(self, snapshots: Snapshots) -> set[SnapshotStatus | None]:
        return {each.status if each else None for each in self.snapshots_in(snapshots).values()}

    def is_noted(self, snapshots: Snapshots) -> bool:
        """Return whether it is whole on the nodes' disks, so that a later run could deliver it."""
        return all(each and each.is_noted for each in self.snapshots_in(snapshots).values())

    def is_replicated(self, snapshots: Snapshots) -> bool:
        found = self.snapshots_in(snapshots).values()
        return all(each and each.is_noted and not each.lacks_replicas for each in found)


@dataclass
class QueueNews:
    """What became of pending checkpoints, for the tracker."""

    stale: list[PendingCheckpoint] = field(default_factory=list)
    skipped: list[PendingCheckpoint] = field(default_factory=list)
    mentions: list[tuple[PendingCheckpoint, list[str]]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class CheckpointQueue:
    def __init__(
        self,
        claim: tuple[int, float],
        keep: int | None,
        tiers: Tiers,
        carried: Sequence[PendingCheckpoint] = (),
        clock: Clock = time.monotonic,
    ) -> None:
        self.pending = list(carried)  # oldest first
        self.deferred: list[PendingCheckpoint] = []
        self._uploading = carried[0] if carried else None
        self._tiers = tiers
        self._newest_replicated: list[PendingCheckpoint] = []
        self._next_upload = Deadline(tiers.upload_every_s, clock)
        self._given_up: set[str] = set()  # the ids of carried ones, whose records are not revised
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
        return now - min((each.queued_at for each in self.pending if each.is_due), default=now)

    def on_nodes(self, snapshots: Snapshots) -> list[LocalCheckpoint]:
        whole = {e.draft.id: e for e in self.pending if e.plans and e.is_noted(snapshots)}
        return [
            LocalCheckpoint(
                each.draft.label,
                each.draft.written_ns / 1e9,
                each.as_commit().size_bytes,
                self._tiers.copies if each.is_replicated(snapshots) else 1,
            )
            for each in whole.values()
        ]

    def add(self, checkpoints: list[PendingCheckpoint]) -> None:
        """Queue these, and skip whatever would then be pruned on arrival."""
        if not (checkpoints := [e for e in checkpoints if e.draft.id not in self._given_up]):
            return
        for each in (each for each in checkpoints if each.plans):
            each.is_due = not self._tiers.upload_every_s
            empty = dict.fromkeys(self._tiers.partners(each.plans), SnapshotPlan({}))
            each.plans |= {node: plan for node, plan in empty.items() if node not in each.plans}
        self.pending += checkpoints
        if not self._is_tiered:
            waiting = [each for each in (*self.deferred, *self._waiting()) if not each.draft.files]
            self._skip({each for each in _outdated(waiting, self._keep) if not each.is_needed})
        if len(self.pending) > _MOST_PENDING:
            new = sorted(set(checkpoints) & set(self._waiting()), key=_importance)
            self._defer(new[: min(len(self.pending) - _MOST_PENDING, len(new) - _HELD_OF_A_SERIES)])

    @property
    def _is_tiered(self) -> bool:
        return bool(self._tiers.upload_every_s) or self._tiers.copies > 1

    def _waiting(self) -> list[PendingCheckpoint]:
        waiting = (each for each in self.pending if each is not self._uploading)
        return [each for each in waiting if each.plans and not each.is_carried]

    def _skip(self, skipped: set[PendingCheckpoint]) -> None:
        self._news.skipped += skipped
        self.pending = [each for each in self.pending if each not in skipped]
        self.deferred = [each for each in self.deferred if each not in skipped]

    def _thin_out(self, snapshots: Snapshots, is_last: bool) -> None:
        """Skip what newer checkpoints outdate, once those would survive as much as it would."""
        every_s = self._tiers.upload_every_s
        waiting = [e for e in self._waiting() if not (e.draft.files or (every_s and e.is_due))]
        noted = [each for each in waiting if each.is_noted(snapshots)]
        replicated = [each for each in noted if is_last or each.is_replicated(snapshots)]
        self._newest_replicated = replicated[-1:]
        # Or no copying would ever end, if saves came faster than that.
        being_copied = noted[noted.index(replicated[-1]) + 1 if replicated else 0 :][:1]
        keep = 1 if every_s else self._keep
        outdated = _outdated(noted, keep) - {*replicated, *being_copied}
        outdated |= _outdated(replicated, keep)
        needed = {name for e in self.pending if e not in outdated for name in e.draft.needs}
        self._skip({each for each in outdated if not needed & set(each.draft.names)})

    def _make_due(self, snapshots: Snapshots, ending: bool) -> None:
        """Let the waiting checkpoints go to `output`, if it is time."""
        waiting = [each for each in self.pending if not each.is_due]
        if ending:  # as long as one lacks its snapshot, it is not known what that outdates
            due = waiting if all(each.is_noted(snapshots) for each in waiting) else []
        elif self._next_upload.expired and not any(e.is_due and e.plans for e in self.pending):
            due = [each for each in waiting if each.is_noted(snapshots)]
        else:
            return
        for each in due:
            each.is_due, each.queued_at = True, self._clock()
            self._next_upload.restart()

    def hand_over(self, snapshots: Snapshots) -> list[PendingCheckpoint]:
        """Return what the next attempt is to upload first. Call it once all is noted."""
        only_newest = self._tiers.upload_every_s or len(self.pending) > _HELD_IN_ALL
        replicated = [each for each in self.pending if each.is_replicated(snapshots)]
        older = _outdated(replicated, 1 if only_newest else self._keep)
        outdated = {each.draft.id for each in older if each.is_carried}
        outdated -= {self._uploading and self._uploading.draft.id}
        kept = [each for each in self.pending if each.draft.id not in outdated]
        kept.sort(key=lambda each: each is not self._uploading)
        return [replace(each, is_carried=True, is_due=True) for each in kept]

    def hold_only_the_newest(self) -> bool:
        """Defer all but the newest few, and return whether there were any to defer."""
        held: Counter[str] = Counter()
        extra = []
        due = (e for e in self._waiting() if e.is_due and e not in self._newest_replicated)
        for each in sorted(due, key=_importance, reverse=True):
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
            replicas = each.replicas.get(node, {}) if note else {}
            verify = each.is_carried or bool(self._tiers.upload_every_s)
            orders.append(
                CheckpointOrder(each.key, plan, note, each is self._uploading, replicas, verify)
            )
        return orders

    def give_up_on(self, lost: set[str], snapshots: Snapshots) -> None:
        """Stop waiting for what needs a lost node. It may be delivered once that node is back."""
        if not lost:
            return
        for checkpoint in [each for each in self.pending if lost & set(each.plans)]:
            plans = (checkpoint.plans[node] for node in lost & set(checkpoint.plans))
            if not any(plan.files or plan.extras for plan in plans):  # it had only replicas
                checkpoint.plans = {n: p for n, p in checkpoint.plans.items() if n not in lost}
            elif checkpoint is not self.uploaded(snapshots):
                self.done(checkpoint)
                self._given_up.update([checkpoint.draft.id] * checkpoint.is_carried)
                self._stranded += [checkpoint] if checkpoint.owners is not None else []
        self.deferred = [each for each in self.deferred if not lost & set(each.plans)]

    def done(self, checkpoint: PendingCheckpoint) -> None:
        self.pending.remove(checkpoint)
        self._uploading = None if checkpoint is self._uploading else self._uploading

    def advance(
        self,
        snapshots: Snapshots,
        *,
        behind: bool = False,
        ending: bool = False,
        crashed: bool = False,
    ) -> QueueNews:
        """Drop what changed under its snapshot, assign the files, and choose the next upload."""
        if self._is_tiered:
            self._thin_out(snapshots, is_last=ending and not crashed)
            self._make_due(snapshots, ending)
        news, self._news = self._news, QueueNews()
        for checkpoint in list(self.pending):
            statuses = checkpoint.statuses_in(snapshots)
            if SnapshotStatus.STALE in statuses and checkpoint.is_carried:
                self._given_up.add(checkpoint.draft.id)
            elif SnapshotStatus.STALE in statuses:
                self.done(checkpoint)
                news.stale.append(checkpoint)
            elif checkpoint.owners is None and statuses == {SnapshotStatus.TAKEN}:
                self._assign(checkpoint, snapshots, news)
            if checkpoint.draft.id in self._given_up and checkpoint in self.pending:
                self.done(checkpoint)
        while self.deferred and len(self.pending) < (1 if behind else _HELD_OF_A_SERIES):
            if not (checkpoint := self.deferred.pop()).save.is_gone:
                self.pending.append(checkpoint)
        ready = [each for each in self.pending if each.owners is not None and each.is_due]
        if self._uploading is None and ready:
            # A later record may revise a carried one, or name it.
            urgent = (behind or self.deferred) and not ready[0].is_carried
            self._uploading = max(ready, key=_importance) if urgent else ready[0]
        return news

    def _assign(self, checkpoint: PendingCheckpoint, snapshots: Snapshots, news: QueueNews) -> None:
        taken = {n: s for n, s in checkpoint.snapshots_in(snapshots).items() if s}
        held = {node: snapshot.files for node, snapshot in taken.items()}
        owners, clashes = assign_files(held)
        checkpoint.assign(owners := self._tiers.with_writers(owners, held))
        checkpoint.replicas = self._tiers.replicas(owners, held)
        news.mentions.append((checkpoint, [w for s in taken.values() for w in s.mentions]))
        for path, node in clashes:
            news.warnings.append(f"several nodes wrote different {path}; {node}'s is kept")

    def uploaded(self, snapshots: Snapshots) -> PendingCheckpoint | None:
        """Return the checkpoint that is being uploaded, once every node's files are durable."""
        head = self._uploading
        return head if head and head.statuses_in(snapshots) <= {SnapshotStatus.UPLOADED} else None

    def awaits_snapshots(self, snapshots: Snapshots) -> bool:
        """Return whether some pending checkpoint could not yet be delivered by a later run."""
        return not all(each.is_noted(snapshots) for each in self.pending)


def _outdated(checkpoints: list[PendingCheckpoint], keep: int | None) -> set[PendingCheckpoint]:
    drafts = {each.draft.id: each.draft for each in checkpoints}
    ids = {commit.id for commit in surplus(drafts.values(), keep)}
    return {each for each in checkpoints if each.draft.id in ids}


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
