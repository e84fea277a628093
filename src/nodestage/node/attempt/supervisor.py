"""One node's part in an attempt. It obeys the lead, and needs no orchestrator to reach its end."""

from __future__ import annotations

import contextlib
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from nodestage.errors import NodestageError, Stopped, TransientError, explain
from nodestage.node.attempt.coordinator import SILENT_S, lost_error
from nodestage.node.attempt.rank_monitor import RankMonitor
from nodestage.node.checkpoints.restore import restore
from nodestage.node.checkpoints.undelivered import job_key
from nodestage.node.checkpoints.uploader import Uploader
from nodestage.node.context import Context
from nodestage.node.net import rpc
from nodestage.node.ranks.processes import Ranks
from nodestage.node.ranks.starter import Starter
from nodestage.node.ranks.workspace import Workspace
from nodestage.output.folder import Output, upload_limit_s
from nodestage.protocol.checkpoints import Commit
from nodestage.protocol.codec import Json, decode
from nodestage.protocol.mailbox import CODE_FILE
from nodestage.system.files import remove_tree
from nodestage.system.parallel import within

_TICK_S = 0.1
_SAVE_LOGS_EVERY_S = 60.0
# Logs are sent whole each time, so larger ones are sent more rarely.
_LOG_BYTES_PER_S = 1 << 20
# After the ranks exit, a child of theirs may still be writing a checkpoint.
_LINGER_S = 120.0


