"""The agent's main loop: it takes steps from the inbox, runs them and journals the replies."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn

from nodestage.errors import Interrupted, NodestageError, Stopped, explain
from nodestage.node.context import Context
from nodestage.node.handlers import Handlers
from nodestage.node.inbox import open_inbox
from nodestage.node.ranks.census import offspring
from nodestage.node.watchdog import Watchdog, Workload
from nodestage.protocol import mailbox
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.codec import Malformed, decode, digest, encode
from nodestage.protocol.coordination import TimeLeft
from nodestage.protocol.endings import ErrorRecord
from nodestage.protocol.events import PROTOCOL, Heartbeat, Reply, TrainingProgress
from nodestage.protocol.job import ResolvedJob, Secrets
from nodestage.protocol.mailbox import ExitReason, ExitRecord, Message
from nodestage.protocol.replies import Activity, AgentState, AgentStatus
from nodestage.protocol.steps import (
    STEPS,
    Clean,
    Configure,
    GetStatus,
    KeepAlive,
    Leave,
    Renew,
    Stage,
    StageAll,
    Step,
    Stop,
)
from nodestage.protocol.timing import Timing
from nodestage.stores import credentials
from nodestage.stores.variables import usable_here
from nodestage.system import processes
from nodestage.system.deadline import Deadline, Interval
from nodestage.system.files import write_json
from nodestage.system.parallel import in_background, within

# A mailbox may lie on a shared file system, so it is polled fast only soon after a reply.
_POLL_S, _SLOW_POLL_S = 0.03, 0.2
_IDLE = ExitRecord(ExitReason.IDLE, "it had no work, and no word from a flow")


class Agent:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._timing = timing = context.job.timing
        self._journal = context.journal
        self._handlers = Handlers(context)
        self._inbox = open_inbox(context)
        self._work: dict[tuple[type[Step[Any]], object], Future[Any]] = {}
        self._followers: dict[str, Deadline] = {}  # by flow, until it counts as gone
        self._no_flow = Deadline(timing.idle_exit_s)
        self._polling_fast = Deadline(mailbox.QUIET_AFTER_S)
        self._linger = Deadline(timing.linger_s)
        self._time_limit = Deadline()  # until it must save
        self._allocation_end = Deadline()
        self._grace_s = timing.notice_s
        self._leaving = self._configured = self._cancelled = self._exiting = False
        self._signalled = False
        self._job_digest = context.job.digest  # from before the nodes are named for their hosts

    def run(self) -> None:
        """Serve until told to leave, or idle for too long. Then clean up."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        threading.Thread(target=self._watch, daemon=True, name="watchdog").start()
        heartbeat = Interval(self._timing.heartbeat_s)
        while not self._may_exit():
            quiet_s = self._journal.hold_s = self._quiet_s()
            if self._time_limit.expired:
                left_s = self._allocation_end.remaining_s
                why = "the allocation is about to reach its time limit"
                self._interrupt(why, TimeLeft(left_s, left_s))
            if heartbeat.due():
                self._journal.emit(Heartbeat(PROTOCOL))
            for message in self._inbox.take(quiet_s):
                self._handle(message)
            if self._is_idle() and not self._leaving:
                _record_exit(self._context, _IDLE)
                self._leave()
            time.sleep(_SLOW_POLL_S if self._polling_fast.expired else _POLL_S)
        self._exiting = True
        self._handlers.clean(drop=self._context.job.training is not None)

    def _quiet_s(self) -> float:
        in_long_step = self._polling_fast.expired and self._is_busy() and not self._leaving
        return self._inbox.quiet_s if in_long_step else 0.0

    def _is_idle(self) -> bool:
        timing = self._timing
        limit_s = timing.finished_exit_s if self._handlers.finished else timing.idle_exit_s
        return not self._is_busy() and self._no_flow.elapsed_s > limit_s

    def _is_busy(self) -> bool:
        return self._handlers.attempts.running or bool(self._steps_under_way())

    def _steps_under_way(self) -> frozenset[type[Step[Any]]]:
        return frozenset(kind for (kind, _), work in self._work.copy().items() if not work.done())

    def _may_exit(self) -> bool:
        """Whether the loop is over. After a preemption, the flow first gets to fetch the result."""
        if self._is_busy() or not self._leaving:
            self._linger.restart()
            return False
        awaited = self._context.job.training and self._is_followed() and not self._handlers.cleaned
        lingers = awaited and self._context.stop_request.kind is StopKind.INTERRUPT
        return not lingers or self._linger.expired

    def _on_signal(self, *_: object) -> None:
        if self._signalled:  # a second one could arrive while the first holds a lock
            return
        self._signalled = self._leaving = True
        # A spot machine, or `kubectl drain`, may cut a longer grace period short.
        left = TimeLeft(min(self._timing.notice_s, self._grace_s), self._grace_s)
        self._interrupt("the node was taken back, as in a preemption or an eviction", left)

    def _interrupt(self, why: str, left: TimeLeft) -> None:
        self._context.stop_request.limit(left)
        self._context.stop_request.make(StopKind.INTERRUPT, why)

    def _leave(self) -> None:
        self._leaving = True
        self._context.stop_request.make(StopKind.CANCEL)

    def _watch(self) -> None:
        watchdog = Watchdog(self._timing)
        why = Deadline().wait_for(lambda: watchdog.check(self._workload()), longest_pause_s=1)
        stuck = ExitRecord(ExitReason.STUCK, str(why))
        with contextlib.suppress(NodestageError):
            within(self._timing.quick_call_s, lambda: _record_exit(self._context, stuck), "the log")
        _exit(self._context, 1)

    def _workload(self) -> Workload:
        if self._handlers.attempts.running:
            marker = self._handlers.attempts.progress_marker
            return Workload(progress_marker=marker, supervising=marker is not None)
        return Workload(
            frozenset([Clean]) if self._exiting else self._steps_under_way(),
            self._journal.progress,
            leaving=self._leaving,
            abandoned=self._exiting or self._no_flow.expired,
        )

    def _handle(self, message: Message) -> None:
        try:
            step = decode(STEPS[message.step], message.args)
        except (KeyError, Malformed):
            error = NodestageError(
                f"its agent is of another release, and does not know this {message.step} step. "
                "Use the release of nodestage that started the job."
            )
            self._reply(Reply(message.id, error=ErrorRecord.of(error)))
            return
        self._note_sender(message.from_, step)
        match step:
            case Configure() | GetStatus():
                if isinstance(step, Configure):
                    self._configure(step)
                self._reply(Reply(message.id, encode(self._status(message.from_))))
            case Stop():
                self._handlers.attempts.lost_nodes.update(step.lost)
                self._context.stop_request.make(step.how)
                self._cancelled |= step.how is StopKind.CANCEL
            case Renew():
                self._renew(step)
            case Leave():
                self._leave()
            case KeepAlive():
                pass
            case _:
                work = self._start(step, step.subject if step.once else message.id)
                work.add_done_callback(lambda done: self._reply_when_done(message, done))

    def _note_sender(self, sender: str, step: Step[Any]) -> None:
        if sender == mailbox.MONITOR:  # or `watch nodestage status` would hold the GPUs
            return
        self._no_flow.restart()
        if isinstance(step, GetStatus | KeepAlive) and not step.following:
            self._followers.pop(sender, None)
        else:
            self._followers[sender] = Deadline(self._timing.presence_s)

    def _is_followed(self, apart_from: str = "") -> bool:
        return any(not left.expired for who, left in self._followers.items() if who != apart_from)

    def _renew(self, step: Renew) -> None:
        for each in step.credentials.values():
            self._journal.scrubber.add(each.values.values())
        credentials.lent.update(step.credentials)
        for problem in step.problems if self._context.index == 0 else ():
            self._journal.notice(problem, warning=True)

    def _configure(self, step: Configure) -> None:
        if not self._configured:
            self._configured = True
            self._context.job = self._context.job.placed_on(step.hosts)
            if step.usable_s is not None:
                self._time_limit = Deadline(step.usable_s)
                self._allocation_end = Deadline(step.left_s or step.usable_s)
            if step.grace_s is not None:
                self._grace_s = step.grace_s

    def _status(self, asker: str) -> AgentStatus:
        job = self._context.job
        return AgentStatus(
            job=self._job_digest,
            token_digest=digest(self._context.secrets.token),
            hosts=[node.name for node in job.nodes],
            code_digest=job.code_digest,
            fresh_token=job.fresh_token,
            continuation=job.continuation,
            training=self._handlers.attempts.running,
            finished=self._handlers.finished,
            watched=self._is_followed(apart_from=asker),
            cancelled=self._cancelled,
            activity=self._activity() if asker == mailbox.MONITOR else None,
        )

    def _activity(self) -> Activity:
        attempt, progress, steps = (
            self._handlers.attempts,
            self._journal.progress,
            self._steps_under_way(),
        )
        state = attempt.state or (
            AgentState.STAGING
            if steps & {Stage, StageAll}
            else AgentState.CHECKING
            if steps
            else AgentState.IDLE
        )
        is_current = (state is AgentState.TRAINING) == isinstance(progress, TrainingProgress)
        return Activity(state, progress if is_current else None, attempt.coordinator_status())

    def _start(self, step: Step[Any], subject: object) -> Future[Any]:
        """Run the step in a thread, unless it is already running or has succeeded."""
        earlier = self._work.get((type(step), subject))
        if earlier and not (earlier.done() and earlier.exception()):
            return earlier
        before = []
        if isinstance(step, Clean):
            self._context.stop_request.make(StopKind.ABORT)
            before = list(self._work.values())

        def perform() -> Any:
            for work in before:
                work.exception(self._timing.save_s)
            try:
                return encode(self._handlers.perform(step))
            except Exception as error:
                if not isinstance(error, NodestageError | OSError):
                    self._journal.notice(traceback.format_exc(), warning=True)
                raise

        started = self._work[type(step), subject] = in_background(perform, step.name)
        return started

    def _reply_when_done(self, message: Message, work: Future[Any]) -> None:
        if (caught := work.exception()) is None:
            self._reply(Reply(message.id, work.result()))
            return
        stop = self._context.stop_request
        if isinstance(caught, Stopped) and stop.kind is StopKind.INTERRUPT:
            caught = Interrupted(f"{stop.interruption}.")
        error = explain(caught, f"the {message.step} step failed")
        self._reply(Reply(message.id, error=ErrorRecord.of(error)))

    def _reply(self, reply: Reply) -> None:
        self._polling_fast.restart()
        self._journal.emit(reply)


