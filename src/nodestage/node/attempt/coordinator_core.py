"""The coordinator's decisions: when the ranks start and stop, and when the attempt is over.

It takes node states and a clock, and gives orders. `coordinator.py` does all the IO around it.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from nodestage.errors import NodestageError
from nodestage.node.attempt.hangs import HangWatch
from nodestage.node.attempt.node_states import NodeStates
from nodestage.node.attempt.stopping import Stopping
from nodestage.node.attempt.uploads import Uploads
from nodestage.node.attempt.verdict import AttemptFacts, judge
from nodestage.node.checkpoints.claim import Claimed
from nodestage.node.checkpoints.evidence import RanksState
from nodestage.node.checkpoints.fallback import Blame, blame_for
from nodestage.node.checkpoints.queue import PendingCheckpoint
from nodestage.output import catalog
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.checkpoints import (
    Commit,
    FolderOrder,
    Identity,
    Priority,
    Restore,
    Trust,
    UploadError,
)
from nodestage.protocol.coordination import NodePhase, NodeState, Order, StopStage
from nodestage.protocol.endings import Ending
from nodestage.protocol.events import Notice
from nodestage.protocol.job import ResolvedJob
from nodestage.protocol.restarts import GiveUp, Restart, Restarts, decide_restart
from nodestage.system.deadline import Clock, Deadline


@dataclass(frozen=True)
class Observed:
    """What the coordinator learns other than from the node states."""

    stop_request: StopKind | None = None  # on its own node
    lost_nodes: Collection[str] = ()  # according to the flow
    committed: tuple[str, Commit] | None = None  # the last, with its key
    commit_error: UploadError | None = None
    superseded: NodestageError | None = None
    to_restore: list[str] | None = None  # the ids of the commits that a restart would need


@dataclass
class Actions:
    """What the coordinator is to do after one tick."""

    notices: list[Notice] = field(default_factory=list)
    silent_nodes: list[str] = field(default_factory=list)  # they count as lost from now on
    damaged: Commit | None = None  # it is no longer to be named or pruned
    start: bool = False  # find a free port, and pass it to `start`
    commit: tuple[str, Commit] | None = None  # its files are uploaded
    over: bool = False  # judge `facts`, and record the result


class CoordinatorCore:
    """One attempt's state as the first node sees it. Only `hear`, `start` and `tick` change it."""

    def __init__(
        self,
        job: ResolvedJob,
        claimed: Claimed,
        identity: Identity,
        clock: Clock = time.monotonic,
        restarts: Restarts | None = None,
        carried: Sequence[PendingCheckpoint] = (),
    ) -> None:
        """`carried` is what the attempt before, on these nodes, has left to upload."""
        assert job.training
        self.nodes = NodeStates([node.name for node in job.nodes])
        self.hangs = HangWatch(job.training, job.timing, clock)
        self.uploads = Uploads(
            job, (claimed.attempt, claimed.started_at), identity, self.nodes, clock, carried
        )
        self._restarts = restarts
        self._committed: dict[Priority, Commit] = {}  # the last of each
        self._training, self._timing, self._clock = job.training, job.timing, clock
        known = [*claimed.commits, *(each.as_commit() for each in carried)]
        self._commits = list({commit.id: commit for commit in known}.values())
        self._carried = {each.draft.id for each in carried if each.plans}
        self._last_signature = claimed.last_signature
        self._chosen_id = claimed.rewinds[-1].commit_id if claimed.rewinds else None
        self.resume = self._plan_restore()
        self._observed = Observed()
        self._silence = {name: Deadline(job.timing.join_s, clock) for name in self.nodes.names}
        self._late_join = Deadline(job.timing.straggler_s, clock)  # runs once a stop is asked
        self._real_failure = Deadline(job.timing.straggler_s, clock)  # runs once a rank fails
        self._master_port: int | None = None
        self._stage: StopStage | None = None
        self._stopping: Stopping | None = None
        self._said_saving = False
        self._fault: NodestageError | None = None
        self._upload_error = ""
        self._since_start = Deadline(job.timing.resume_s, clock)
        self._stop_began_at = 0.0
        self._failed_at_once = self._ends_early = False

    def _plan_restore(self) -> Restore | None:
        restore = catalog.plan_restore(self._commits)
        looks_back = not self._training.program.checkpoints_may_move
        return restore if looks_back or not restore else Restore(restore.commit)

    def hear(self, state: NodeState) -> Order:
        """Take in one node's state, and return its order. A lost node stays lost."""
        node, resume = state.node, self.resume
        if not (lost := node in self.nodes.lost):
            self.nodes.latest[node] = state
            self._silence[node] = Deadline(self._timing.peer_silence_s, self._clock)
        head = self.nodes.latest.get(self.nodes.names[0])
        if lost:  # if it lives, it may yet deliver its snapshots
            held = self.uploads.queue.orders_for(node, state.folder.snapshots)
            folder = FolderOrder(checkpoints=held)
        else:
            folder = self.uploads.hear(node, state.folder)
        return Order(
            resume=resume if resume and resume.commit.id != state.resume_id else None,
            master_port=self._master_port,
            stop=StopStage.KILL if lost else self._stage,
            hung=self.hangs.hung,
            head_done=head is not None and head.phase.ranks_ended,
            folder=folder,
        )

    def start(self, master_port: int) -> None:
        """Order the ranks to start, and to meet at this port."""
        self._master_port = master_port
        self._since_start.restart()
        if self.resume:
            self.uploads.tracker.add_restored(self.resume)

    def fail(self, fault: NodestageError) -> None:
        """Give the attempt up, for a reason that outranks all that the nodes say."""
        self._fault, self._stage = fault, StopStage.KILL

    def tick(self, observed: Observed) -> Actions:
        """Bring the orders up to date, and return what else is to be done."""
        self._observed, actions = observed, Actions()
        self._find_lost_nodes(actions)
        self._fall_back_if_damaged(actions)
        self._watch_for_hang(actions)
        self._decide_stop(actions)
        self._decide_uploads(actions)
        actions.start = self._may_start()
        if self.nodes.all_closed:
            self._decide_end(actions)
        return actions

    @property
    def facts(self) -> AttemptFacts:
        return AttemptFacts(
            self.nodes,
            started=self._master_port is not None,
            asked_to_save=self._stopping is not None,
            stop_request=self._observed.stop_request,
            hung_for_s=self.hangs.quiet_s if self.hangs.hung else None,
            fault=self._observed.superseded or self._fault,
            upload_error=self._upload_error,
            blame=self._blame(),
        )

    def decide_restart(self) -> Restart | GiveUp | None:
        """Decide whether the ranks start again on these nodes. None leaves that to the flow."""
        facts, states = self.facts, self.nodes.joined
        is_stopping = facts.stop_request or any(state.stop_request for state in states)
        if not self._restarts or self.nodes.lost or is_stopping or facts.upload_error:
            return None
        verdict = judge(facts)
        if verdict.ending is not Ending.FAILED or not verdict.error:
            return None
        pending = (each.draft for each in self.uploads.queue.pending)
        newest = catalog.resume_point([*self._commits, *self._committed.values(), *pending])
        return decide_restart(self._restarts, verdict.error, newest.id if newest else None)

    def forgo_restart(self) -> bool:
        """Make no restart in place after all. Return whether uploads were left for one."""
        self._restarts = None
        return self._ends_early

    def _blame(self) -> Blame:
        """Return what a failure says of the checkpoints. A kill or a lost node says nothing."""
        first, nodes = self.nodes.first_failure, self.nodes
        is_disturbed = nodes.lost or self._stopping or self.hangs.hung or self._fault
        if (
            not first
            or not self._failed_at_once
            or is_disturbed
            or self.uploads.tracker.has_saved()
        ):
            return Blame()
        failure, resumed = first[1], self.resume.commit if self.resume else None
        if not failure.raised or any(state.interruption for state in nodes.joined):
            return Blame()
        if resumed and resumed.id == self._chosen_id:  # a guess does not overrule the user
            resumed = replace(resumed, trust=Trust.WHOLE)
        return blame_for(failure.signature, resumed, self._commits, self._last_signature)

    def _find_lost_nodes(self, actions: Actions) -> None:
        nodes = self.nodes
        if self._observed.stop_request is None:
            self._late_join.restart()
        for name, silence in self._silence.items():
            if (silent := silence.expired) and name not in nodes.lost:
                actions.silent_nodes.append(name)
            never_came = name not in nodes.latest and self._late_join.expired
            if silent or never_came or name in self._observed.lost_nodes:
                nodes.lost.add(name)

    def _fall_back_if_damaged(self, actions: Actions) -> None:
        """Send all the nodes back to an earlier checkpoint if any finds this one damaged."""
        if not self.resume or self._stage:
            return
        damaged = self.resume.commit
        found = (state.damaged_url for state in self.nodes.joined if state.resume_id == damaged.id)
        if not (url := next(filter(None, found), None)):
            return
        if damaged.id == self._chosen_id:
            self.fail(
                NodestageError(
                    f"{url} is missing or damaged, and --resume-from chose that checkpoint. Mend "
                    "it, or choose another: `nodestage checkpoints JOB` lists them."
                )
            )
            return
        self._commits[self._commits.index(damaged)] = replace(damaged, trust=Trust.REJECTED)
        actions.damaged, self.resume = damaged, self._plan_restore()
        if self.resume:
            text = f"{url} is missing or damaged; resuming from {self.resume.commit.name} instead"
            actions.notices.append(Notice(text, warning=True))
            return
        remedy = f"Mend it, or start over: remove checkpoints/{damaged.id}.json, or use --fresh."
        if damaged.id in self._carried:
            remedy = "It was only on the nodes, so running the job again starts over."
        problem = f"{url} is missing or damaged, and there is no sound checkpoint before it."
        self.fail(NodestageError(f"{problem} {remedy}"))

    def _watch_for_hang(self, actions: Actions) -> None:
        if self._master_port is None or self._stage or self.nodes.ranks_ended:
            return
        states = self.nodes.joined
        markers = [state.progress_marker for state in states]
        if warning := self.hangs.tick(markers, any(state.frozen for state in states)):
            actions.notices.append(Notice(warning, warning=True))
        if self.hangs.may_kill(self.nodes.stacks):
            self._stage = StopStage.KILL

    def _decide_stop(self, actions: Actions) -> None:
        nodes, states, first = self.nodes, self.nodes.joined, self.nodes.first_failure
        requests = {state.stop_request for state in states}
        gentle = {StopKind.CANCEL, StopKind.INTERRUPT} & {*requests, self._observed.stop_request}
        # Ranks that a scheduler's signal reached too may have exited 0 with their work undone.
        finished = nodes.all_succeeded and not any(state.cut_short for state in states)
        if gentle and not (self._stage or first or finished):
            self._stopping = Stopping(self._training, self._timing, self._clock)
            self._stop_began_at = self._clock()
        if self._stopping and self._stage is not StopStage.KILL:
            for left in filter(None, (state.time_left for state in states)):
                self._stopping.limit(left)
            awaits_sigterm = all(s.awaits_sigterm or s.phase.ranks_ended for s in states)
            saving = self.uploads.tracker.being_saved(self._stop_began_at)
            in_grace = self._stopping.stage is StopStage.SAVE and any(s.in_grace for s in states)
            held = self._stopping.advance(bool(saving) or in_grace, awaits_sigterm)
            if held and saving and not self._said_saving:
                self._said_saving = True
                actions.notices.append(Notice(f"waiting for {', '.join(saving)} to be complete"))
            self._stage = self._stopping.stage
        if first is None:
            self._real_failure.restart()
            self._failed_at_once = not self._since_start.expired
        if (
            nodes.lost
            or self._observed.superseded
            or StopKind.ABORT in requests
            # A rank that fails because a peer vanished may exit before that peer does.
            or (first and (not first[1].is_secondary or self._real_failure.expired))
            or (self._stage is StopStage.TERM and any(state.killed for state in states))
        ):
            self._stage = StopStage.KILL

    def _decide_uploads(self, actions: Actions) -> None:
        uploads = self.uploads
        uploads.commit_error, uploads.kept = self._observed.commit_error, self._observed.to_restore
        if committed := self._observed.committed:
            self._committed[committed[1].priority] = committed[1]
        actions.commit = uploads.to_commit(self._observed.committed)
        warnings = uploads.advance(self._ranks_state(), stopping=self._stopping is not None)
        actions.notices += [Notice(text, warning=True) for text in warnings]

    def _ranks_state(self) -> RanksState:
        nodes = self.nodes
        if nodes.all_succeeded and not self.hangs.hung:
            signalled = any(state.cut_short for state in nodes.joined)
            return RanksState.STOPPED if signalled else RanksState.FINISHED
        killed = self._stage is StopStage.KILL or any(state.killed for state in nodes.joined)
        crashed = killed or self.hangs.hung or nodes.first_failure
        return RanksState.CRASHED if crashed else RanksState.RUNNING

    def _may_start(self) -> bool:
        if self._master_port is not None or self._stage:
            return False
        restored = {state.resume_id for state in self.nodes.joined}
        return self.nodes.all_in(NodePhase.READY) and restored == {
            self.resume and self.resume.commit.id
        }

    def _decide_end(self, actions: Actions) -> None:
        self._upload_error = self.uploads.hopeless_error(stopping=self._stopping is not None)
        self._ends_early = not self.uploads.is_done and self._may_hand_over()
        if self._upload_error or self.uploads.is_done or self._ends_early:
            actions.notices += [Notice(text, warning=True) for text in self.uploads.not_kept()]
            actions.over, self._stage = True, StopStage.KILL

    def _may_hand_over(self) -> bool:
        """Return whether a restart in place follows, which then need not wait for the uploads."""
        # A record is revised only once its files are stored.
        is_ready = self.uploads.is_whole_on_nodes and not self._blame().revised
        return is_ready and not self.uploads.error and isinstance(self.decide_restart(), Restart)
