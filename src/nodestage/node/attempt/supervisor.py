"""One node's part in an attempt: it follows the coordinator's orders, and needs no flow."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from nodestage.errors import NodestageError, Stopped, TransientError, explain
from nodestage.node.attempt.log_uploader import LogUploader
from nodestage.node.attempt.node_states import NodeStates
from nodestage.node.attempt.node_storage import NodeStorage
from nodestage.node.attempt.rank_monitor import RankMonitor
from nodestage.node.attempt.room import Room
from nodestage.node.attempt.stray_files import StrayFiles
from nodestage.node.attempt.verdict import AttemptFacts, judge
from nodestage.node.checkpoints.folder import CheckpointFolder
from nodestage.node.context import Context
from nodestage.node.metrics.reporter import MetricsReporter
from nodestage.node.ranks.failures import blank_details
from nodestage.node.ranks.processes import Ranks
from nodestage.node.ranks.starter import Starter
from nodestage.node.staging.datasets import Datasets
from nodestage.protocol.attempt import NodeResult, RanksEnded, Rendezvous, StopKind
from nodestage.protocol.coordination import Failure, NodePhase, NodeState, Order, StopStage
from nodestage.protocol.copies import nodes_to_have
from nodestage.protocol.endings import ErrorRecord
from nodestage.protocol.mailbox import CODE_FILE
from nodestage.protocol.pace import exchange_pause_s
from nodestage.protocol.stack_report import StackRecord
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_background

_TICK_S = 0.1
_HURRY_S = 1.0
_EXIT_ON_SIGTERM = 128 + signal.SIGTERM  # with which a script that has saved may end


class NodeSupervisor:
    """Takes one node through the `NodePhase`s: restores, runs the ranks and uploads their files."""

    def __init__(
        self,
        context: Context,
        rendezvous: Rendezvous,
        storage: NodeStorage,
        datasets: Datasets,
        lost_nodes: set[str],
    ) -> None:
        self.phase = NodePhase.PREPARING
        self.progress_marker: int | None = 0  # rises with each look at the ranks, until the last
        self.ranks_ended: Future[RanksEnded] = Future()
        self._context = context
        self._program = context.training.program
        self._timing = context.job.timing
        self._rendezvous = rendezvous
        self._resume = rendezvous.resume  # the coordinator names another if this one is damaged
        self._workspace = workspace = storage.new_workspace(rendezvous.attempt)
        self._stop = context.stop_request
        self._lost_nodes = lost_nodes
        self._datasets = datasets
        self._output = storage.output
        folder = self._folder = CheckpointFolder(
            context, workspace, rendezvous.attempt, storage.checkpoints
        )
        self._room = Room(
            context.cache,
            workspace,
            context.journal,
            lambda: folder.largest_save_bytes,
            [lambda _: folder.ask_for_room()],
            folder.free_copies,
        )
        self._ranks = Ranks(context, workspace, self._room.is_short)
        self._logs = LogUploader(
            workspace, self._ranks.logs, self._output, rendezvous.attempt, context.journal
        )
        self._starter = Starter(context, workspace, self._ranks, datasets.staged, datasets.packages)
        self._metrics = MetricsReporter(context, workspace, folder)
        self._monitor = RankMonitor(
            context.training, workspace, self._folder, self._ranks, context.journal
        )
        self._stray_files = StrayFiles(workspace, context.journal)
        self._runs_for_head = context.index > 0 and context.training.launcher.starts_from_head
        self._failures: list[Failure] = []
        self._killed = self._cut_short = self._sent_sigterm = self._awaits_sigterm = False
        self._grace: Deadline | None = None  # from when the save flag is raised here
        self._scan_after_grace = math.inf  # its number
        self._damaged_url: str | None = None
        self._stacks: list[StackRecord] | None = None
        self._last_writes: Deadline | None = None  # a child may still save after the ranks exit
        self._ranks_ended = threading.Event()  # or will never start, which ends a restore
        self._running: Deadline | None = None
        self._news = threading.Event()  # for this thread
        self._new_state = threading.Event()  # for the one that sends it
        self._hurry = Deadline(_HURRY_S)
        self._background = ThreadPoolExecutor(1, thread_name_prefix="supervisor")
        self._background_work = self._in_background(self._prepare)
        self._mirror_work: Future[None] | None = None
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
                self._news.clear()
                self._advance(self._order)
                before, state = self._state, self._current_state()
                self._state, self.progress_marker = state, (self.progress_marker or 0) + 1
                if (before.phase, before.failures) != (state.phase, state.failures):
                    self._hurry.restart()
                    self._new_state.set()
                self._news.wait(_TICK_S)
        finally:
            self.progress_marker = None
            self._done.set()
            self._end_ranks()
        if not self.phase.ranks_ended:
            self._folder.end(ran=self.phase is NodePhase.RUNNING)
            self._logs.upload(last=True)
        if self._mirror_work is None:
            self._finish_mirror(completed=False)
        self._folder.close()
        self._background.shutdown(wait=False)
        return result

    def _in_background(self, work: Callable[..., None], **options: bool) -> Future[None]:
        future = self._background.submit(work, **options)
        future.add_done_callback(lambda _: self._news.set())
        return future

    def stacks(self) -> list[StackRecord]:
        return self._monitor.stacks(self._context.node.name, ending=False)

    def _exchange(self) -> None:
        """Send this node's state and fetch its order, over and over."""
        at = self._rendezvous
        with contextlib.closing(self._context.network.dial_at(at.address, at.port)) as client:
            while not self._done.is_set():
                self._new_state.clear()
                state = self._state
                # The wait for a child that outlives the ranks has its own limit, and is no hang.
                waiting = self._last_writes is not None and not state.phase.ranks_ended
                progress = self.progress_marker if waiting else self._monitor.progress_marker
                state = replace(  # from here, as a scan may take long
                    state,
                    attempt=at.attempt,
                    progress_marker=f"{progress} {self._datasets.progress_marker}",
                    folder=self._folder.with_snapshots(state.folder),
                    stop_request=self._stop.kind,
                    interruption=self._stop.interruption,
                    time_left=self._stop.time_left,
                )
                if (order := client.ask(state)) and not self._done.is_set():
                    self._silence.restart()
                    if order != self._order:
                        self._folder.follow(order.folder)
                        self._order = order
                        self._news.set()
                is_calm = state.phase is NodePhase.RUNNING and not state.failures
                hurried = not (is_calm or self._hurry.expired)
                self._new_state.wait(
                    exchange_pause_s(len(self._context.job.nodes), hurried=hurried)
                )

    def _result_if_cut_off(self) -> NodeResult | None:
        """Return a result of this node's own making, if the coordinator's node is lost."""
        first = self._context.job.nodes[0].name
        if first not in self._lost_nodes:
            if not self._silence.expired:
                return None
            self._context.journal.lost(first, self._silence.limit_s)
        verdict = judge(AttemptFacts(NodeStates([first], lost={first})))
        assert verdict.error
        return NodeResult(verdict.ending.status, ErrorRecord.of(verdict.error))

    def _current_state(self) -> NodeState:
        monitor, ended = self._monitor, self.phase.ranks_ended
        unheard = self._order.folder.heard_scan < self._scan_after_grace
        return NodeState(
            node=self._context.node.name,
            phase=self.phase,
            resume_id=self._resume.commit.id if self._resume else None,
            damaged_url=self._damaged_url,
            failures=list(self._failures),
            killed=self._killed,
            cut_short=self._cut_short,
            awaits_sigterm=self._awaits_sigterm,
            in_grace=self.phase is NodePhase.RUNNING and unheard and not self._awaits_sigterm,
            frozen=monitor.frozen and not ended,
            stacks=self._stacks,
            folder=self._folder.state(),
            summary=self._workspace.read_json("summary") if ended else None,
        )

    def _advance(self, order: Order) -> None:
        try:
            if order.hung and self._stacks is None:
                self._stacks = []  # and so it stays, if they cannot be had
                self._stacks = self._monitor.stacks(self._context.node.name, ending=True)
            heard_all = self._folder.do_file_orders()
            if self.phase in (NodePhase.PREPARING, NodePhase.READY):
                self._get_ready(order)
            elif self.phase is NodePhase.RUNNING:
                self._supervise(order)
            elif self.phase is NodePhase.ENDED and self._background_work.done() and heard_all:
                self._close(order)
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
                self._background_work = self._in_background(self._restore)
            elif self.phase is NodePhase.READY and order.master_port is not None:
                self.phase, self._running = NodePhase.RUNNING, Deadline()
                self._folder.hand_to_ranks()
                rendezvous = replace(self._rendezvous, resume=self._resume)
                self._starter.start(rendezvous, order.master_port)
                in_background(lambda: self._metrics.watch(until=self._ranks_ended), "metrics")
            elif not self._damaged_url:
                self.phase = NodePhase.READY

    def _prepare(self) -> None:
        code, output = self._context.mailbox / CODE_FILE, self._output
        self._room.make()
        if code.exists():
            self._workspace.unpack_code(code)
        self._starter.link_writable_datasets()
        with contextlib.suppress(NodestageError):
            if output.store.is_local and not output.claim(self._rendezvous.attempt):
                self._context.journal.notice(
                    f"{output.store.url} does not show what the first node wrote there. "
                    "Unless `output` is one shared folder, checkpoints will be split.",
                    warning=True,
                )
        self._restore()

    def _restore(self) -> None:
        if resume := self._resume:
            context = self._context
            nodes, own_only = context.job.nodes, context.training.restores_own
            files = (file for each in (resume.commit, *resume.beside) for file in each.files)
            here = (
                f
                for f in files
                if not f.writer or context.index in nodes_to_have(f, nodes, own_only)
            )
            self._room.make(sum(file.size for file in here))
            self._damaged_url = self._folder.restore(resume, self._ranks_ended)
        elif self._rendezvous.attempt > 1:
            self._folder.restore_results(self._ranks_ended)

    def _supervise(self, order: Order) -> None:
        monitor = self._monitor
        if order.stop is StopStage.SAVE:
            self._workspace.save_flag.touch()
            may_watch_flag = self._workspace.code_names_save_flag
            self._awaits_sigterm = not may_watch_flag and self._ranks.catch_sigterm()
            self._grace = self._grace or Deadline(self._context.training.stop_grace_s)
            if self._grace.expired and self._scan_after_grace == math.inf:
                monitor.scan()
                self._scan_after_grace = self._folder.last_scan
        elif order.stop is StopStage.TERM and not self._sent_sigterm:
            self._sent_sigterm = True
            monitor.scan()
            self._folder.note_signal()
            self._ranks.send_sigterm()
        # A scheduler may have signalled the ranks itself.
        signalled = self._sent_sigterm or self._stop.kind is StopKind.INTERRUPT
        good = (0, _EXIT_ON_SIGTERM) if signalled else (0,)
        exited = order.head_done if self._runs_for_head else self._ranks.all_exited_with(good)
        if exited and self._last_writes is None:
            self._cut_short = signalled
            self._last_writes = Deadline(self._timing.save_s)
        if exited or monitor.is_due:
            monitor.scan()
        # Looked at after the scan: a crash closes files, and that must not pass for completion.
        failures = [each for each in self._ranks.failures() if each.exit_code not in good]
        ended_by_us = self._sent_sigterm or order.hung
        self._failures = [] if ended_by_us else failures
        if self._last_writes and (not self._folder.is_being_written or self._last_writes.expired):
            self._finish(killed=False)
        elif order.stop is StopStage.KILL or (failures and self._sent_sigterm):
            self._finish(killed=True)
        elif self._background_work.done() and self._logs.is_due:
            self._background_work = self._in_background(self._logs.upload)
        elif self._background_work.done() and self._stray_files.is_due:
            self._background_work = self._in_background(self._stray_files.warn_early)

    def _finish(self, *, killed: bool) -> None:
        self._killed |= killed
        if self.phase.ranks_ended:
            return
        self._failures = self._room.explain(self._failures)
        self._end_ranks()
        ran, self.phase = self.phase is NodePhase.RUNNING, NodePhase.ENDED
        try:
            self._folder.end(ran=ran)
        finally:
            if ran:
                self._background.submit(self._stray_files.warn_at_end)
                self._background.submit(self._metrics.report_curves)
            self._background_work = self._in_background(self._logs.upload, last=True)
        self._monitor.scan()

    def _close(self, order: Order) -> None:
        if self._mirror_work is None:
            completed = order.folder.completed
            self._mirror_work = self._in_background(self._finish_mirror, completed=completed)
        elif self._mirror_work.done():
            self.phase = NodePhase.CLOSED

    def _finish_mirror(self, *, completed: bool) -> None:
        """Logs and results do not hold up a cancel or a restart for long."""
        limit = Deadline() if completed else Deadline(self._timing.behind_s)
        self._folder.finish_mirror(limit, completed=completed)

    def _end_ranks(self) -> None:
        if not self._ranks_ended.is_set():
            signalled = self._sent_sigterm or self._stacks is not None
            ran_s = self._running.elapsed_s if self._running else 0.0
            self._ranks.end(gently=self._program.takes_sigterm and not signalled)
            self._ranks_ended.set()
            messages = [failure.message for failure in self._failures]
            signature = self._failures[0].signature if messages else ""
            self.ranks_ended.set_result(
                RanksEnded(messages, signature, ran_s, self._folder.figures)
            )
