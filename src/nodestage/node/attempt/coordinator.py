"""The first node's part in an attempt: it serves orders, and does what `CoordinatorCore` says."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from nodestage.errors import AttemptFailed, NodestageError, ResumeFailed, explain
from nodestage.node.attempt.claiming import claim_next
from nodestage.node.attempt.coordinator_core import Actions, CoordinatorCore, Observed
from nodestage.node.attempt.verdict import Verdict, judge
from nodestage.node.checkpoints.claim import Claimed, JobBasis
from nodestage.node.checkpoints.committer import Committer
from nodestage.node.checkpoints.fallback import Blame
from nodestage.node.checkpoints.queue import PendingCheckpoint
from nodestage.node.context import Context
from nodestage.output import catalog
from nodestage.output.folder import Output
from nodestage.protocol.attempt import AttemptResult, InPlace, NodeResult, Rendezvous
from nodestage.protocol.checkpoints import Commit, Trust
from nodestage.protocol.codec import Json
from nodestage.protocol.coordination import NodeState, Order
from nodestage.protocol.endings import Ending, ErrorRecord
from nodestage.protocol.pace import shortest_tick_s
from nodestage.protocol.replies import CoordinatorStatus
from nodestage.protocol.restarts import GiveUp, Restart, Restarts
from nodestage.system.deadline import Deadline

_TICK_S = 0.05


class Coordinator:
    """Runs from its making until the result is recorded and the nodes have fetched it.

    If a restart in place follows, it makes its `successor` before it tells them.
    """

    def __init__(
        self,
        context: Context,
        output: Output,
        place: str,
        basis: JobBasis,
        lost_nodes: set[str],
        claimed: Claimed,
        restarts: Restarts | None,
        carried: Sequence[PendingCheckpoint] = (),
        predecessor: Coordinator | None = None,
    ) -> None:
        self.successor: Coordinator | None = None
        self._context = context
        self._output = output
        self._place = place
        self._basis = basis
        self._lost_nodes = lost_nodes
        self._restarts = restarts
        self._lock = threading.Lock()  # around each use of the core
        self._news = threading.Event()
        self._core = core = CoordinatorCore(
            context.job, claimed, basis.identity, restarts=restarts, carried=carried
        )
        self._result: NodeResult | None = None
        self._told_result: set[str] = set()
        self._claimed = claimed
        self._committer = self._new_committer(claimed.commits)
        url = output.url_of(core.resume.commit) if core.resume else None
        address, port = context.network.address, context.network.own_port()
        self.rendezvous = Rendezvous(claimed.attempt, address, port, core.resume, url)
        self._say_where_it_resumes(claimed)
        self._serving: dict[int, Coordinator] = predecessor._serving if predecessor else {}
        self._serving[claimed.attempt] = self
        context.network.serve(NodeState, self._route)
        self._thread = threading.Thread(target=self._run, daemon=True, name="coordinator")
        self._thread.start()

    def _new_committer(self, commits: list[Commit]) -> Committer:
        training, claimed = self._context.training, replace(self._claimed, commits=commits)
        made = Committer(self._output, claimed, training.keep_checkpoints, self._context.journal)
        if not training.program.checkpoints_may_move:
            made.commits.is_deleted = self._core.uploads.tracker.table.is_deleted
        return made

    def _say_where_it_resumes(self, claimed: Claimed) -> None:
        journal = self._context.journal
        if resume := self._core.resume:
            commit = resume.commit
            is_stored = any(each.id == commit.id for each in claimed.commits)
            where = self.rendezvous.checkpoint if is_stored else f"{commit.label} on the nodes"
            doubt = "" if commit.trust is Trust.WHOLE else ", which is not known to be whole"
            journal.notice(f"resuming from {where}{doubt}")
        elif rejected := [each.name for each in claimed.commits if each.trust is Trust.REJECTED]:
            text = f"starting from the beginning, as the script failed on {rejected[-1]}"
            journal.notice(text, warning=True)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self) -> None:
        self._thread.join()

    def status(self) -> CoordinatorStatus:
        with self._lock:
            uploads, scrub = self._core.uploads, self._context.journal.scrubber.text
            newest, restarts = catalog.resume_point(self._committer.commits.known), self._restarts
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
                on_nodes=uploads.queue.on_nodes(self._core.nodes.snapshots),
                restarts_left=restarts.allowed - len(restarts.failures) if restarts else None,
            )

    def _route(self, state: NodeState) -> Order | None:
        """Pass the state to its own attempt's coordinator. A late node is still in the last."""
        coordinator = self._serving.get(state.attempt)
        return coordinator._answer(state) if coordinator else None

    def _answer(self, state: NodeState) -> Order:
        with self._lock:
            if result := self._result:
                self._told_result.add(state.node)
            before = self._core.nodes.latest.get(state.node)
            if not before or (before.phase, before.failures) != (state.phase, state.failures):
                self._news.set()
            order = self._core.hear(state)
        return replace(order, result=result) if result else order

    def _run(self) -> None:
        nodes = self._core.nodes
        self._tick_until_over()
        result = self._conclude()
        if not result.restart and self._core.forgo_restart():
            with self._lock:
                self._core.uploads.to_commit(self._committer.committed)
                self._committer = self._new_committer(self._committer.commits.known)
            self._tick_until_over()
            result = self._conclude()
        self._result = result
        Deadline(self._context.job.timing.tell_result_s).wait_for(
            lambda: set(nodes.names) <= nodes.lost | self._told_result, _TICK_S
        )
        if self.successor:  # a node that is late must still hear of it
            time.sleep(self._context.job.timing.peer_silence_s)
            del self._serving[self.rendezvous.attempt]

    def _tick_until_over(self) -> None:
        names = self._core.nodes.names
        try:
            while not self._tick():
                self._news.wait(_TICK_S)
                time.sleep(shortest_tick_s(len(names)))
                self._news.clear()
        except Exception as caught:
            with self._lock:
                self._core.fail(explain(caught, f"{names[0]}: the coordinator failed"))

    def _tick(self) -> bool:
        """Let the core decide, and act. Return whether the attempt is over."""
        committer = self._committer
        observed = Observed(
            stop_request=self._context.stop_request.kind,
            lost_nodes=self._lost_nodes,
            committed=committer.committed,
            commit_error=committer.error,
            superseded=committer.commits.superseded,
            to_restore=committer.to_restore,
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

    def _conclude(self) -> NodeResult:
        """Record the result, and begin the next attempt if one follows on these nodes."""
        with self._lock:
            facts, decision = self._core.facts, self._core.decide_restart()
        verdict, restarts = judge(facts), self._restarts
        if restarts and isinstance(decision, GiveUp):  # and so must the flow
            verdict = replace(verdict, error=decision.error)
            restarts = replace(restarts, allowed=len(restarts.failures))
        self._committer.close()
        head = facts.nodes.latest.get(facts.nodes.names[0])
        summary = head.summary if head else None
        try:
            for commit in facts.blame.revised:
                if self._output.read_commit(commit.id):  # its upload may have been given up
                    self._committer.commits.commit(commit)
            result = self._result_of(verdict, summary)
            self._committer.record(result)
        except NodestageError as error:
            verdict = judge(replace(facts, record_error=error, blame=Blame()))
            return NodeResult(**vars(self._result_of(verdict, summary)), restarts=restarts)
        if isinstance(decision, Restart) and (successor := self._restart(decision)):
            self.successor, restart = successor, InPlace(decision.reason, successor.rendezvous)
            return NodeResult(**vars(result), restart=restart, restarts=decision.restarts)
        return NodeResult(**vars(result), restarts=restarts)

    def _restart(self, decision: Restart) -> Coordinator | None:
        context, output, place, basis = self._context, self._output, self._place, self._basis
        with self._lock:
            carried, warnings = self._core.uploads.hand_over(self._committer.committed)
        try:
            ids = {each.draft.id for each in carried}
            claimed = claim_next(context, output, self._committer.attempt, place, basis, ids)
            for text in warnings:
                context.journal.notice(text, warning=True)
            return Coordinator(
                context,
                output,
                place,
                basis,
                self._lost_nodes,
                claimed,
                decision.restarts,
                carried,
                self,
            )
        except Exception as caught:
            context.journal.notice(str(explain(caught, "no restart in place")), warning=True)
            return None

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
            save_s=self._core.uploads.tracker.save_s,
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
