"""The first node's extra duty: starting and stopping the gang, committing, recording the result.

Several times a second each node sends the lead its whole state and gets the lead's whole order
back, so a lost message needs no repair.
"""

from __future__ import annotations

import dataclasses
import socket
import threading
import time
from collections.abc import Iterable

from nodestage.errors import AttemptFailed, Interrupted, NodestageError, TransientError, explain
from nodestage.node.attempt.hangs import HangWatch
from nodestage.node.attempt.stopping import Stopping
from nodestage.node.checkpoints.committer import Committer
from nodestage.node.checkpoints.queue import CheckpointQueue
from nodestage.node.context import Context
from nodestage.node.net import rpc
from nodestage.protocol.codec import Json, encode
from nodestage.protocol.endings import ErrorRecord

SILENT_S = 30.0
_TICK_S = 0.05
# How long a node may take to join, and how much longer once the run is stopping.
_JOIN_S = 120.0
_LATE_S = 3.0
# A rank that fails because a peer vanished may exit before the peer that really failed.
_ECHO_WAIT_S = 3.0
# `output` counts as behind when a checkpoint has waited this long.
_BEHIND_S = 20.0
# Once the ranks have ended, how long `output` may keep failing before the drain is given up.
_DRAIN_PATIENCE_S = 60.0
# The same where scratch ends with the allocation, so that what is not drained is lost.
_LAST_CHANCE_S = 15 * 60.0


def lost_error(nodes: Iterable[str]) -> str:
    names = ", ".join(sorted(nodes))
    return f"{names}: the node was lost. Check that it is up and can be reached."


