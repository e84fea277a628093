"""The coordinator's decisions about uploads: when to queue, to hold back and to give up."""

from __future__ import annotations

from dataclasses import replace

from nodestage.node.attempt.node_states import NodeStates
from nodestage.node.checkpoints.queue import CheckpointQueue
from nodestage.protocol.checkpoints import UploadError
from nodestage.protocol.job import ResolvedJob
from nodestage.system.deadline import Clock, Deadline


class Uploads:
    """Feeds the checkpoint queue from the nodes' states. It does no IO."""

    def __init__(self, job: ResolvedJob, attempt: int, nodes: NodeStates, clock: Clock) -> None:
        assert job.training
        self.queue = CheckpointQueue(
            attempt, job.training.settle_s, job.training.keep_checkpoints, clock
        )
        self.commit_error: UploadError | None = None
        self._job = job
        self._appear_whole = job.training.program.checkpoints_appear_whole
        self._nodes = nodes
        self._outage = Deadline(clock=clock)
        self._said_behind = False

    @property
    def error(self) -> UploadError | None:
        """The first error that holds up an upload or a commit, with its node in the message."""
        found = [(state.node, state.upload_error) for state in self._nodes.joined]
        for node, error in (*found, (self._nodes.names[0], self.commit_error)):
            if error:
                return replace(error, message=f"{node}: {error.message}")
        return None

    def advance(self, *, hung: bool, killing: bool) -> list[str]:
        """Move the queue on and add complete candidates to it. Return warnings."""
        nodes, queue, warnings = self._nodes, self.queue, []
        behind = bool(self.error) or queue.lag_s > self._job.timing.behind_s
        if behind and queue.hold_only_the_newest() and not self._said_behind:
            self._said_behind = True
            warnings.append(
                "`output` is behind, so only the newest checkpoints are held until it catches up"
            )
        queue.give_up_on(nodes.lost, nodes.snapshots)
        warnings += queue.advance(nodes.snapshots, behind=behind, ended=nodes.ranks_ended)
        exited = nodes.all_succeeded and not hung
        if self._appear_whole:
            queue.consider(nodes.candidates, exited=exited)
        elif exited or not (killing or hung or nodes.first_failure):
            scans = {state.node: state.scans for state in nodes.joined if state.scans is not None}
            queue.consider(nodes.candidates, exited=exited, scans=scans)
        if not (self.error and queue.pending and nodes.all_closed):
            self._outage.restart()
        return warnings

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
        """Return warnings that name the candidates which end with the attempt."""
        warnings = []
        if names := ", ".join(checkpoint.name for checkpoint in self.queue.deferred):
            warnings.append(f"not kept, as `output` was behind and there are newer ones: {names}")
        names = ", ".join(self.queue.unsettled(self._nodes.candidates))
        if names and not self._appear_whole:
            warnings.append(
                f"not kept, as the ranks did not all exit 0 and it had not settled: {names}. "
                "See `train.checkpoint_settle`."
            )
        return warnings
