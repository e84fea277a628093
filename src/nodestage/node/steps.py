"""What an agent can be asked to do. Each public method is a step, and takes and returns JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from nodestage.errors import NodestageError, Stopped
from nodestage.node import reporting
from nodestage.node.attempt.coordinator import Coordinator, free_port
from nodestage.node.attempt.supervisor import NodeSupervisor
from nodestage.node.bench.actions import Actions
from nodestage.node.cache import upkeep
from nodestage.node.checkpoints import claim, undelivered
from nodestage.node.checkpoints.committer import Committer
from nodestage.node.checks.all_reduce_check import run_all_reduce
from nodestage.node.checks.dataset_check import require_samples
from nodestage.node.checks.examine import examine, meet_in_output, quick_checks
from nodestage.node.checks.probe import probe
from nodestage.node.context import Context
from nodestage.node.staging.stager import Stager
from nodestage.output.folder import Output
from nodestage.protocol.codec import Json
from nodestage.protocol.job import Training

# Steps that are done anew for other arguments.
QUESTIONS = ("reach", "settle", "bench", "gather", "publish", "deliver", "stacks", "meet_in_output")
NAMES = (
    *("listen", *QUESTIONS, "examine", "free_port", "rehearse"),
    *("probe", "stage", "inspect", "begin", "train", "checkpoint", "clean"),
    *("cache_ls", "cache_verify", "cache_evict", "pin", "sweep"),
)


class Steps:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._stagers: dict[str, Stager] = {}
        self._staged: dict[str, Json] = {}
        self._making_stager = threading.Lock()
        context.network.services["staging"] = lambda r: self._stager(r["dataset"]).desk.answer(r)
        self._bench = Actions(context, lambda name: self._stager(name).stage(cached_only=True))
        self._lead: Coordinator | None = None
        self._member: NodeSupervisor | None = None
        self._result: Future[Json] = Future()
        self._dead_runs: list[str] = []  # those removed on the way to delivering
        self._cleaning = threading.Lock()
        self.cleaned = False

    @property
    def training(self) -> bool:
        leading = self._lead is not None and self._lead.thread.is_alive()
        return leading or (self._member is not None and not self._result.done())

    @property
    def spent(self) -> bool:
        """Whether this agent's work is over or ending, so that a new run needs a new agent."""
        attempted = bool(self._lead or self._member) and not self.training
        return attempted or self._context.stop.is_set()

    def standing(self) -> Json:
        """For `nodestage status`. It is no step."""
        parts = (part.standing() for part in (self._member, self._lead) if part)
        return {key: value for part in parts for key, value in part.items()}

    def pulse(self) -> int | None:
        """For the watchdog. It is no step."""
        return self._member.pulse if self._member else None

    def _stager(self, name: str) -> Stager:
        with self._making_stager:
            if name not in self._stagers:
                self._stagers[name] = Stager(self._context, name)
            return self._stagers[name]

    def _output(self) -> tuple[Output, Training]:
        assert self._context.secrets.output and self._context.job.training
        return Output(self._context.secrets.output), self._context.job.training

    def _refuse_if_stopping(self) -> None:
        if self._context.stop.is_set():
            raise Stopped("Stopped on request.")

    def probe(self) -> Json:
        report = probe(self._context.job, self._context.node, self._context.mailbox)
        _ = self._context.cache  # finds out now whether the folder can be written and locked
        if self._context.job.training:
            report["checks"] = quick_checks(self._context)
        with contextlib.suppress(NodestageError):  # the checks tell of an `output` that is amiss
            report["undelivered"] = self._context.secrets.output and self._may_have_left()
        return {**report, "steps": NAMES}

    def _left_behind(self) -> tuple[Path, Output]:
        assert self._context.secrets.output
        output = Output(self._context.secrets.output)
        return self._context.cache.scratch.undelivered / undelivered.job_key(output.store), output

    def _may_have_left(self) -> bool:
        folder = self._left_behind()[0]
        return any(folder.glob("*")) or self._context.cache.scratch.has_dead_outbox(folder.name)

    def deliver(self, request: str) -> Json:
        self._dead_runs += self._context.cache.scratch.remove_dead_runs()
        outcome, scrub = undelivered.deliver(*self._left_behind()), self._context.journal.scrubber
        kept = {path: scrub.text(why) for path, why in outcome["kept"].items()}
        return {**outcome, "kept": kept, "outage": scrub.text(outcome["outage"])}

    def meet_in_output(self, action: str, at: float = 0.0) -> bool:
        return meet_in_output(self._context, action)

    def free_port(self) -> int:
        return free_port(self._context.job.network.port)

    def run_all_reduce(self, port: int) -> Json | None:
        return run_all_reduce(self._context, port)

    def stacks(self, request: str) -> list[Json]:
        return self._member.stacks() if self._member and self.training else []

    def examine(self) -> list[Json]:
        return examine(self._context)

    def listen(self) -> Json:
        return self._context.network.listen()

    def reach(self, targets: list[Json]) -> list[Json | None]:
        return self._context.network.reach(targets)

    def settle(self, peers: list[Json]) -> None:
        self._context.network.peers = peers

    def stage(self, dataset: str, cached_only: bool) -> Json | None:
        self._refuse_if_stopping()
        self._context.cache.scratch.remove_dead_runs()
        self._context.staging = dataset
        try:
            staged = self._stager(dataset).stage(cached_only)
        finally:
            self._context.staging = None
        if staged:
            self._staged[dataset] = staged
        return staged

    def inspect(self) -> Json | None:
        """On the lead, before a long staging: refuse a changed job, or return a finished one."""
        output, training = self._output()
        history = claim.read_history(output, self._context.job.fresh_token)
        identity = claim.identity_of(training, None)
        claim.refuse_changes(output, history, identity)
        result = claim.finished_result(history, training, identity)
        if result is None:
            return None
        sources = result["sources"]
        unchanged = set(sources) == set(self._context.job.datasets) and all(
            (stager := self._stager(name)).source_id == source_id and stager.still_is(fingerprint)
            for name, (source_id, fingerprint) in sources.items()
        )
        return result if unchanged else None

    def begin(self, place: str, datasets: Json) -> Json:
        """On the lead: claim `output`, and say where the nodes meet and what they resume from."""
        context = self._context
        self._refuse_if_stopping()
        output, training = self._output()
        token = context.job.fresh_token
        history = claim.history_once_free(output, token, place, context.journal, context.stop)
        identity = claim.identity_of(training, {n: d["digest"] for n, d in datasets.items()})
        claim.refuse_changes(output, history, identity)
        if result := claim.finished_result(history, training, identity):
            return {"finished": result}
        require_samples(training.recipe, self._staged)
        owner = {"place": place, "run": context.run, "host": socket.gethostname()}
        attempt = claim.claim_attempt(output, history, owner, context.journal)
        output.remove_uncommitted()
        for folder in ("records", "checkpoints", f"logs/{attempt - 1:04d}"):
            output.remove_scraps(folder)
        output.set_aside(history.first_attempt)
        facts = {
            "identity": identity,
            "epochs": training.recipe and training.recipe["epochs"],
            "sources": {
                n: [self._stager(n).source_id, d["fingerprint"]] for n, d in datasets.items()
            },
        }
        keep = training.keep_checkpoints
        scribe = Committer(output, attempt, history.commits, facts, keep, context.journal)
        for damage in output.damaged:
            context.journal.notice(f"passed over: {damage}", warning=True)
        if resume := scribe.newest:
            context.journal.notice(f"resuming from {output.url_of(resume)}")
        self._lead = Coordinator(context, scribe)
        return {
            "finished": None,
            "attempt": attempt,
            "address": context.network.address,
            "port": self._lead.port,
            "resume": resume and dataclasses.asdict(resume),
            "checkpoint": resume and output.url_of(resume),
        }

    def train(self, rendezvous: Json) -> Json:
        """Returns when this node's ranks have ended. The attempt goes on to its end by itself."""
        if self._member is None:
            self._refuse_if_stopping()
            self._member = NodeSupervisor(self._context, rendezvous, self._staged)
            threading.Thread(target=self._take_part, daemon=True, name="member").start()
        self._member.ranks_ended.wait()
        return {"failures": [failure["message"] for failure in self._member.failures]}

    def _take_part(self) -> None:
        assert self._member is not None
        try:
            self._result.set_result(self._member.run())
        except Exception as error:
            self._result.set_exception(error)

    def checkpoint(self) -> Json:
        """Returns the attempt's result, once the drain is over and the result recorded."""
        if self._member is None:
            raise Stopped("Training did not start here.")
        result = self._result.result()
        if self._lead:
            self._lead.thread.join()
        return result

    def clean(self, drop: bool) -> Json:
        """Remove this run's files and leases. With `drop`, also data that is not to be kept."""
        context = self._context
        with self._cleaning:
            if self._member:
                self._result.exception()
            if self._lead:
                self._lead.thread.join()
            if self.cleaned or not context.touched_scratch:
                self.cleaned = True
                return {}
            context.let_go_of_run_folder()
            for name, stager in self._stagers.items():
                with contextlib.suppress(NodestageError):
                    stager.release(drop=drop and not context.job.datasets[name].keep)
            context.cache.scratch.remove_dead_runs()
            self.cleaned = True
            return {}

    def gather(self, attempt: int) -> Json:
        return reporting.within_patience(lambda: reporting.gather(self._output()[0], attempt))

    def publish(self, attempt: int, html: str) -> str:
        output = self._output()[0]
        return reporting.within_patience(lambda: reporting.publish(output, attempt, html))

    def bench(self, action: str, **args: Any) -> Any:
        self._refuse_if_stopping()
        return getattr(self._bench, action)(**args)

    def cache_ls(self) -> Json:
        return upkeep.list_entries(self._context.cache)

    def cache_verify(self) -> Json:
        def dataset_of(source_id: str) -> str | None:
            names = self._context.job.datasets
            return next((n for n in names if self._stager(n).source_id == source_id), None)

        return upkeep.verify(self._context.cache, dataset_of)

    def cache_evict(self, datasets: list[str] | None) -> Json:
        ids = None if datasets is None else {self._stager(name).source_id for name in datasets}
        return upkeep.evict(self._context.cache, ids)

    def pin(self, dataset: str, pinned: bool) -> None:
        self._context.cache.pin(self._stager(dataset).source_id, pinned)

    def sweep(self) -> Json:
        swept = upkeep.sweep(self._context.cache)
        return {**swept, "dead_runs": self._dead_runs + swept["dead_runs"]}
