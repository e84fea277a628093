"""The first node's part in an attempt: it serves orders, and does what `CoordinatorCore` says."""

from __future__ import annotations

import socket
import threading
import time
from dataclasses import replace

from nodestage.errors import AttemptFailed, NodestageError, ResumeFailed, explain
from nodestage.node.attempt.coordinator_core import Actions, CoordinatorCore, Observed
from nodestage.node.attempt.verdict import Verdict, judge
from nodestage.node.checkpoints.claim import Claimed, JobBasis
from nodestage.node.checkpoints.committer import Committer
from nodestage.node.checkpoints.fallback import Blame
from nodestage.node.context import Context
from nodestage.node.net import rpc
from nodestage.node.stop_request import StopRequest
from nodestage.output import catalog
from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.codec import Json
from nodestage.protocol.coordination import NodeState, Order
from nodestage.protocol.endings import Ending, ErrorRecord
from nodestage.protocol.replies import CoordinatorStatus
from nodestage.system.deadline import Deadline

_TICK_S = 0.05


class Coordinator:
    """Runs from its making until the result is recorded and the nodes have fetched it."""

    def __init__(
        self,
        context: Context,
        committer: Committer,
        claimed: Claimed,
        basis: JobBasis,
        stop: StopRequest,
        lost_nodes: set[str],
    ) -> None:
        self._context = context
        self._committer = committer
        self._basis = basis
        self._stop = stop
        self._lost_nodes = lost_nodes
        self._lock = threading.Lock()  # around each use of the core
        self._core = CoordinatorCore(context.job, claimed, basis.identity)
        self.resume = self._core.resume
        if not context.training.program.checkpoints_may_move:
            committer.commits.is_deleted = self._core.uploads.tracker.table.is_deleted
        self._result: AttemptResult | None = None
        self._told_result: set[str] = set()
        services = rpc.Services()
        services.add(NodeState, self._answer)
        address, token = context.network.address, context.secrets.token
        self.port: int = rpc.listen(address, token, services, context.job.timing).server_address[1]
        self.thread = threading.Thread(target=self._run, daemon=True, name="coordinator")
        self.thread.start()

    def status(self) -> CoordinatorStatus:
        with self._lock:
            uploads, scrub = self._core.uploads, self._context.journal.scrubber.text
            newest = catalog.resume_point(self._committer.commits.known)
            return CoordinatorStatus(
                attempt=self._committer.attempt,
                checkpoint=self._committer.commits.url_of(newest),
                checkpoint_at=newest.written_ns / 1e9 if newest else None,
                not_whole=[
                    f"{name}: {why}" for name, why in uploads.tracker.not_whole(for_long=True)
                ],
                not_uploaded=uploads.queue.not_uploaded,
                quiet_s=self._core.hangs.quiet_s,
                upload_error=scrub(error.message) if (error := uploads.error) else None,
                result=self._result.status if self._result else None,
            )

    def _answer(self, state: NodeState) -> Order:
        with self._lock:
            if result := self._result:
                self._told_result.add(state.node)
            return replace(self._core.hear(state), result=result)

    def _run(self) -> None:
        nodes = self._core.nodes
        try:
            while not self._tick():
                time.sleep(_TICK_S)
        except Exception as caught:
            with self._lock:
                self._core.fail(explain(caught, f"{nodes.names[0]}: the coordinator failed"))
        self._result = self._record_result()
        Deadline(self._context.job.timing.tell_result_s).wait_for(
            lambda: set(nodes.names) <= nodes.lost | self._told_result, _TICK_S
        )

    def _tick(self) -> bool:
        """Let the core decide, and act. Return whether the attempt is over."""
        committer = self._committer
        observed = Observed(
            stop_request=self._stop.kind,
            lost_nodes=self._lost_nodes,
            committed=committer.committed,
            commit_error=committer.error,
            superseded=committer.commits.superseded,
        )
        with self._lock:
            actions = self._core.tick(observed)
            self._act(actions)
        return actions.over

    def _act(self, actions: Actions) -> None:
        job, journal = self._context.job, self._context.journal
        for node in actions.silent_nodes:
            journal.lost(node, job.timing.peer_silence_s)
        for notice in actions.notices:
            journal.notice(notice.text, warning=notice.warning)
        if actions.damaged:
            self._committer.commits.forget(actions.damaged)
        if actions.commit:
            self._committer.request(*actions.commit)
        if actions.start:
            self._core.start(free_port(job.network.port))

    def _record_result(self) -> AttemptResult:
        with self._lock:
            facts = self._core.facts
            verdict = judge(facts)
        self._committer.close()
        head = facts.nodes.latest.get(facts.nodes.names[0])
        summary = head.summary if head else None
        try:
            for commit in facts.blame.revised:
                self._committer.commits.commit(commit)
            result = self._result_of(verdict, summary)
            self._committer.record(result)
        except NodestageError as error:
            return self._result_of(
                judge(replace(facts, record_error=error, blame=Blame())), summary
            )
        return result

    def _result_of(self, verdict: Verdict, summary: Json | None) -> AttemptResult:
        committer, scrubber = self._committer, self._context.journal.scrubber
        if summary and "best_step" in summary:
            summary = {
                **summary,
                "best_checkpoint": committer.commits.url_of_step(summary["best_step"]),
            }
        completed = verdict.ending is Ending.COMPLETED
        choose = catalog.last_checkpoint if completed else catalog.resume_point
        error = verdict.error
        is_own = isinstance(error, AttemptFailed) and not isinstance(error, ResumeFailed)
        record = ErrorRecord.of(error).scrubbed(scrubber) if error else None
        return AttemptResult(
            status=verdict.ending.status,
            error=record,
            signature=record.signature if record and is_own else "",
            attempt=committer.attempt,
            checkpoint=committer.commits.url_of(choose(committer.commits.known)),
            training=summary,
            ended_at=time.time(),
            identity=self._basis.identity,
            epochs=self._basis.epochs,
            sources=self._basis.sources,
            setup=self._basis.setup,
        )


def free_port(wanted: int | None) -> int:
    """Return the port that is wanted if it is free, or with None any free port."""
    try:
        with socket.create_server(("", wanted or 0)) as probe:
            port: int = probe.getsockname()[1]
    except OSError as error:
        raise NodestageError(
            f"Port {wanted} cannot be opened on the first node ({error.strerror}). "
            "Change `cluster.port`, or remove it to have a free one chosen."
        ) from None
    return port