class NodeSupervisor:
    """Goes through the phases preparing, ready, running, ended and closed."""

    def __init__(self, context: Context, rendezvous: Json, datasets: dict[str, Json]) -> None:
        assert context.job.training and context.secrets.output
        self.ranks_ended = threading.Event()
        self.failures: list[Json] = []
        self.pulse: int | None = 0  # rises with each look at the ranks, until the last
        self._context = context
        self._training = training = context.job.training
        self._rendezvous = rendezvous = dict(rendezvous)  # a damaged checkpoint changes `resume`
        self._output = Output(context.secrets.output)
        store, journal = self._output.store, context.journal
        self._files = Workspace(context.run_folder(), job_key(store), rendezvous["attempt"])
        self._ranks = Ranks()
        self._lookout = RankMonitor(training, self._files, self._ranks, journal)
        built_in = training.recipe is not None
        self._outbox = Uploader(self._files.outbox, self._lookout.watcher, store, journal, built_in)
        self._starter = Starter(context, self._files, self._ranks, rendezvous, datasets)
        # Under these launchers the head's command starts the other nodes' processes.
        self._hosts_guests = context.index > 0 and training.launcher in ("mpi", "head")
        self._phase = "preparing"
        self._killed = self._cut_short = self._asked_to_end = False
        self._damaged: str | None = None
        self._stacks: list[Json] | None = None
        self._exited_at: float | None = None
        self._next_log_save = time.monotonic() + _SAVE_LOGS_EVERY_S
        self._background = ThreadPoolExecutor(1, thread_name_prefix="member")
        self._errand: Future[None] = self._background.submit(self._prepare)
        # The lead hears from this thread even while the main one waits for ranks to die.
        self._order: Json = {}
        self._report = self._make_report()
        self._heard_at = time.monotonic()
        self._done = threading.Event()
        threading.Thread(target=self._talk, daemon=True, name="talk").start()

    def run(self) -> Json:
        """Take part until the lead has recorded the result, and return that."""
        try:
            while not (result := self._order.get("result") or self._without_lead()):
                self._advance(self._order)
                self._report = self._make_report()
                self.pulse = (self.pulse or 0) + 1
                time.sleep(_TICK_S)
        finally:
            self.pulse = None
            self._done.set()
            self._end_ranks()
            kept = self._outbox.close()
        if self._phase not in ("ended", "closed"):
            self._save_logs(last=True)
        undelivered = self._context.cache.scratch.undelivered / self._files.outbox.name
        if result["status"] == "completed":
            remove_tree(undelivered)  # an earlier attempt's, and this one has gone past it
        return {**result, "undelivered": [str(undelivered / path.name) for path in kept]}

    def standing(self) -> Json:
        return {"phase": self._phase}

    def stacks(self) -> list[Json]:
        return self._lookout.stacks(self._context.node.name, ending=False)

    def _talk(self) -> None:
        rendezvous = self._rendezvous
        client = rpc.Client(rendezvous["address"], rendezvous["port"], self._context.secrets.token)
        while not self._done.wait(_TICK_S):
            report = {**self._report, **self._outbox.report()}
            report |= {"stop": self._context.stop_request}
            if order := client.exchange(report | {"interruption": self._context.interruption}):
                self._outbox.follow(order["wanted"])
                self._order, self._heard_at = order, time.monotonic()
        client.close()

    def _without_lead(self) -> Json | None:
        lead = self._context.job.nodes[0].name
        told = lead in self._context.lost_nodes
        if not told and time.monotonic() - self._heard_at < SILENT_S:
            return None
        if not told:
            self._context.journal.lost(lead, SILENT_S)
        return {
            "status": "failed",
            "error": {"type": "AttemptFailed", "message": lost_error([lead])},
        }

    @property
    def _resume_id(self) -> str | None:
        return self._rendezvous["resume"] and str(self._rendezvous["resume"]["id"])

    def _make_report(self) -> Json:
        ended = self._phase in ("ended", "closed")
        return {
            "node": self._context.node.name,
            "phase": self._phase,
            "resume": self._resume_id,
            "damaged": self._damaged,
            "failures": list(self.failures),
            "killed": self._killed,
            "cut_short": self._cut_short,
            "entries": self._lookout.entries,
            "scans": None if ended else self._lookout.scans,
            # The wait for a child that outlives the ranks has its own bound, and is no hang.
            "signs": self.pulse if self._exited_at and not ended else self._lookout.signs,
            "frozen": self._lookout.frozen and not ended,
            "stacks": self._stacks,
            "summary": self._files.report("summary") if ended else None,
        }

    def _advance(self, order: Json) -> None:
        try:
            if order.get("hung") and self._stacks is None:
                self._stacks = []  # and so it stays, if they cannot be had
                self._stacks = self._lookout.stacks(self._context.node.name, ending=True)
            if self._phase in ("preparing", "ready"):
                self._get_ready(order)
            elif self._phase == "running":
                self._supervise(order["stop"], order["head_done"], order["hung"])
            elif self._phase == "ended" and self._errand.done():
                self._phase = "closed"
        except Exception as caught:
            if not isinstance(caught, Stopped):
                error = explain(caught, "the attempt cannot go on")
                message = self._context.journal.scrubber.text(str(error))
                failure = {"message": message, "at": time.time(), "echo": False}
                self.failures.append({**failure, "restartable": isinstance(caught, TransientError)})
            self._killed = True
            self._finish()

    def _get_ready(self, order: Json) -> None:
        if order.get("stop"):
            self._killed = True
            self._finish()
        elif self._errand.done():
            self._errand.result()
            if (other := order.get("resume")) and other["id"] != self._resume_id:
                self._rendezvous["resume"], self._damaged, self._phase = other, None, "preparing"
                self._errand = self._background.submit(self._restore)
            elif self._phase == "ready" and order.get("start"):
                self._phase = "running"
                self._starter.start(order["master_port"])
            elif not self._damaged:
                self._phase = "ready"

    def _prepare(self) -> None:
        code, attempt = self._context.mailbox / CODE_FILE, self._rendezvous["attempt"]
        if code.exists():
            self._files.unpack_code(code)
        with contextlib.suppress(NodestageError):
            if self._output.store.is_local and not self._output.record(attempt, "claim"):
                self._context.journal.notice(
                    f"{self._output.store.url} does not show what the first node wrote there. "
                    "Unless `output` is one shared folder, checkpoints will be split.",
                    warning=True,
                )
        self._restore()

    def _restore(self) -> None:
        if not (record := self._rendezvous["resume"]):
            return
        commit, store, folder = decode(Commit, record), self._output.store, self._files.checkpoints
        remove_tree(folder)
        folder.mkdir()
        limit_s = upload_limit_s(sum(file.size for file in commit.files)) + len(commit.files)
        self._damaged = within(
            limit_s, lambda: restore(store, commit, folder, self._context.stop), store.url
        )
        self._lookout.watcher.note_restored(commit.name)

    def _supervise(self, stop: str | None, head_done: bool, hung: bool) -> None:
        lookout = self._lookout
        if stop == "save":
            self._files.save_flag.touch()
        elif stop == "term" and not self._asked_to_end:
            self._asked_to_end = True
            lookout.distrust_open_entries()
            self._ranks.ask_to_end()
        exited = head_done if self._hosts_guests else self._ranks.all_succeeded()
        if exited and self._exited_at is None:
            self._cut_short = self._context.stop_request == "interrupt"
        if exited or lookout.is_due:
            lookout.scan()
        # Looked at after the scan: a crash closes files, and that must not pass for completion.
        failures = self._ranks.failures()
        ours = self._asked_to_end or hung  # it is our signals that end them
        self.failures = [] if ours else failures
        if exited:
            self._exited_at = self._exited_at or time.monotonic()
            if not lookout.is_writing or time.monotonic() - self._exited_at > _LINGER_S:
                self._finish()
                return
        if stop == "kill" or (failures and self._asked_to_end):
            self._killed = True
            self._finish()
        elif time.monotonic() >= self._next_log_save and self._errand.done():
            pause_s = max(_SAVE_LOGS_EVERY_S, self._files.log_bytes() / _LOG_BYTES_PER_S)
            self._next_log_save = time.monotonic() + pause_s
            self._errand = self._background.submit(self._save_logs)

    def _finish(self) -> None:
        if self._phase in ("ended", "closed"):
            return
        self._end_ranks()
        if self._training.recipe is not None and self._phase == "running":
            self._lookout.scan()  # its checkpoints appear whole, so even a killed trainer's count
        self._outbox.writers_ended = True
        self._phase = "ended"
        self._errand = self._background.submit(self._save_logs, last=True)

    def _end_ranks(self) -> None:
        if not self.ranks_ended.is_set():
            warned = self._asked_to_end or self._stacks is not None
            self._ranks.end(gently=self._training.recipe is None and not warned)
            self.ranks_ended.set()

    def _save_logs(self, last: bool = False) -> None:
        files, output = self._files, self._output
        try:
            limit_s = upload_limit_s(files.log_bytes())
            within(limit_s, lambda: files.save_logs(output), output.store.url)
            if last:
                files.drop_logs()
        except Exception as caught:
            later = " They stay on the node, for the next run or sweep." if last else ""
            error = explain(caught, "Cannot save logs")
            self._context.journal.notice(f"{error}{later}", warning=True)