class Coordinator:
    def __init__(self, context: Context, scribe: Committer) -> None:
        assert context.job.training is not None
        self._context = context
        self._training = training = context.job.training
        self._scribe = scribe
        self._names = [node.name for node in context.job.nodes]
        self._drain = CheckpointQueue(scribe.attempt, training.settle_s, training.keep_checkpoints)
        self._hangs = HangWatch(training)
        self._resume = scribe.newest
        if self._resume:
            self._drain.learn_from(self._resume, self._names)
        self._lock = threading.Lock()
        self._reports: dict[str, Json] = {}
        self._heard_at = dict.fromkeys(self._names, time.monotonic() + _JOIN_S - SILENT_S)
        self._said_saving = self._said_behind = False
        self._lost: set[str] = set()
        self._told_result: set[str] = set()
        self._master_port: int | None = None
        self._stop: str | None = None
        self._cancel: Stopping | None = None
        self._stopping_at: float | None = None
        self._failed_at: float | None = None
        self._troubled_at: float | None = None
        self._refusal: NodestageError | None = None
        self._result: Json | None = None
        server = rpc.serve(context.network.address, context.secrets.token, self._answer)
        self.port = server.server_address[1]
        self.thread = threading.Thread(target=self._run, daemon=True, name="lead")
        self.thread.start()

    def _answer(self, report: Json) -> Json:
        node = report["node"]
        with self._lock:
            if node not in self._lost:
                self._reports[node], self._heard_at[node] = report, time.monotonic()
            if self._result:
                self._told_result.add(node)
            resume = self._resume
            changed = resume is not None and resume.id != report["resume"]
            return {
                "resume": dataclasses.asdict(resume) if resume and changed else None,
                "hung": self._hangs.hung,
                "start": self._master_port is not None,
                "master_port": self._master_port,
                "stop": "kill" if node in self._lost else self._stop,
                "head_done": self._head_done(),
                "wanted": self._drain.orders_for(node, report["shares"], self._scribe.identity),
                "result": self._result,
            }

    def standing(self) -> Json:
        with self._lock:
            return {
                "attempt": self._scribe.attempt,
                "checkpoint": self._scribe.newest_url,
                "not_uploaded": [w.name for w in (*self._drain.deferred, *self._drain.queue)],
                "quiet_s": self._hangs.quiet_s,
                "upload_error": next(
                    (f"{node}: {t['message']}" for node, t in self._troubles()), None
                ),
                "result": self._result and self._result["status"],
            }

    def _run(self) -> None:
        try:
            error = self._lead()
        except Exception as caught:
            error = explain(caught, f"{self._names[0]}: the lead agent failed")
        status = "failed" if error else "cancelled" if self._cancel else "completed"
        if isinstance(error, Interrupted):
            status = "interrupted"
        with self._lock:
            self._stop = "kill"
            summary = self._reports.get(self._names[0], {}).get("summary")
        self._result = self._scribe.finish(
            status, encode(ErrorRecord.of(error)) if error else None, summary
        )
        deadline = time.monotonic() + 5
        while set(self._names) - self._lost - self._told_result and time.monotonic() < deadline:
            time.sleep(_TICK_S)

    def _lead(self) -> NodestageError | None:
        """Steer until the ranks have ended and the drain is done. Returns what went wrong."""
        while True:
            time.sleep(_TICK_S)
            with self._lock:
                self._notice_losses()
                self._notice_damage()
                self._notice_hang()
                self._steer_ranks()
                self._steer_drain()
                if self._all_in("closed"):
                    trouble = self._hopeless_trouble()
                    if not (self._drain.queue or self._drain.deferred) or trouble:
                        self._name_unsaved()
                        return self._verdict(trouble)

    def _name_unsaved(self) -> None:
        if names := [wanted.name for wanted in self._drain.deferred]:
            text = f"not kept, as `output` was behind and there are newer ones: {', '.join(names)}"
            self._context.journal.notice(text, warning=True)
        if self._training.recipe is None and (
            names := self._drain.unsettled(self._of_each("entries"))
        ):
            self._context.journal.notice(
                f"not kept, as the ranks did not all exit 0 and it had not settled: "
                f"{', '.join(names)}. See `train.checkpoint_settle`.",
                warning=True,
            )

    def _of_each(self, field: str) -> Json:
        return {name: self._reports[name][field] for name in self._names if name in self._reports}

    def _all_in(self, *phases: str) -> bool:
        found = self._of_each("phase")
        return all(found.get(name) in phases for name in self._names if name not in self._lost)

    def _failures(self) -> list[tuple[str, Json]]:
        """The likeliest cause first."""
        found = [(node, f) for node, each in self._of_each("failures").items() for f in each]
        return sorted(found, key=lambda pair: (pair[1]["echo"], pair[1]["at"]))

    def _notice_losses(self) -> None:
        now = time.monotonic()
        if self._context.stop.is_set():
            self._stopping_at = self._stopping_at or now
        for name, heard_at in self._heard_at.items():
            silent = now - heard_at > SILENT_S
            never_came = name not in self._reports and now - (self._stopping_at or now) > _LATE_S
            if silent and name not in self._lost:
                self._context.journal.lost(name, SILENT_S)
            if silent or never_came or name in self._context.lost_nodes:
                self._lost.add(name)

    def _notice_damage(self) -> None:
        """All nodes go back together, if any finds the checkpoint damaged."""
        resume = self._resume
        current = (r for r in self._reports.values() if resume and r["resume"] == resume.id)
        url = next((report["damaged"] for report in current if report["damaged"]), None)
        if not (url and resume) or self._stop:
            return
        self._resume = self._scribe.pass_over(resume)
        if self._resume is None:
            self._stop = "kill"
            self._refusal = NodestageError(
                f"{url} is missing or damaged, and there is no sound checkpoint before it. Mend "
                f"it, or start over: remove checkpoints/{resume.id}.json, or use --fresh."
            )
            return
        text = f"{url} is missing or damaged; resuming from {self._resume.name} instead"
        self._context.journal.notice(text, warning=True)

    def _notice_hang(self) -> None:
        if self._master_port is None or self._stop or self._all_in("ended", "closed"):
            return
        frozen = any(self._of_each("frozen").values())
        if warning := self._hangs.tick(time.monotonic(), self._of_each("signs"), frozen):
            self._context.journal.notice(warning, warning=True)
        if self._hangs.is_settled(self._of_each("stacks")):
            self._stop = "kill"

    def _steer_ranks(self) -> None:
        now = time.monotonic()
        asked = [stop for stop in self._of_each("stop").values() if stop]
        failures = self._failures()
        if failures:
            self._failed_at = self._failed_at or now
        cancelled = {"cancel", "interrupt"} & {*asked, self._context.stop_request}
        # Ranks that a scheduler's signal reached too may have exited 0 with their work undone.
        finished = self._all_succeeded() and not any(self._of_each("cut_short").values())
        if cancelled and not self._stop and not failures and not finished:
            self._cancel = Stopping(self._training, now)
        if self._cancel and self._stop != "kill":
            self._steer_cancel(self._cancel, now)
        if (
            self._lost
            or self._scribe.superseded
            or "abort" in asked
            or (failures and not failures[0][1]["echo"])
            or now - (self._failed_at or now) > _ECHO_WAIT_S
            or (self._stop == "term" and any(self._of_each("killed").values()))
        ):
            self._stop = "kill"
        agreed = set(self._of_each("resume").values()) == {self._resume and self._resume.id}
        if self._master_port is None and not self._stop and self._all_in("ready") and agreed:
            self._master_port = free_port(self._context.job.network.port)

    def _head_done(self) -> bool:
        return self._of_each("phase").get(self._names[0]) in ("ended", "closed")

    def _interruption(self) -> Interrupted | None:
        """Unless the user cancelled too, or the work was finished first."""
        cancelled = "cancel" in (*self._of_each("stop").values(), self._context.stop_request)
        if cancelled or (self._all_succeeded() and not self._cancel):
            return None
        found = ((node, why) for node, why in self._of_each("interruption").items() if why)
        return next((Interrupted(f"{node}: {why}.") for node, why in found), None)

    def _all_succeeded(self) -> bool:
        ended = self._all_in("ended", "closed") and not self._lost
        return ended and not self._failures() and not any(self._of_each("killed").values())

    def _steer_cancel(self, cancel: Stopping, now: float) -> None:
        saving = self._drain.being_saved(self._of_each("entries"))
        if cancel.advance(now, bool(saving)) and not self._said_saving:
            self._said_saving = True
            self._context.journal.notice(f"waiting for {', '.join(saving)} to be complete")
        self._stop = cancel.stage

    def _steer_drain(self) -> None:
        shares = self._of_each("shares")
        exited = self._all_succeeded() and not self._hangs.hung
        healthy = self._stop != "kill" and not self._failures() and not self._hangs.hung
        behind = bool(self._troubles()) or self._drain.lag_s > _BEHIND_S
        if behind and self._drain.hold_only_the_newest() and not self._said_behind:
            self._said_behind = True
            text = "`output` is behind, so only the newest checkpoints are held until it catches up"
            self._context.journal.notice(text, warning=True)
        self._drain.give_up_on(self._lost, shares)
        ended = self._all_in("ended", "closed")
        for warning in self._drain.advance(shares, behind=behind, ended=ended):
            self._context.journal.notice(warning, warning=True)
        if exited or healthy or self._training.recipe is not None:
            scans = {n: count for n, count in self._of_each("scans").items() if count is not None}
            scripted = self._training.recipe is None
            self._drain.consider(
                self._of_each("entries"), exited=exited, scans=scans if scripted else None
            )
        if (wanted := self._drain.uploaded(shares)) and self._scribe.commit(wanted):
            self._drain.done(wanted)

    def _troubles(self) -> list[tuple[str, Json]]:
        found = [(node, t) for node, t in self._of_each("trouble").items() if t]
        if error := self._scribe.trouble:
            passing = isinstance(error, TransientError)
            message = self._context.journal.scrubber.text(str(error))
            found.append((self._names[0], {"message": message, "transient": passing}))
        return found

    def _hopeless_trouble(self) -> str | None:
        found = self._troubles()
        if not found or not self._drain.queue:
            self._troubled_at = None
            return None
        self._troubled_at = self._troubled_at or time.monotonic()
        node, trouble = found[0]
        # What cannot be delivered must at least be safe in the nodes' outboxes.
        worth_waiting = trouble["transient"] or self._drain.snapshots_pending(
            self._of_each("shares")
        )
        kept = self._context.job.scratch_lasts or self._cancel
        patience_s = _DRAIN_PATIENCE_S if kept else _LAST_CHANCE_S
        if worth_waiting and time.monotonic() - self._troubled_at < patience_s:
            return None
        return f"{node}: {trouble['message']}"

    def _verdict(self, trouble: str | None) -> NodestageError | None:
        if error := self._scribe.superseded or self._refusal:
            return error
        unsaved = f"A checkpoint could not be saved. {trouble}" if trouble else ""
        failures = self._failures()
        if not unsaved and (interruption := self._interruption()):
            return interruption
        if self._lost and not (self._cancel and self._master_port is None):
            return AttemptFailed(f"{lost_error(self._lost)} {unsaved}".strip())
        if self._hangs.hung and not self._cancel:
            return AttemptFailed(
                f"{self._hangs.explain(self._of_each('stacks'))}\n{unsaved}".strip()
            )
        if failures and not self._cancel:
            node, failure = failures[0]
            kind = AttemptFailed if failure["restartable"] else NodestageError
            return kind(f"{node}: {failure['message']}\n{unsaved}".strip())
        if unsaved:
            return NodestageError(unsaved)
        if not self._cancel and not self._all_succeeded():
            return AttemptFailed("The attempt was given up before its ranks had finished.")
        return None


def free_port(wanted: int | None) -> int:
    try:
        with socket.create_server(("", wanted or 0)) as probe:
            port: int = probe.getsockname()[1]
    except OSError as error:
        raise NodestageError(
            f"Port {wanted} cannot be opened on the first node ({error.strerror}). "
            "Change `cluster.port`, or remove it to have a free one chosen."
        ) from None
    return port
