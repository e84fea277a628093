"""The coordinator's decisions about uploads: when to queue, to hold back and to give up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nodestage.node.attempt.node_states import NodeStates
from nodestage.node.checkpoints.evidence import RanksState
from nodestage.node.checkpoints.queue import CheckpointQueue, PendingCheckpoint
from nodestage.node.checkpoints.tiers import Tiers
from nodestage.node.checkpoints.tracker import SaveTracker
from nodestage.protocol.checkpoints import Commit, FolderOrder, FolderState, Identity, UploadError
from nodestage.protocol.job import ResolvedJob
from nodestage.system.deadline import Clock, Deadline, Interval

_FREE_ROOM_EVERY_S = 1.0
_MOST_NAMES_SHOWN = 5


class Uploads:
    """Joins the tracker of saves to the queue of uploads, and both to the nodes. It does no IO."""

    def __init__(
        self,
        job: ResolvedJob,
        claim: tuple[int, float],
        identity: Identity,
        nodes: NodeStates,
        clock: Clock,
        carried: Sequence[PendingCheckpoint] = (),
    ) -> None:
        assert job.training
        self.tracker = SaveTracker(job, claim[0], identity, clock)
        self.queue = CheckpointQueue(
            claim, job.training.keep_checkpoints, Tiers(job), carried, clock
        )
        self.kept: list[str] | None = None  # the commits of which the nodes keep their copies
        self.commit_error: UploadError | None = None
        self._job = job
        self._nodes = nodes
        self._outage = Deadline(clock=clock)
        self._free_room = Interval(_FREE_ROOM_EVERY_S, clock=clock)
        self._said_behind = False
        self._judged_all = self._completed = False

    @property
    def error(self) -> UploadError | None:
        """The first error that holds up an upload or a commit, with its node in the message."""
        found = [(state.node, state.folder.upload_error) for state in self._nodes.joined]
        for node, error in (*found, (self._nodes.names[0], self.commit_error)):
            if error:
                return replace(error, message=f"{node}: {error.message}")
        return None

    @property
    def is_done(self) -> bool:
        return self.queue.is_empty and self.tracker.is_done(self._nodes.lost)

    @property
    def is_whole_on_nodes(self) -> bool:
        """Whether all that is left to upload has its snapshots, and needs the folder no more."""
        waits = self.queue.deferred or self.queue.awaits_snapshots(self._nodes.snapshots)
        return not waits and self.tracker.is_done(self._nodes.lost)

    def hear(self, node: str, state: FolderState) -> FolderOrder:
        heard = self.tracker.hear(node, state.scans)
        files, is_all = self.tracker.side_files.orders_for(node, state.heard_file_order)
        return FolderOrder(
            heard_scan=heard,
            look=self.tracker.look,
            checkpoints=self.queue.orders_for(node, state.snapshots),
            files=files,
            more_files=not is_all,
            no_more_files=is_all and self._judged_all,
            completed=self._completed,
            kept=self.kept,
        )

    def advance(self, ranks: RanksState, *, stopping: bool) -> list[str]:
        """Move the queue on, and add to it the saves that are fit to commit. Return warnings."""
        nodes, queue, tracker, warnings = self._nodes, self.queue, self.tracker, []
        queue.add(tracker.advance(ranks, lost=bool(nodes.lost)))
        behind = bool(self.error) or queue.lag_s > self._job.timing.behind_s
        if behind and queue.hold_only_the_newest() and not self._said_behind:
            self._said_behind = True
            warnings.append(
                "`output` is behind, so only the newest checkpoints are held until it catches up"
            )
        if stopping or ranks is RanksState.CRASHED:
            warnings += _outdated(queue.drop_deferred())
        snapshots, ending = nodes.snapshots, tracker.is_done(nodes.lost)
        queue.give_up_on(nodes.lost, snapshots)
        crashed = ranks is RanksState.CRASHED
        tracker.hear_queue(queue.advance(snapshots, behind=behind, ending=ending, crashed=crashed))
        if any(state.folder.needs_room for state in nodes.joined) and self._free_room.due():
            tracker.tidier.free_uploaded()
        if not self._judged_all and tracker.is_done(nodes.lost):
            self._judged_all, self._completed = True, ranks is RanksState.FINISHED and not stopping
            if self._completed:
                tracker.tidier.keep_final_files(tracker.problems)
        if not (self.error and queue.pending and nodes.all_closed):
            self._outage.restart()
        return warnings + tracker.take_warnings()

    def to_commit(self, committed: tuple[str, Commit] | None) -> tuple[str, Commit] | None:
        """Take note of the last commit, and return the next with its key, if it is uploaded."""
        checkpoint = self.queue.uploaded(self._nodes.snapshots)
        if checkpoint and committed and committed[0] == checkpoint.key:
            self.queue.done(checkpoint)
            if not checkpoint.is_carried:
                self.tracker.committed(checkpoint, committed[1])
        elif checkpoint:
            return checkpoint.key, checkpoint.as_commit()
        return None

    def hand_over(
        self, committed: tuple[str, Commit] | None
    ) -> tuple[list[PendingCheckpoint], list[str]]:
        """Return what the next attempt is to upload, and warnings of what is left out."""
        self.to_commit(committed)
        carried, training = self.queue.hand_over(self._nodes.snapshots), self._job.training
        assert training
        dropped = set(self.queue.not_uploaded) - {each.save.label for each in carried}
        is_asked_for = training.upload_every_s or training.keep_checkpoints
        return carried, [] if is_asked_for else _outdated(sorted(dropped))

    def hopeless_error(self, *, stopping: bool) -> str:
        """Return why to wait no longer for `output`, once all the nodes are closed, or nothing."""
        if not (error := self.error) or not self.queue.pending:
            return ""
        # What cannot be uploaded must at least be safe on the nodes' disks.
        worth_waiting = error.transient or self.queue.awaits_snapshots(self._nodes.snapshots)
        timing, stays = self._job.timing, self._job.scratch_lasts or stopping
        limit_s = timing.upload_s if stays else timing.last_upload_s
        return "" if worth_waiting and self._outage.elapsed_s < limit_s else error.message

    def not_kept(self) -> list[str]:
        """Return warnings that name the saves which end with the attempt."""
        where = "kept in `output/files` and not as a checkpoint" if self._completed else "not kept"
        problems = self.tracker.not_whole()[-_MOST_NAMES_SHOWN:]
        return _outdated(self.queue.drop_deferred()) + [
            f"{name} is {where}, as {problem}." for name, problem in problems
        ]


def _outdated(names: list[str]) -> list[str]:
    more = f" and {len(names) - _MOST_NAMES_SHOWN:,} more" if names[_MOST_NAMES_SHOWN:] else ""
    shown = ", ".join(names[-_MOST_NAMES_SHOWN:]) + more
    return [f"not kept, as `output` was behind and there are newer ones: {shown}"] if names else []
