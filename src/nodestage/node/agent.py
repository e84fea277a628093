"""The agent's main loop: take messages from the mailbox, run steps, answer in the journal.

Every step can be asked for again. One that is running or has succeeded is not run twice: the
new asker gets the same answer. That is how a new orchestrator adopts a live job.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from nodestage import errors, processes, wire
from nodestage.errors import NodestageError, explain
from nodestage.node import steps
from nodestage.node.context import Context
from nodestage.node.training.ranks import offspring

_POLL_S = 0.03
_WIND_DOWN_S = 120.0


class Agent:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._journal = context.journal
        self._steps = steps.Steps(context)
        self._work: dict[str, Future[Any]] = {}
        self._present: dict[str, float] = {}  # when each orchestrator last spoke
        self._spoken_at = time.monotonic()
        self._leaving = False

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._leave())
        next_heartbeat = 0.0
        while self._busy() or not self._leaving:
            if time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + wire.HEARTBEAT_S
                self._journal.emit("heartbeat")
            self._read_inbox()
            patience_s = wire.SPENT_EXIT_S if self._steps.spent else wire.IDLE_EXIT_S
            if not self._busy() and time.monotonic() - self._spoken_at > patience_s:
                self._leave()
            time.sleep(_POLL_S)
        self._steps.clean(drop=self._context.job.training is not None)

    def _leave(self) -> None:
        self._leaving = True
        self._context.request_stop("cancel")

    def _busy(self) -> bool:
        return self._steps.training or not all(work.done() for work in self._work.values())

    def _read_inbox(self) -> None:
        try:
            paths = sorted((self._context.mailbox / wire.INBOX).glob("[!.]*.json"))
            messages = [json.loads(path.read_text()) for path in paths]
            for path in paths:
                path.unlink()
        except OSError:
            return  # training does not depend on the mailbox
        for message in messages:
            self._spoken_at = self._present[message["from"]] = time.monotonic()
            self._handle(message["id"], message["from"], message["step"], message["args"])

    def _handle(self, id_: str, sender: str, step: str, args: wire.Json) -> None:
        if step in ("hello", "goodbye"):
            self._journal.emit("reply", id=id_, value=self._status(sender))
            if step == "goodbye":
                del self._present[sender]
        elif step == "stop":
            self._context.lost_nodes.update(args["lost"])
            self._context.request_stop(args["how"])
        elif step in steps.NAMES:
            self._start(step, args).add_done_callback(lambda work: self._reply(id_, step, work))

    def _status(self, asker: str) -> wire.Json:
        recently = time.monotonic() - wire.PRESENCE_S
        return {
            "job": self._context.job.digest,
            "code_digest": self._context.job.code_digest,
            "fresh_token": self._context.job.fresh_token,
            "training": self._steps.training,
            "spent": self._steps.spent,
            "watched": any(at > recently for who, at in self._present.items() if who != asker),
        }

    def _start(self, step: str, args: wire.Json) -> Future[Any]:
        key = f"{step} {args.get('dataset', '')}"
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
        if caught := work.exception():
            error = errors.to_wire(explain(caught, f"the {step} step failed"))
            error["message"] = self._journal.scrubber.text(error["message"])
            self._journal.emit("reply", id=id_, error=error)
        else:
            self._journal.emit("reply", id=id_, value=work.result())


def main(mailbox: str, node: str, address: str) -> None:
    secrets = wire.Secrets.loads(os.environ.pop(wire.SECRETS_VARIABLE))
    os.environ.update(secrets.store_env)
    job = wire.Job.from_json(json.loads(Path(mailbox, wire.JOB_FILE).read_text()))
    context = Context(Path(mailbox), job, node, address, os.environ[wire.RUN_VARIABLE], secrets)
    code = 1
    try:
        Agent(context).run()
        code = 0
    except Exception:
        print(context.journal.scrubber.text(traceback.format_exc()), file=sys.stderr, flush=True)
    finally:
        processes.end_all(offspring)
        os._exit(code)  # a thread stuck in a dead store must not keep the allocation alive
