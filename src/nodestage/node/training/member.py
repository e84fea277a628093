"""One node's part in an attempt. It obeys the lead, and needs no orchestrator to reach its end."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from nodestage import processes, wire
from nodestage.errors import Stopped, explain
from nodestage.files import remove_tree
from nodestage.node import calls
from nodestage.node.context import Context
from nodestage.node.training.entries import OPEN, Watcher
from nodestage.node.training.lead import SILENT_S
from nodestage.node.training.outbox import Outbox
from nodestage.node.training.output import Commit, Output
from nodestage.node.training.ranks import Ranks, offspring
from nodestage.node.training.restore import restore
from nodestage.node.training.starter import Starter
from nodestage.node.training.workspace import Workspace

_TICK_S = 0.1
_SCAN_EVERY_S = 0.25
_SAVE_LOGS_EVERY_S = 60.0
# After the ranks exit, a child of theirs may still be writing a checkpoint.
_LINGER_S = 120.0


class Member:
    """Goes through the phases preparing, ready, running, ended and closed."""

    def __init__(
        self, context: Context, rendezvous: wire.Json, datasets: dict[str, wire.Json]
    ) -> None:
        assert context.job.training and context.secrets.output
        self.ranks_ended = threading.Event()
        self.failures: list[wire.Json] = []
        self._context = context
        self._training = context.job.training
        self._rendezvous = rendezvous
        self._store = Output(context.secrets.output).store
        self._files = Workspace(context.run_folder(), wire.digest(self._store.identity))
        self._watcher = Watcher(self._files.checkpoints)
        built_in = self._training.recipe is not None
        self._outbox = Outbox(
            self._files.outbox, self._watcher, self._store, context.journal, move=built_in
        )
        self._ranks = Ranks()
        self._starter = Starter(context, self._files, self._ranks, rendezvous, datasets)
        # Under these launchers the head's command starts the other nodes' processes.
        self._hosts_guests = context.index > 0 and self._training.launcher in ("mpi", "head")
        self._phase = "preparing"
        self._killed = self._cut_short = self._asked_to_save = False
        self._entries: wire.Json = {}
        self._progress: wire.Json | None = None
        self._next_scan = 0.0
        self._exited_at: float | None = None
        self._next_log_save = time.monotonic() + _SAVE_LOGS_EVERY_S
        self._background = ThreadPoolExecutor(1, thread_name_prefix="member")
        self._errand: Future[None] = self._background.submit(self._prepare)
        # The lead hears from this thread even while the main one waits for ranks to die.
        self._order: wire.Json = {}
        self._report = self._make_report()
        self._heard_at = time.monotonic()
        self._done = threading.Event()
        threading.Thread(target=self._talk, daemon=True, name="talk").start()

    def run(self) -> wire.Json:
        """Take part until the lead has recorded the result, and return that."""
        try:
            while not (result := self._order.get("result") or self._without_lead()):
                self._advance(self._order)
                self._report = self._make_report()
                time.sleep(_TICK_S)
        finally:
            self._done.set()
            self._end_ranks()
            kept = self._outbox.close()
        undelivered = self._context.cache.scratch.undelivered / self._files.outbox.name
        if result["status"] == "completed":
            remove_tree(undelivered)  # an earlier attempt's, and this one has gone past it
        return {**result, "undelivered": [str(undelivered / path.name) for path in kept]}

    def _talk(self) -> None:
        rendezvous = self._rendezvous
        client = calls.Client(
            rendezvous["address"], rendezvous["port"], self._context.secrets.token
        )
        while not self._done.wait(_TICK_S):
            report = {**self._report, **self._outbox.report()}
            report |= {"stop": self._context.stop_request}
            if order := client.exchange(report | {"interruption": self._context.interruption}):
                self._outbox.follow(order["wanted"])
                self._order, self._heard_at = order, time.monotonic()
        client.close()

    def _without_lead(self) -> wire.Json | None:
        lead = self._context.job.nodes[0].name
        told = lead in self._context.lost_nodes
        if not told and time.monotonic() - self._heard_at < SILENT_S:
            return None
        message = f"{lead}: the node was lost. Check that it is up and can be reached."
        return {"status": "failed", "error": {"type": "AttemptFailed", "message": message}}

    def _make_report(self) -> wire.Json:
        ended = self._phase in ("ended", "closed")
        return {
            "node": self._context.node.name,
            "phase": self._phase,
            "failures": list(self.failures),
            "killed": self._killed,
            "cut_short": self._cut_short,
            "entries": self._entries,
            "summary": self._files.report("summary") if ended else None,
        }

    def _advance(self, order: wire.Json) -> None:
        try:
            if self._phase in ("preparing", "ready") and order.get("stop"):
                self._killed = True
                self._finish()
            elif self._phase == "preparing" and self._errand.done():
                self._errand.result()
                self._phase = "ready"
            elif self._phase == "ready" and order.get("start"):
                self._phase = "running"
                self._starter.start(order["master_port"])
            elif self._phase == "running":
                self._supervise(order["stop"], order["head_done"])
            elif self._phase == "ended" and self._errand.done():
                self._phase = "closed"
        except Exception as caught:
            if not isinstance(caught, Stopped):
                message = str(explain(caught, "the attempt cannot go on"))
                failure = {"message": message, "at": time.time(), "echo": False}
                self.failures.append({**failure, "restartable": False})
            self._killed = True
            self._finish()

    def _prepare(self) -> None:
        code = self._context.mailbox / wire.CODE_FILE
        if code.exists():
            self._files.unpack_code(code)
        if record := self._rendezvous["resume"]:
            commit = Commit(**record)
            restore(self._store, commit, self._files.checkpoints, self._context.stop)
            self._watcher.note_restored(commit.name)

    def _supervise(self, stop: str | None, head_done: bool) -> None:
        if stop == "save":
            self._asked_to_save = True
            self._files.save_flag.touch()
        exited = head_done if self._hosts_guests else self._ranks.all_succeeded()
        if exited and self._exited_at is None:
            self._cut_short = self._context.stop_request == "interrupt"
        if exited or time.monotonic() >= self._next_scan:
            self._scan()
        # Looked at after the scan: a crash closes files, and that must not pass for completion.
        self.failures = self._ranks.failures()
        if exited:
            self._exited_at = self._exited_at or time.monotonic()
            writing = any(entry["still_s"] == OPEN for entry in self._entries.values())
            if not writing or time.monotonic() - self._exited_at > _LINGER_S:
                self._finish()
                return
        if stop == "kill":
            self._killed = not self._saves_on_sigterm()
            self._finish()
        elif time.monotonic() >= self._next_log_save and self._errand.done():
            self._next_log_save = time.monotonic() + _SAVE_LOGS_EVERY_S
            self._errand = self._background.submit(self._save_logs)

    def _saves_on_sigterm(self) -> bool:
        """End the ranks. In a cancel, an exit of 0 completes what they wrote on their way out."""
        self._scan()
        cut = {name for name, entry in self._entries.items() if entry["still_s"] == OPEN}
        self._end_ranks()
        if not (self._asked_to_save and self._ranks.all_succeeded()):
            return False
        self._scan()
        self._entries = {name: entry for name, entry in self._entries.items() if name not in cut}
        return True

    def _scan(self) -> None:
        began = time.monotonic()
        # Looking through /proc is the costly part, and the built-in trainer renames instead.
        watch = self._training.recipe is None and any(self._files.checkpoints.glob("*"))
        self._entries = self._watcher.scan(
            processes.files_being_written(offspring()) if watch else ()
        )
        if (progress := self._files.report("progress")) and progress != self._progress:
            self._progress = progress
            self._context.journal.emit("progress", phase="train", **progress)
        self._next_scan = time.monotonic() + max(_SCAN_EVERY_S, 20 * (time.monotonic() - began))

    def _finish(self) -> None:
        self._end_ranks()
        if self._training.recipe is not None:
            self._scan()  # its checkpoints appear whole, so even a killed trainer's count
        self._outbox.writers_ended = True
        self._phase = "ended"
        self._errand = self._background.submit(self._save_logs)

    def _end_ranks(self) -> None:
        if not self.ranks_ended.is_set():
            self._ranks.end(gently=self._training.recipe is None)
            self.ranks_ended.set()

    def _save_logs(self) -> None:
        try:
            self._files.save_logs(self._store, self._rendezvous["attempt"])
        except Exception as caught:
            self._context.journal.notice(str(explain(caught, "Cannot save logs")), warning=True)
