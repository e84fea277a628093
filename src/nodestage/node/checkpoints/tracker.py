"""Following every save of an attempt until it is committed, or known not to be whole.

It takes the nodes' scans and a clock, and gives checkpoints for the queue. It does no IO. Its work
follows the saves that are under way, and does not grow with those that are over.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import replace

from nodestage.node.checkpoints.assessor import Assessor
from nodestage.node.checkpoints.drafts import Drafts
from nodestage.node.checkpoints.evidence import Finding, RanksState
from nodestage.node.checkpoints.queue import PendingCheckpoint, QueueNews
from nodestage.node.checkpoints.saves import Save
from nodestage.node.checkpoints.side_files import SideFiles
from nodestage.node.checkpoints.tidying import Tidier
from nodestage.output.layout import Kind, Layout, series_of
from nodestage.protocol.checkpoints import (
    Commit,
    FileChange,
    Identity,
    Priority,
    Restore,
    Scan,
    Trust,
)
from nodestage.protocol.copies import nodes_to_have
from nodestage.protocol.job import ResolvedJob
from nodestage.system.deadline import Clock

# A save that is not whole is warned of after so many times `train.checkpoint_settle`.
PATIENCE = 15
_MISSED_BEFORE_WARNING = 5
_MANY_FILES = 1000  # a save with more is looked at only once it has settled
_MOST_MENTIONS = 8  # more are a list of all checkpoints, and no choice among them


def layout_of(job: ResolvedJob) -> Layout:
    assert job.training
    whole = job.training.program.checkpoints_appear_whole
    return Layout(
        job.training.checkpoint_pattern, job.training.checkpoint_marker, appear_whole=whole
    )


class SaveTracker:
    def __init__(
        self, job: ResolvedJob, attempt: int, identity: Identity, clock: Clock = time.monotonic
    ) -> None:
        assert job.training
        self.look = 0
        self._job = job
        self._saving_s, self._saves = 0.0, 0
        self._warnings: list[str] = []
        self.problems: dict[Save, str] = {}  # why each save that is under way is not whole
        self._nodes = [node.name for node in job.nodes]
        self._layout, self._identity = layout_of(job), identity
        self._settle_s, self._timing, self._clock = job.training.settle_s, job.timing, clock
        self._assessor = Assessor(job, self._layout, clock)
        self.table, self._history = self._assessor.table, self._assessor.history
        self.side_files = SideFiles(self._nodes)
        self._drafts = Drafts(
            attempt, self._nodes, identity, self._layout, self.table, self.side_files, clock
        )
        self.tidier = Tidier(self._nodes, self.table, self._history, self._drafts, self.side_files)
        self._ranks = RanksState.RUNNING
        self._heard = dict.fromkeys(self._nodes, 0)
        self._looked: dict[str, float] = dict.fromkeys(self._nodes, 0)
        self._pages: dict[str, list[FileChange]] = {node: [] for node in self._nodes}
        self._due: dict[Save, float] = {}  # when each is to be judged next
        self._awaits_look: dict[Save, tuple[int, int]] = {}  # the save's version, and the look
        self._stale: Counter[tuple[Save, int]] = Counter()
        self._needed: set[Save] = set()
        self._said: set[tuple[str, str]] = set()

    def add_restored(self, restore: Restore) -> None:
        """Begin with the folder as the nodes have restored it."""
        for commit in sorted([*restore.beside, restore.commit], key=lambda each: each.age_order):
            # A changed command may save in another way.
            known = commit if commit.identity == self._identity else replace(commit, shape=None)
            for save in self.table.add_restored(known):
                self._assessor.add_restored(save)
                self._drafts.add_restored(save)
            for file in commit.files:
                self.side_files.add_extra(self._nodes[0], self._layout.place(file.path))
                if file.writer:
                    holder = nodes_to_have(file, self._job.nodes, own_only=True)[0]
                    self._drafts.restored_on[file.path] = self._nodes[holder]
        self.table.inherit(restore.commit)

    # What comes in

    def hear(self, node: str, scans: list[Scan]) -> int:
        """Take in a node's scans, and return the number of the last that has been heard."""
        for scan in scans:
            if scan.number != self._heard[node] + 1:
                continue
            self._heard[node] = scan.number
            self._pages[node] += scan.changes
            if not scan.continued:
                changes, self._pages[node] = self._pages[node], []
                for change in changes:
                    self._hear_change(node, change, scan.signalled)
                self._end_scan(node)
                self._looked[node] = math.inf if scan.last else scan.look
        return self._heard[node]

    def _hear_change(self, node: str, change: FileChange, signalled: bool) -> None:
        place = self._layout.place(change.path)
        if self._layout.is_marker(change.path) and self._assessor.hear_marker(node, change, place):
            self.table.touched.update(self.problems)
        elif place.kind is Kind.CHECKPOINT:
            self.table.hear(node, change, place, signalled=signalled)
        elif place.kind.is_mirrored:
            self.side_files.hear(node, change, place)

    def _end_scan(self, node: str) -> None:
        table, now = self.table, self._clock()
        table.end_of_scan(node)
        if not self._layout.appear_whole:
            self.tidier.note_deleted(table.newly_deleted)
        table.newly_deleted.clear()
        for save in table.touched:
            if len(save.sizes) > _MANY_FILES:
                self._due[save] = save.changed_at + self._settle_s
            else:
                self._assessor.describe(save)
                self._due[save] = now
        table.touched.clear()

    def committed(self, pending: PendingCheckpoint, commit: Commit) -> None:
        save, draft = pending.save, self._drafts.of[pending.save]
        if commit.id == draft.id and (not save.commit or save.commit.revision <= commit.revision):
            save.commit = commit
        self._settled_in_queue(pending)
        for series in save.series:
            del self._history.missed[series]

    def hear_queue(self, news: QueueNews) -> None:
        self._warnings += news.warnings
        for pending in (*news.stale, *news.skipped):
            save, draft = pending.save, self._drafts.of[pending.save]
            if draft.pending is pending and pending in news.stale:
                self._stale[save, draft.version] += 1
                draft.version = -1
            draft.is_skipped |= draft.pending is pending and pending not in news.stale
            self._settled_in_queue(pending)
        for pending, words in news.mentions:
            names = (self.table.name_for(word) for word in dict.fromkeys(words))
            found = [n for n in names if n and n not in pending.save.names | self.table.deleted]
            needs = {*pending.draft.needs, *found[:_MOST_MENTIONS]}
            pending.draft = replace(pending.draft, needs=sorted(needs))
            for name in needs & self.table.groups.keys():
                self._require(self.table.groups[name].last)

    def _settled_in_queue(self, pending: PendingCheckpoint) -> None:
        if (draft := self._drafts.of[pending.save]).pending is pending:
            draft.pending = None
        self._due[pending.save] = self._clock()

    def _require(self, save: Save) -> None:
        """See that a save which a newer one names is stored, even if it was passed over."""
        self._needed.add(save)
        if draft := self._drafts.of.get(save):
            if draft.pending:
                draft.pending.is_needed = True
            elif draft.is_skipped:
                draft.version, self._due[save] = -1, self._clock()

    # Judging

    def advance(self, ranks: RanksState, *, lost: bool = False) -> list[PendingCheckpoint]:
        """Judge the saves that are due, and return what is to be committed."""
        now = self._clock()
        if ranks is not self._ranks:
            self._ranks = ranks
            self._due.update(dict.fromkeys([*self._due, *self.problems], now))
            if ranks in (RanksState.FINISHED, RanksState.STOPPED):
                self.table.attach_all_to_newest()
                last = (saves[-1] for saves in self.table.recent.values() if saves)
                self._due.update(dict.fromkeys([*last, *self.table.touched], now))
        if lost and not self._layout.appear_whole:  # what that node wrote last will never be known
            self._due.clear()
        due = sorted((s for s, at in self._due.items() if at <= now), key=lambda s: s.number)
        pending = [each for save in due if (each := self._attend_to(save, now))]
        self.tidier.remove_leftovers()
        return pending

    def is_done(self, lost: set[str]) -> bool:
        """Return whether the ranks have ended, and all that they left has been judged."""
        heard_all = all(at == math.inf for node, at in self._looked.items() if node not in lost)
        return self._ranks is not RanksState.RUNNING and heard_all and not self._due

    def _attend_to(self, save: Save, now: float) -> PendingCheckpoint | None:
        del self._due[save]
        is_current = self._drafts.is_current(save)
        if is_current and save.trust is Trust.WHOLE:
            return self._drafts.revise(save)
        self._assessor.describe(save)
        finding = self._assessor.judge(save, self._ranks, now)
        if finding.sets_precedent and not is_current:
            self._history.accept(save)
        if not finding.trust:
            self._hold(save, finding, now, is_current=is_current)
            return self._drafts.revise(save) if is_current else None
        if not self._has_been_looked_for(save):
            self._due[save] = now
            return None
        self.problems.pop(save, None)
        if (save.is_gone or not any(save.copies())) and not is_current:
            self._miss(save, finding.trust)
            return None
        save.trust = finding.trust
        self._history.accept(save)
        return self._drafts.revise(save) if is_current else self._queue(save)

    def _has_been_looked_for(self, save: Save) -> bool:
        """Return whether every node has scanned its folder since the save last changed.

        A node may be slow, frozen or cut off, so its silence does not show that it has none of it.
        """
        if self._layout.appear_whole:
            return True
        version, look = self._awaits_look.get(save, (-1, 0))
        if version != save.version:
            self.look = look = self.look + 1
            self._awaits_look[save] = save.version, look
        needed = look if self._ranks is RanksState.RUNNING else math.inf
        if looked := min(self._looked.values()) >= needed:
            del self._awaits_look[save]
        return looked

    def _hold(self, save: Save, finding: Finding, now: float, *, is_current: bool) -> None:
        """Leave a save as it is for now, and warn if that has gone on for long."""
        self._awaits_look.pop(save, None)
        if is_current or save.is_gone:
            self.problems.pop(save, None)
            return
        self.problems[save] = finding.problem
        if self._ranks is not RanksState.RUNNING:
            return
        warn_at = save.changed_at + PATIENCE * self._settle_s
        if not finding.problem:
            self._due[save] = save.changed_at + self._settle_s
        elif now < warn_at:
            self._due[save] = warn_at
        is_stuck = now >= warn_at or self.table.later_saves(save) > 1
        if finding.problem and is_stuck:
            self._warn(save, f"{save.label} is not kept so far, as {finding.problem}.")
        elif now - save.began_at > self._timing.stall_s:
            self._warn(save, f"{save.label} is not kept so far, as it never stops changing.")

    def _miss(self, save: Save, trust: Trust) -> None:
        """Learn from a save that was overwritten or deleted before its snapshot."""
        is_new = save.trust is None
        if trust is Trust.WHOLE and save.shape.slots:
            save.trust = trust
            self._history.accept(save)
        if is_new and self._matters(save) and self.table.later_saves(save):
            self._history.restless |= save.series
            self._history.missed.update(save.series)
            if min(self._history.missed[each] for each in save.series) >= _MISSED_BEFORE_WARNING:
                self._warn(
                    save, f"{save.label} is not kept, as it is gone before it can be copied."
                )

    def _queue(self, save: Save) -> PendingCheckpoint | None:
        if self._ranks is not RanksState.RUNNING and self._stale[save, save.version] > 1:
            self.problems[save] = "it changed after the ranks ended"
            return None
        save.priority = self._assessor.priority_of(save)
        if save not in self._drafts.of:
            self._saving_s += save.changed_at - save.began_at
            self._saves += 1
        siblings = self._assessor.siblings_of(save)
        pending = self._drafts.queue(save, siblings)
        pending.is_needed = save in self._needed
        if doubt := self._doubt_about_layout(save, siblings):
            self._warn(save, f"{save.label} {doubt}")
        return pending

    def _doubt_about_layout(self, save: Save, siblings: list[str]) -> str:
        newest = self.table.newest
        if self._layout.pattern and newest and newest.priority is Priority.NEVER:
            return (
                "is kept but never resumed from, as it does not match `train.checkpoint_pattern`. "
                "So far nothing does."
            )
        if siblings:
            return (
                f"and {siblings[0]} count as two checkpoints. If they are two ranks' parts of one, "
                "give the script a folder to save into, such as {checkpoints}/last."
            )
        is_carried = any(copy.save is not save for _, _, copy in save.copies())
        if is_carried and not save.group.place.is_named and not self._layout.pattern:
            return (
                "is stored whole at each save, with its unchanged files. If it holds several "
                "checkpoints, name them in `train.checkpoint_pattern`."
            )
        return ""

    def _matters(self, save: Save) -> bool:
        newest = self.table.newest
        return newest is not None and save.priority >= min(newest.priority, Priority.EXTRA)

    def _warn(self, save: Save, text: str) -> None:
        key = min(save.series), series_of(text)
        if key not in self._said and self._matters(save):
            self._said.add(key)
            self._warnings.append(text)

    # What follows from it

    @property
    def save_s(self) -> float | None:
        """How long the ranks have taken to write a checkpoint, on average."""
        return round(self._saving_s / self._saves, 2) if self._saves else None

    def take_warnings(self) -> list[str]:
        warnings, self._warnings = self._warnings, []
        return warnings

    def not_whole(self, *, for_long: bool = False) -> list[tuple[str, str]]:
        """Return the name of each save that is held back, and why."""
        before = self._clock() - PATIENCE * self._settle_s if for_long else math.inf
        held = (save for save in self.problems if save.began_at < before and self._matters(save))
        found = {save.label: self.problems[save] or "it has not settled" for save in held}
        for series, count in self._history.missed.items() if for_long else ():
            if count >= _MISSED_BEFORE_WARNING:
                found[self.table.recent[series][-1].label] = "it is gone before it can be copied"
        return list(found.items())

    def being_saved(self, since: float) -> list[str]:
        """Return the saves worth holding up a cancel for, which was asked for at `since`.

        One that is kept since then is enough, once any that came close behind it could settle.
        """
        now, names = self._clock(), []
        if now < since + 2 * self._settle_s:
            since = math.inf
        for save in dict.fromkeys([*self.problems, *self._due]):
            is_moving = now - save.changed_at < self._timing.left_open_s
            is_open = not (save.is_gone or self._drafts.is_current(save))
            if is_open and is_moving and save.priority > Priority.NEVER and self._matters(save):
                recent = (each for series in save.series for each in self.table.recent[series])
                kept = (each for each in recent if each in self._drafts.of)
                if not any(each.changed_at >= since or save.precedes(each) for each in kept):
                    names.append(save.label)
        return sorted(names)

    def has_saved(self) -> bool:
        """Return whether the script has got as far as beginning a checkpoint in this attempt."""
        saves = (save for recent in self.table.recent.values() for save in recent)
        return any(not save.is_restored and self._matters(save) for save in saves)