def _record_exit(context: Context, record: ExitRecord) -> None:
    """Leave the reason for this agent's exit wherever a back end or a person looks for it."""
    with contextlib.suppress(OSError):
        print(record.text, file=sys.stderr, flush=True)
    with contextlib.suppress(OSError), open("/dev/termination-log", "r+") as kubernetes_message:
        json.dump(encode(record), kubernetes_message)
    with contextlib.suppress(OSError):
        write_json(context.mailbox / mailbox.EXIT_FILE, encode(record))


def _exit(context: Context, code: int) -> NoReturn:
    try:
        processes.end_all(offspring)
        context.journal.flush()
    finally:
        os._exit(code)  # a thread stuck in a dead store must not keep the allocation alive


def _take_secrets(folder: Path, timing: Timing) -> Secrets:
    """Wait for the flow to hand over the secrets, which it does once the journal has appeared."""
    (folder / mailbox.JOURNAL).touch(0o600)
    if text := os.environ.pop(mailbox.SECRETS_VARIABLE, None):
        return Secrets.loads(text)
    # By listing the folder, because NFS would remember a failed open.
    arrived = Deadline(timing.idle_exit_s).wait_for(
        lambda: mailbox.SECRETS_FILE in os.listdir(folder), _POLL_S
    )
    if not arrived:
        sys.exit("No flow was there to give this node its work. Run the job again.")
    text = (folder / mailbox.SECRETS_FILE).read_text()
    (folder / mailbox.SECRETS_FILE).unlink()
    return Secrets.loads(text)


def main(mailbox_path: str, node: str, address: str) -> None:
    folder = Path(mailbox_path)
    job = ResolvedJob.from_json(json.loads((folder / mailbox.JOB_FILE).read_text()))
    secrets = _take_secrets(folder, job.timing)
    os.environ.update(usable_here(secrets.store_env))
    context = Context(folder, job, node, address, os.environ[processes.RUN_VARIABLE], secrets)
    code = 1
    try:
        Agent(context).run()
        code = 0
    except Exception:
        print(context.journal.scrubber.text(traceback.format_exc()), file=sys.stderr, flush=True)
    finally:
        _exit(context, code)
