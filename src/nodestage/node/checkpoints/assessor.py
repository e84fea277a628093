"""Gathering the evidence about a save from the table of saves and its series. It does no IO."""

from __future__ import annotations

from nodestage.node.checkpoints.evidence import Evidence, Finding, RanksState, judge_save
from nodestage.node.checkpoints.frameworks import POINTERS, Marking, Recognised, recognise
from nodestage.node.checkpoints.saves import Save, SaveTable
from nodestage.node.checkpoints.series import SeriesHistory
from nodestage.node.checkpoints.shapes import MARKER, Comparison, Shortfall, is_like, shape_of
from nodestage.output.layout import Layout, Place, counts_time, is_best, is_unfinished
from nodestage.protocol.checkpoints import FileChange, Priority, Trust
from nodestage.protocol.job import ResolvedJob
from nodestage.system.deadline import Clock

_USER_MARKER = "train.checkpoint_marker"


class Assessor:
    def __init__(self, job: ResolvedJob, layout: Layout, clock: Clock) -> None:
        assert job.training
        self._settle_s = job.training.settle_s
        ranks = sum(node.ranks for node in job.nodes)
        self.table = SaveTable(layout, self._settle_s, ranks, self.lacks_a_rank, clock)
        self.history = SeriesHistory()
        self._layout = layout
        self._nodes = [node.name for node in job.nodes]
        self._gang = len(job.nodes), ranks
        self._frameworks: dict[Save, Recognised] = {}
        self._described: dict[Save, int] = {}  # the version that its shape is of
        self._markers_beside: dict[str, int] = {}  # by node, the time of its last
        self._marker_is_inside = self._has_framework = False

    def add_restored(self, save: Save) -> None:
        self.history.accept(save)
        self._has_framework |= self._recognise(save).marking is not Marking.UNKNOWN

    def hear_marker(self, node: str, change: FileChange, place: Place) -> bool:
        """Take note of the job's marker, and return whether it lies beside the checkpoints."""
        if place.name != place.path and (place.is_named or place.steps):
            self._marker_is_inside = True
            return False
        if change.stamp and not change.is_open:
            self._markers_beside[node] = change.stamp[1]
            if change.pointer:
                self.table.attach_to_all_later(change.path, change.pointer)
        return True

    def judge(self, save: Save, ranks: RanksState, now: float) -> Finding:
        if self._layout.appear_whole:
            return Finding(Trust.WHOLE)
        if save.is_restored and not save.version:
            return Finding(Trust.WHOLE if self.table.moved_on(save) else None)
        copies = [(path, copy) for path, _, copy in save.copies() if copy.save is save]
        confirmed = self.history.confirmed_shapes(save)
        is_like_confirmed = bool(confirmed) and all(is_like(save.shape, s) for s in confirmed)
        hurried = is_like_confirmed and bool(save.series & self.history.restless)
        return judge_save(
            Evidence(
                ranks=ranks,
                is_open=any(copy.is_open for _, copy in copies),
                is_unrenamed=bool(copies) and all(copy.local != path for path, copy in copies),
                has_unfinished=any(is_unfinished(path) for path, _ in copies),
                has_older_files=self._has_older_files(save),
                has_marker=self._has_marker(save),
                framework=self._frameworks.get(save, Recognised()),
                comparison=Comparison() if save.is_restored else self.history.compare(save),
                has_confirmed=bool(confirmed),
                is_like_confirmed=is_like_confirmed,
                moved_on=self.table.moved_on(save) and not self._may_lack_a_node(save),
                signalled=save.signalled,
                settled=hurried or now >= save.changed_at + self._settle_s,
            )
        )

    def _has_older_files(self, save: Save) -> bool:
        held = (c for files in save.group.files.values() for c in files.values())
        return any(all(copy.save is not save for copy in copies.values()) for copies in held)

    def describe(self, save: Save) -> None:
        """Bring the save's shape up to date. Deleting it does not change what it was."""
        if save.is_restored or (save.is_gone and self._described.get(save) == save.version):
            return
        self._described[save] = save.version
        markers = dict.fromkeys(save.named_by & POINTERS, 1)
        if self._layout.marker:
            inside = sum(self._layout.is_marker(path) for _, path in save.sizes)
            beside = sum(at >= save.mtime_ns for at in self._markers_beside.values())
            markers = {_USER_MARKER: inside or beside}
        save.shape = shape_of(save.sizes, markers, self._gang)
        self._frameworks[save] = self._recognise(save)

    def _recognise(self, save: Save) -> Recognised:
        start = len(save.label.rpartition("/")[0]) + 1 if "/" in save.label else 0
        return recognise({path[start:] for _, path in save.sizes}, save.named_by, self._gang[1])

    def _has_marker(self, save: Save) -> bool | None:
        """Return whether as many nodes as usual have written the job's marker, if it applies."""
        slot = MARKER + _USER_MARKER
        count = save.shape.slots.get(slot, (0, 0))[0]
        is_file = any(name in save.group.files[name] for name in save.names)
        cannot_have_one = save.priority is Priority.NEVER or (is_file and self._marker_is_inside)
        if not self._layout.marker or save.is_restored or (not count and cannot_have_one):
            return None
        usual = [s for s in self.history.usual_shapes(save) if s.gang == self._gang]
        return count >= max([1, *(shape.slots.get(slot, (0, 0))[0] for shape in usual)])

    def _may_lack_a_node(self, save: Save) -> bool:
        """Return whether a first save was written by only some nodes, which is seldom meant."""
        is_some = save.writers not in ({self._nodes[0]}, set(self._nodes))
        is_first = not any(s.gang == self._gang for s in self.history.usual_shapes(save))
        return is_some and is_first and self.table.later_saves(save) < 2

    def lacks_a_rank(self, save: Save) -> bool:
        found = self.history.compare(save)
        is_short = found.shortfall is Shortfall.SHARDS or found.lacks_a_node
        return save.trust is not Trust.WHOLE and (is_short or self._may_lack_a_node(save))

    def priority_of(self, save: Save) -> Priority:
        """Rank what has no telling name by whether the script saves it regularly."""
        is_known = self._frameworks.get(save, Recognised()).marking is not Marking.UNKNOWN
        self._has_framework |= is_known
        if self._layout.marker and not save.is_restored and self._has_marker(save) is None:
            return Priority.NEVER
        is_plain = save.priority is Priority.EXTRA and not is_best(save.label)
        if is_plain and "final" not in save.label:
            # Beside a framework's checkpoints, it is what the script exports at its end.
            is_regular = not self._has_framework and (save.signalled or self.history.recurs(save))
            if is_known or self._layout.marker or is_regular:
                return Priority.REGULAR
        # An older checkpoint of the same series must not outrank it.
        return max(save.priority, self.history.priority_so_far(save))

    def siblings_of(self, save: Save) -> list[str]:
        """Return the files that were written with this one, if their numbers may be ranks."""

        def may_be_a_rank_s(each: Save) -> bool:
            steps, name = each.group.place.steps, each.label
            is_small = bool(steps) and steps[-1].isdigit() and int(steps[-1]) < self._gang[1]
            return is_small and name in each.group.files[name] and not counts_time(name)

        if self._gang[1] == 1 or not may_be_a_rank_s(save):
            return []
        number = save.group.place.steps[-1]
        head, _, tail = save.label.rpartition(number)
        groups = (self.table.groups.get(f"{head}{rank}{tail}") for rank in range(self._gang[1]))
        others = [group.last for group in groups if group and group is not save.group]
        others = [each for each in others if not each.is_restored]
        return [s.label for s in others if abs(s.began_at - save.began_at) < self._settle_s]
