"""Seeing a cancelled run to its end after Prefect has killed it.

A worker kills a flow 30 s after asking it to cancel, and a last save may take longer. So the flow
starts a process that waits for its death, and dismisses that process if it ends in time.
"""

from __future__ import annotations

import contextlib
import datetime
import logging
import pickle
import subprocess
import sys
from collections.abc import Generator
from dataclasses import dataclass
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import LogCreate

from nodestage.clusters import Handle
from nodestage.control.allocation import Allocation
from nodestage.control.plan import plan_training
from nodestage.errors import NodestageError, Stopped
from nodestage.protocol import steps
from nodestage.protocol.attempt import StopKind
from nodestage.report.page import store_report
from nodestage.report.record import RunRecord
from nodestage.system.parallel import in_parallel
from nodestage.tasks.artifacts import Publisher, Sent

# Its input ends when the flow dies. It loads before that, as agents that are done soon exit.
_PROGRAM = "import pickle, sys; run = pickle.load(sys.stdin.buffer); sys.stdin.read(); run.finish()"


@dataclass(frozen=True)
class CancelledRun:
    flow_run_id: UUID
    record: RunRecord
    artifacts: Sent
    handle: Handle
    nodes: list[str]

    def finish(self) -> None:
        """Wait for the last save, and do what the flow would have done after it."""
        job = self.record.job
        assert job.train
        without_code = job.train.model_copy(update={"code": None})  # which may have moved since
        allocation = Allocation(plan_training(job.model_copy(update={"train": without_code})))
        try:
            allocation.attach(self.handle, self.nodes)
            allocation.stop(StopKind.CANCEL)
            self._log("the flow has been killed; waiting for the last save")
            in_parallel(lambda node: self._clean(allocation, node), self.nodes)
            self.record.allocations[-1].end(Stopped("The job was cancelled."))
            self._report(allocation)
        finally:
            Publisher(self.record, self.flow_run_id, self._log, sent=self.artifacts).finish(None)
            allocation.release()
        self._log("the nodes are released")

    def _clean(self, allocation: Allocation, node: str) -> None:
        with contextlib.suppress(NodestageError):  # Prefect may have killed the flow after this
            for path in allocation.ask(node, steps.AwaitResult()).undelivered:
                self._log(f"{node}: a checkpoint that did not reach `output` is kept in {path}")
        with contextlib.suppress(NodestageError):
            allocation.ask(node, steps.Clean(drop=True))

    def _report(self, allocation: Allocation) -> None:
        try:
            url = store_report(self.record, allocation)
        except NodestageError as error:
            self._log(f"no report was written: {error}")
            return
        if checkpoints := self.record.history.checkpoints:
            self._log(f"the newest checkpoint is kept: {checkpoints[-1].url}")
        self._log(f"report: {url}")

    def _log(self, text: str) -> None:
        entry = LogCreate(
            name="prefect.flow_runs",
            level=logging.INFO,
            message=self.record.scrub(text),
            timestamp=datetime.datetime.now(datetime.timezone.utc),
            flow_run_id=self.flow_run_id,
        )
        with contextlib.suppress(Exception), get_client(sync_client=True) as client:
            client.create_logs([entry])


@contextlib.contextmanager
def standing_by(run: CancelledRun) -> Generator[None]:
    """Have the run finished by another process if this one is killed within the block."""
    state, nowhere = pickle.dumps(run), subprocess.DEVNULL
    with subprocess.Popen(
        [sys.executable, "-c", _PROGRAM],
        stdin=subprocess.PIPE,  # and not a file, as the job holds secrets
        stdout=nowhere,
        stderr=nowhere,
        cwd="/",
        start_new_session=True,
    ) as process:
        try:
            assert process.stdin
            process.stdin.write(state)
            process.stdin.flush()
            yield
        finally:
            process.kill()
