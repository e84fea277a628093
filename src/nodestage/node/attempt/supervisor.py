"""One node's part in an attempt: it follows the coordinator's orders, and needs no flow."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from nodestage.errors import NodestageError, Stopped, TransientError, explain
from nodestage.node.attempt.log_uploader import LogUploader
from nodestage.node.attempt.node_states import NodeStates
from nodestage.node.attempt.rank_monitor import RankMonitor
from nodestage.node.attempt.room import Room
from nodestage.node.attempt.stray_files import StrayFiles
from nodestage.node.attempt.verdict import AttemptFacts, judge
from nodestage.node.checkpoints.restore import restore
from nodestage.node.checkpoints.uploader import Uploader
from nodestage.node.context import Context
from nodestage.node.net import rpc
from nodestage.node.ranks.failures import blank_details
from nodestage.node.ranks.processes import Ranks
from nodestage.node.ranks.starter import Starter
from nodestage.node.ranks.workspace import Workspace
from nodestage.node.stop_request import StopRequest
from nodestage.protocol.attempt import AttemptResult, NodeResult, RanksEnded, Rendezvous, StopKind
from nodestage.protocol.coordination import Failure, NodePhase, NodeState, Order, StopStage
from nodestage.protocol.endings import AttemptStatus, ErrorRecord
from nodestage.protocol.mailbox import CODE_FILE
from nodestage.protocol.replies import StagedDataset
from nodestage.protocol.stack_report import StackRecord
from nodestage.system.deadline import Deadline
from nodestage.system.files import remove_tree
from nodestage.system.parallel import in_background

_TICK_S = 0.1


class NodeSupervisor:
    """Takes one node through the `NodePhase`s: restores, runs the ranks and uploads their files."""

    def __init__(
        self,
        context: Context,
        rendezvous: Rendezvous,
        workspace: Workspace,
        datasets: Mapping[str, StagedDataset],
        stop: StopRequest,
        lost_nodes: set[str],
    ) -> None:
        self.phase = NodePhase.PREPARING
        self.progress_marker: int | None = 0  # rises with each look at the ranks, until the last
        self._context = context
        self._program = program = context.training.program
        self._timing = context.job.timing
        self._rendezvous = rendezvous
        self._resume = rendezvous.resume  # the coordinator names another if this one is damaged
        self._workspace = workspace
        self._stop = stop
        self._lost_nodes = lost_nodes
        self._output = context.open_output()
        self._room = Room(
            context.cache, workspace, context.journal, lambda: self._monitor.largest_save_bytes
        )
        self._ranks = Ranks(context, workspace, self._room.is_short)
        self._logs = LogUploader(
            workspace, self._ranks.logs, self._output, rendezvous.attempt, context.journal
        )
        self._starter = Starter(context, workspace, self._ranks, datasets)
        self._monitor: RankMonitor = RankMonitor(
            context.training, workspace, self._ranks, context.journal
        )
        self._uploader = Uploader(
            workspace.outbox,
            self._monitor.scanner,
            self._output,
            context.journal,
            move=program.checkpoints_may_move,
        )
        self._stray_files = StrayFiles(workspace, context.journal)
        self._hosts_guests = context.index > 0 and context.training.launcher.starts_from_head
        self._failures: list[Failure] = []
        self._killed = self._cut_short = self._sent_sigterm = self._awaits_sigterm = False
        self._damaged_url: str | None = None
        self._stacks: list[StackRecord] | None = None
        self._last_writes: Deadline | None = None  # a child may still save after the ranks exit
        self._ranks_ended = threading.Event()
        self._background = ThreadPoolExecutor(1, thread_name_prefix="supervisor")
        self._background_work: Future[None] = self._background.submit(self._prepare)
        self._order = Order()
        self._state = self._current_state()
        self._silence = Deadline(self._timing.peer_silence_s)
        self._done = threading.Event()

    def run(self) -> NodeResult:
        """Take part until the coordinator has recorded the result, and return that."""
        try:
            # The coordinator hears from that thread even while this one waits for ranks to die.
            threading.Thread(target=self._exchange, daemon=True, name="node state").start()
            in_background(lambda: self._room.watch(until=self._done), "room")
            while not (result := self._order.result or self._result_if_cut_off()):
                self._advance(self._order)
                self._state = self._current_state()
                self.progress_marker = (self.progress_marker or 0) + 1
                time.sleep(_TICK_S)
        finally:
            self.progress_marker = None
            self._done.set()
            self._end_ranks()
            kept = self._uploader.close()
        if not self.phase.ranks_ended:
            self._logs.upload(last=True)
        undelivered = self._context.cache.scratch.undelivered / self._workspace.outbox.name
        if result.status is AttemptStatus.COMPLETED:
            remove_tree(undelivered)  # an earlier attempt's, and this one has gone past it
        return NodeResult(**vars(result), undelivered=[str(undelivered / p.name) for p in kept])

    def await_ranks(self) -> RanksEnded:
        self._ranks_ended.wait()
        failures = self._failures
        signature = failures[0].signature if failures else ""
        return RanksEnded([failure.message for failure in failures], signature)

    def stacks(self) -> list[StackRecord]:
        return self._monitor.stacks(self._context.node.name, ending=False)

    def _exchange(self) -> None:
        """Send this node's state and fetch its order, over and over."""
        at, token = self._rendezvous, self._context.secrets.token
        client = rpc.Client(at.address, at.port, token, self._timing.quick_call_s)
        with contextlib.closing(client):
            while not self._done.wait(_TICK_S):
                state = replace(
                    self._state,
                    snapshots=self._uploader.snapshots,
                    upload_error=self._uploader.error,
                    stop_request=self._stop.kind,
                    interruption=self._stop.interruption,
                    time_left=self._stop.time_left,
                )
                if order := client.ask(state):
                    self._uploader.follow(order.checkpoints)
                    self._order = order
                    self._silence.restart()

    def _result_if_cut_off(self) -> AttemptResult | None:
        """Return a result of this node's own making, if the coordinator's node is lost."""
        first = self._context.job.nodes[0].name
        if first not in self._lost_nodes:
            if not self._silence.expired:
                return None
            self._context.journal.lost(first, self._silence.limit_s)
        verdict = judge(AttemptFacts(NodeStates([first], lost={first})))
        assert verdict.error
        return AttemptResult(verdict.ending.status, ErrorRecord.of(verdict.error))

    def _current_state(self) -> NodeState:
        monitor, ended = self._monitor, self.phase.ranks_ended
        # The wait for a child that outlives the ranks has its own limit, and is no hang.
        waiting = self._last_writes is not None and not ended
        return NodeState(
            node=self._context.node.name,
            phase=self.phase,
            resume_id=self._resume.id if self._resume else None,
            damaged_url=self._damaged_url,
            failures=list(self._failures),
            killed=self._killed,
            cut_short=self._cut_short,
            awaits_sigterm=self._awaits_sigterm,
            progress_marker=str(self.progress_marker) if waiting else monitor.progress_marker,
            frozen=monitor.frozen and not ended,
            stacks=self._stacks,
            candidates=monitor.candidates,
            scans=None if ended else monitor.scans,
            summary=self._workspace.read_json("summary") if ended else None,
        )

    def _advance(self, order: Order) -> None:
        try:
            if order.hung and self._stacks is None:
                self._stacks = []  # and so it stays, if they cannot be had
                self._stacks = self._monitor.stacks(self._context.node.name, ending=True)
            if self.phase in (NodePhase.PREPARING, NodePhase.READY):
                self._get_ready(order)
            elif self.phase is NodePhase.RUNNING:
                self._supervise(order)
            elif self.phase is NodePhase.ENDED and self._background_work.done():
                self.phase = NodePhase.CLOSED
        except Stopped:
            self._finish(killed=True)
        except Exception as caught:
            error = explain(caught, "the attempt cannot go on")
            message = self._context.journal.scrubber.text(str(error))
            signature = blank_details(message, self._context.node.scratch)
            restartable = isinstance(caught, TransientError)
            self._failures.append(Failure(message, signature, time.time(), restartable=restartable))
            self._finish(killed=True)

    def _get_ready(self, order: Order) -> None:
        if order.stop:
            self._finish(killed=True)
        elif self._background_work.done():
            self._background_work.result()
            if order.resume and order.resume != self._resume:
                self._resume, self._damaged_url = order.resume, None
                self.phase = NodePhase.PREPARING
                self._background_work = self._background.submit(self._restore)
            elif self.phase is NodePhase.READY and order.master_port is not None:
                self.phase = NodePhase.RUNNING
                rendezvous = replace(self._rendezvous, resume=self._resume)
                self._starter.start(rendezvous, order.master_port)
            elif not self._damaged_url:
                self.phase = NodePhase.READY

    def _prepare(self) -> None:
        code, output = self._context.mailbox / CODE_FILE, self._output
        self._room.make()
        if code.exists():
            self._workspace.unpack_code(code)
        with contextlib.suppress(NodestageError):
            if output.store.is_local and not output.claim(self._rendezvous.attempt):
                self._context.journal.notice(
                    f"{output.store.url} does not show what the first node wrote there. "
                    "Unless `output` is one shared folder, checkpoints will be split.",
                    warning=True,
                )
        self._restore()

    def _restore(self) -> None:
        if commit := self._resume:
            self._room.make(beyond_bytes=commit.size_bytes)
            folder = self._workspace.checkpoints
            self._damaged_url = restore(self._output, commit, folder, self._stop.event)
            self._monitor.scanner.note_restored(commit.name)

    def _supervise(self, order: Order) -> None:
        monitor = self._monitor
        if order.stop is StopStage.SAVE:
            self._workspace.save_flag.touch()
            may_watch_flag = self._workspace.code_names_save_flag
            self._awaits_sigterm = not may_watch_flag and self._ranks.catch_sigterm()
        elif order.stop is StopStage.TERM and not self._sent_sigterm:
            self._sent_sigterm = True
            monitor.distrust_open_candidates()
            self._ranks.send_sigterm()
        exited = order.head_done if self._hosts_guests else self._ranks.all_succeeded()
        if exited and self._last_writes is None:
            self._cut_short = self._stop.kind is StopKind.INTERRUPT
            self._last_writes = Deadline(self._timing.save_s)
        if exited or monitor.is_due:
            monitor.scan()
        # Looked at after the scan: a crash closes files, and that must not pass for completion.
        failures = self._ranks.failures()
        ended_by_us = self._sent_sigterm or order.hung
        self._failures = [] if ended_by_us else failures
        if self._last_writes and (not monitor.is_writing or self._last_writes.expired):
            self._finish(killed=False)
        elif order.stop is StopStage.KILL or (failures and self._sent_sigterm):
            self._finish(killed=True)
        elif self._background_work.done() and self._logs.is_due:
            self._background_work = self._background.submit(self._logs.upload)
        elif self._background_work.done() and self._stray_files.is_due:
            self._background_work = self._background.submit(self._stray_files.warn_early)

    def _finish(self, *, killed: bool) -> None:
        self._killed |= killed
        if self.phase.ranks_ended:
            return
        self._failures = self._room.explain(self._failures)
        self._end_ranks()
        if self._program.checkpoints_appear_whole and self.phase is NodePhase.RUNNING:
            self._monitor.scan()  # so even those of a rank that was killed count
        self._uploader.writers_ended = True
        if self.phase is NodePhase.RUNNING:
            self._background.submit(self._stray_files.warn_at_end)
        self.phase = NodePhase.ENDED
        self._background_work = self._background.submit(self._logs.upload, last=True)

    def _end_ranks(self) -> None:
        if not self._ranks_ended.is_set():
            signalled = self._sent_sigterm or self._stacks is not None
            self._ranks.end(gently=self._program.takes_sigterm and not signalled)
            self._ranks_ended.set()
