"""One attempt at training on this node, from the claim on `output` to its result."""

from __future__ import annotations

import dataclasses
import socket
import threading
from concurrent.futures import Future

from nodestage.errors import Stopped
from nodestage.node.attempt.coordinator import Coordinator
from nodestage.node.attempt.supervisor import NodeSupervisor
from nodestage.node.checkpoints import claim
from nodestage.node.checkpoints.committer import Committer
from nodestage.node.checks.dataset_check import require_samples
from nodestage.node.context import Context
from nodestage.node.staging.datasets import Datasets
from nodestage.output.folder import Output
from nodestage.protocol.codec import Json, decode, encode
from nodestage.protocol.job import Training
from nodestage.protocol.replies import AgentState, CoordinatorStatus

_STATE_IN_PHASE = {
    **dict.fromkeys(("preparing", "ready"), AgentState.RESTORING),
    "running": AgentState.TRAINING,
    **dict.fromkeys(("ended", "closed"), AgentState.SAVING),
}


class Attempt:
    def __init__(self, context: Context, datasets: Datasets) -> None:
        self._context = context
        self._datasets = datasets
        self._lead: Coordinator | None = None
        self._member: NodeSupervisor | None = None
        self._result: Future[Json] = Future()

    @property
    def running(self) -> bool:
        leading = self._lead is not None and self._lead.thread.is_alive()
        return leading or (self._member is not None and not self._result.done())

    @property
    def over(self) -> bool:
        return bool(self._lead or self._member) and not self.running

    @property
    def state(self) -> AgentState | None:
        member = self._member
        return _STATE_IN_PHASE[member.standing()["phase"]] if member and self.running else None

    @property
    def progress_marker(self) -> int | None:
        return self._member.pulse if self._member else None

    def coordinator_status(self) -> CoordinatorStatus | None:
        return decode(CoordinatorStatus, self._lead.standing()) if self._lead else None

    def stacks(self) -> list[Json]:
        return self._member.stacks() if self._member and self.running else []

    def wait(self) -> None:
        if self._member:
            self._result.exception()
        if self._lead:
            self._lead.thread.join()

    def _output(self) -> tuple[Output, Training]:
        assert self._context.secrets.output and self._context.job.training
        return Output(self._context.secrets.output), self._context.job.training

    def inspect_output(self) -> Json | None:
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
            (stager := self._datasets.stager(name)).source_id == source_id
            and stager.still_is(fingerprint)
            for name, (source_id, fingerprint) in sources.items()
        )
        return result if unchanged else None

    def claim_output(self, place: str, datasets: Json) -> Json:
        """On the lead: claim `output`, and say where the nodes meet and what they resume from."""
        context = self._context
        self._context.refuse_if_stopping()
        output, training = self._output()
        token = context.job.fresh_token
        history = claim.history_once_free(output, token, place, context.journal, context.stop)
        identity = claim.identity_of(training, {n: d["digest"] for n, d in datasets.items()})
        claim.refuse_changes(output, history, identity)
        if result := claim.finished_result(history, training, identity):
            return {"finished": result}
        require_samples(training.recipe, encode(self._datasets.staged))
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
                n: [self._datasets.stager(n).source_id, d["fingerprint"]]
                for n, d in datasets.items()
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
            self._context.refuse_if_stopping()
            self._member = NodeSupervisor(self._context, rendezvous, encode(self._datasets.staged))
            threading.Thread(target=self._take_part, daemon=True, name="member").start()
        self._member.ranks_ended.wait()
        return {"failures": [failure["message"] for failure in self._member.failures]}

    def _take_part(self) -> None:
        assert self._member is not None
        try:
            self._result.set_result(self._member.run())
        except Exception as error:
            self._result.set_exception(error)

    def await_result(self) -> Json:
        """Returns the attempt's result, once the drain is over and the result recorded."""
        if self._member is None:
            raise Stopped("Training did not start here.")
        result = self._result.result()
        if self._lead:
            self._lead.thread.join()
        return result
