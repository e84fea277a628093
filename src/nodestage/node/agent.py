"""The agent's main loop: take messages from the mailbox, run steps, answer in the journal.

Every step can be asked for again. One that is running or has succeeded is not run twice: the
new asker gets the same answer. That is how a new orchestrator adopts a live job.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn

from nodestage import errors
from nodestage.errors import Interrupted, LeftAlone, NodestageError, Stopped, explain
from nodestage.node import steps
from nodestage.node.context import Context
from nodestage.node.ranks.census import offspring
from nodestage.node.watchdog import Activity, Watchdog
from nodestage.protocol.codec import Json, digest
from nodestage.protocol.job import ResolvedJob, Secrets
from nodestage.protocol.mailbox import (
    HEARTBEAT_S,
    IDLE_EXIT_S,
    INBOX,
    JOB_FILE,
    JOURNAL,
    MONITOR,
    PRESENCE_S,
    SECRETS_FILE,
    SECRETS_VARIABLE,
    SPENT_EXIT_S,
)
from nodestage.stores.variables import usable_here
from nodestage.system import processes
from nodestage.system.parallel import within
from nodestage.system.processes import RUN_VARIABLE

# A mailbox may lie on a shared file system, so it is polled fast only while a step is expected.
_POLL_S, _SLOW_POLL_S, _EXPECTANT_S = 0.03, 0.2, 3.0
_WIND_DOWN_S = 120.0
_LAST_WORDS_S = 10.0
_STATE_IN_PHASE = {
    **dict.fromkeys(("preparing", "ready"), "restoring"),
    "running": "training",
    **dict.fromkeys(("ended", "closed"), "saving"),
}


class Agent:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._journal = context.journal
        self._inbox = context.mailbox / INBOX
        self._steps = steps.Steps(context)
        self._work: dict[str, Future[Any]] = {}
        self._present: dict[str, float] = {}  # when each orchestrator last spoke
        self._spoken_at = self._answered_at = self._busy_at = time.monotonic()
        self._save_at = math.inf
        self._leaving = self._placed = self._cancelled = self._ending = False
        self._job_digest = context.job.digest  # from before the nodes are named for their hosts

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        threading.Thread(target=self._watch, daemon=True, name="watchdog").start()
        next_heartbeat = 0.0
        while not self._may_exit():
            if time.monotonic() >= self._save_at:
                self._context.interrupt("the allocation is about to reach its time limit")
            if time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + HEARTBEAT_S
                self._journal.emit("heartbeat")
            self._read_inbox()
            patience_s = SPENT_EXIT_S if self._steps.spent else IDLE_EXIT_S
            if not self._busy() and time.monotonic() - self._spoken_at > patience_s:
                _say_last_words(LeftAlone.LAST_WORDS)
                self._leave()
            expectant = time.monotonic() - self._answered_at < _EXPECTANT_S
            time.sleep(_POLL_S if expectant else _SLOW_POLL_S)
        self._ending = True
        self._steps.clean(drop=self._context.job.training is not None)

    def _watch(self) -> None:
        watchdog = Watchdog()
        while not (why := watchdog.tick(time.monotonic(), self._activity())):
            time.sleep(1)
        with contextlib.suppress(NodestageError):
            within(_LAST_WORDS_S, lambda: _say_last_words(why), "the log")
        _exit(self._context, 1)

    def _activity(self) -> Activity:
        if self._steps.training:
            pulse = self._steps.pulse()
            return Activity(signs=pulse, supervising=pulse is not None)
        return Activity(
            frozenset(["clean"] if self._ending else self._under_way()),
            self._journal.progress,
            leaving=self._leaving,
            abandoned=self._ending or time.monotonic() - self._spoken_at > IDLE_EXIT_S,
        )

    def _under_way(self) -> set[str]:
        return {key.partition(" ")[0] for key, work in self._work.copy().items() if not work.done()}

    def _on_signal(self, *_: object) -> None:
        self._leaving = True
        self._context.interrupt("the node was taken back, as in a preemption or an eviction")

    def _may_exit(self) -> bool:
        """An interrupted agent lingers, so that the orchestrator can fetch its result."""
        if self._busy() or not self._leaving:
            self._busy_at = time.monotonic()
            return False
        awaited = self._context.job.training and self._watched("") and not self._steps.cleaned
        lingers = awaited and self._context.stop_request == "interrupt"
        return not lingers or time.monotonic() - self._busy_at > _LAST_WORDS_S

    def _leave(self) -> None:
        self._leaving = True
        self._context.request_stop("cancel")

    def _busy(self) -> bool:
        return self._steps.training or not all(work.done() for work in self._work.values())

    def _read_inbox(self) -> None:
        try:
            names = sorted(os.listdir(self._inbox))
            paths = [self._inbox / n for n in names if n.endswith(".json") and n[0] != "."]
            messages = [json.loads(path.read_text()) for path in paths]
            for path in paths:
                path.unlink()
        except OSError:
            return  # training does not depend on the mailbox
        for message in messages:
            if message["from"] != MONITOR:  # or `watch nodestage status` would hold the GPUs
                self._spoken_at = time.monotonic()
                if message["step"] != "stay":
                    self._present[message["from"]] = self._spoken_at
            self._handle(message["id"], message["from"], message["step"], message["args"])

    def _handle(self, id_: str, sender: str, step: str, args: Json) -> None:
        if step == "hello" and args and not self._placed:
            self._placed = True
            self._context.job = self._context.job.placed_on(args["hosts"])
            if args["usable_s"] is not None:
                self._save_at = time.monotonic() + args["usable_s"]
        if step in ("hello", "goodbye"):
            self._answered_at = time.monotonic()
            self._journal.emit("reply", id=id_, value=self._status(sender))
            if step == "goodbye":
                self._present.pop(sender, None)
        elif step == "stop":
            self._context.lost_nodes.update(args["lost"])
            self._context.request_stop(args["how"])
            self._cancelled |= args["how"] == "cancel"
        elif step == "leave":
            self._leave()
        elif step in steps.NAMES:
            self._start(step, args).add_done_callback(lambda work: self._reply(id_, step, work))
        elif step not in ("ping", "stay"):
            error = NodestageError(f"its agent is of an older release, and has no step {step}.")
            self._journal.emit("reply", id=id_, error=errors.to_wire(error))

    def _watched(self, asker: str) -> bool:
        recently = time.monotonic() - PRESENCE_S
        return any(at > recently for who, at in self._present.items() if who != asker)

    def _status(self, asker: str) -> Json:
        return {
            "job": self._job_digest,
            "edition": digest(self._context.secrets.token),
            "hosts": [node.name for node in self._context.job.nodes],
            "code_digest": self._context.job.code_digest,
            "fresh_token": self._context.job.fresh_token,
            "training": self._steps.training,
            "spent": self._steps.spent,
            "cancelled": self._cancelled,
            "watched": self._watched(asker),
            "standing": self._standing() if asker == MONITOR else None,
        }

    def _standing(self) -> Json:
        found, progress = self._steps.standing(), self._journal.progress
        under_way = self._under_way()
        doing = "staging" if "stage" in under_way else "checking" if under_way else "idle"
        phase = found.pop("phase", None)
        state = _STATE_IN_PHASE[phase] if phase and self._steps.training else doing
        current = progress and (state == "training") == (progress["phase"] == "train")
        return {**found, "state": state, "progress": progress if current else None}

    def _start(self, step: str, args: Json) -> Future[Any]:
        key = f"{step} {args.get('dataset', '')} {args.get('cached_only', '')}"
        if step in steps.QUESTIONS:
            key += digest(args)
        earlier = self._work.get(key)
        if earlier and not (earlier.done() and earlier.exception()):
            return earlier
        others = []
        if step == "clean":
            self._context.request_stop("abort")
            others = list(self._work.values())
        work: Future[Any] = Future()
        self._work[key] = work

        def perform() -> None:
            try:
                for other in others:
                    other.exception(_WIND_DOWN_S)
                work.set_result(getattr(self._steps, step)(**args))
            except Exception as error:
                if not isinstance(error, NodestageError | OSError):
                    self._journal.notice(traceback.format_exc(), warning=True)
                work.set_exception(error)

        threading.Thread(target=perform, daemon=True, name=step).start()
        return work

    def _reply(self, id_: str, step: str, work: Future[Any]) -> None:
        self._answered_at = time.monotonic()
        if caught := work.exception():
            if isinstance(caught, Stopped) and self._context.stop_request == "interrupt":
                caught = Interrupted(f"{self._context.interruption}.")
            error = errors.to_wire(explain(caught, f"the {step} step failed"))
            error["message"] = self._journal.scrubber.text(error["message"])
            self._journal.emit("reply", id=id_, error=error)
        else:
            self._journal.emit("reply", id=id_, value=work.result())


def _say_last_words(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)
    with contextlib.suppress(OSError), open("/dev/termination-log", "r+") as kubernetes_message:
        kubernetes_message.write(text)


def _exit(context: Context, code: int) -> NoReturn:
    try:
        processes.end_all(offspring)
        context.journal.flush()
    finally:
        os._exit(code)  # a thread stuck in a dead store must not keep the allocation alive


def _take_secrets(mailbox: Path) -> Secrets:
    """The journal's first appearance tells the orchestrator that they can be handed over."""
    (mailbox / JOURNAL).touch(0o600)
    if text := os.environ.pop(SECRETS_VARIABLE, None):
        return Secrets.loads(text)
    deadline = time.monotonic() + IDLE_EXIT_S
    while SECRETS_FILE not in os.listdir(mailbox):  # NFS would remember a failed open
        if time.monotonic() > deadline:
            sys.exit("No flow was there to give this node its work. Run the job again.")
        time.sleep(_POLL_S)
    text = (mailbox / SECRETS_FILE).read_text()
    (mailbox / SECRETS_FILE).unlink()
    return Secrets.loads(text)


def main(mailbox: str, node: str, address: str) -> None:
    secrets = _take_secrets(Path(mailbox))
    os.environ.update(usable_here(secrets.store_env))
    job = ResolvedJob.from_json(json.loads(Path(mailbox, JOB_FILE).read_text()))
    context = Context(Path(mailbox), job, node, address, os.environ[RUN_VARIABLE], secrets)
    code = 1
    try:
        Agent(context).run()
        code = 0
    except Exception:
        print(context.journal.scrubber.text(traceback.format_exc()), file=sys.stderr, flush=True)
    finally:
        _exit(context, code)
