"""What an agent does for each step. `protocol/steps.py` says what the steps mean."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from nodestage.errors import NodestageError
from nodestage.node import reporting
from nodestage.node.attempt.attempts import Attempts
from nodestage.node.attempt.claiming import inspect_output
from nodestage.node.attempt.coordinator import free_port
from nodestage.node.bench.actions import BenchActions
from nodestage.node.cache import upkeep
from nodestage.node.checkpoints import undelivered
from nodestage.node.checkpoints.local_copies import LocalCopies, lease_copies
from nodestage.node.checks.all_reduce_check import AllReduceCheck
from nodestage.node.checks.dataset_check import run_survey
from nodestage.node.checks.examine import examine, quick_checks, use_marker
from nodestage.node.checks.probe import probe
from nodestage.node.context import Context
from nodestage.node.packages import PackageUploader, describe_python
from nodestage.node.staging.datasets import Datasets
from nodestage.output.folder import Output
from nodestage.protocol import steps
from nodestage.protocol.checks import NodeProbe
from nodestage.protocol.replies import Delivery


class Handlers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._datasets = datasets = Datasets(context)
        self.attempts = Attempts(context, datasets)
        self.cleaned = False
        self._bench = BenchActions(
            context, lambda name: datasets.stager(name).stage(cached_only=True)
        )
        self._packages = PackageUploader(context)
        self._all_reduce = AllReduceCheck(context)
        self._dead_runs: list[str] = []  # those removed on the way to delivering
        self._cleaning = threading.Lock()

    @property
    def finished(self) -> bool:
        """Whether this agent's work is over or ending, so that a new run needs a new agent."""
        return self.attempts.over or self._context.stop.is_set()

    def perform(self, step: steps.Step[Any]) -> object:
        """Do the step, in the calling thread, and return its reply."""
        context, datasets, attempts = self._context, self._datasets, self.attempts
        match step:
            case steps.Listen():
                return context.network.listen()
            case steps.Reach():
                return context.network.reach(step.targets)
            case steps.SetPeers():
                context.network.peers = step.peers

            case steps.Probe():
                return self._probe()
            case steps.Deliver():
                return self._deliver(step.replicas)
            case steps.DescribePython():
                return describe_python(step.with_extras)
            case steps.FindPackages():
                return self._packages.find(step.key)
            case steps.StorePackages():
                self._packages.store(step)
            case steps.CheckPackages():
                datasets.stager(step.path).evict_if_purged()
            case steps.Stage():
                return datasets.stage(step.dataset, step.cached_only)
            case steps.StageAll():
                return datasets.stage_all(step.cached_only)
            case steps.FinishStreams():
                return datasets.finish_streams()
            case steps.Pin():
                context.cache.pin(datasets.stager(step.dataset).source_id, step.pinned)
            case steps.Clean():
                self.clean(step.drop)

            case steps.InspectOutput():
                return inspect_output(context, datasets)
            case steps.ClaimOutput():
                return attempts.claim_output(step)
            case steps.RunRanks():
                return attempts.train(step.rendezvous)
            case steps.AwaitResult():
                return attempts.await_result(step.attempt)
            case steps.GetStacks():
                return attempts.stacks()

            case _:
                return self._perform_for_command(step)
        return None

    def _perform_for_command(self, step: steps.Step[Any]) -> object:
        """The steps behind the report, `cache`, `sweep`, `data`, `doctor` and `bench`."""
        context, datasets = self._context, self._datasets
        match step:
            case steps.ReadHistory(attempt):
                return reporting.read_history(context.open_output(), attempt, context.job.timing)
            case steps.WriteReport(attempt, html):
                return reporting.write_report(
                    context.open_output(), attempt, html, context.job.timing
                )

            case steps.ListCache():
                return upkeep.list_entries(context.cache)
            case steps.VerifyCache():
                return upkeep.verify(context.cache, datasets.name_of)
            case steps.EvictCache(names):
                ids = None if names is None else {datasets.stager(n).source_id for n in names}
                return upkeep.evict(context.cache, ids)
            case steps.Sweep():
                return upkeep.sweep(context.cache, self._dead_runs)

            case steps.IndexData() | steps.SummarizeData():
                return run_survey(context, datasets.staged, step)

            case steps.Examine():
                return examine(context)
            case steps.WriteMarker() | steps.FindMarker() | steps.RemoveMarker():
                return use_marker(context, context.open_output(), step)
            case steps.FindFreePort():
                return free_port(context.job.network.port)
            case steps.AllReduce():
                return self._all_reduce.run(step.port)
            case steps.CheckTransport():
                return self._all_reduce.transport()
            case _ if isinstance(step, steps.BenchStep):
                context.refuse_if_stopping()
                return self._bench.perform(step)
        raise AssertionError(f"the step {step.name} has no handler")

    def _probe(self) -> NodeProbe:
        context = self._context
        found = probe(context)
        _ = context.cache  # finds out now whether the folder can be written and locked
        found = replace(found, checks=quick_checks(context, found))
        if refusals := [check.detail for check in found.checks if check.fatal]:
            raise NodestageError("\n".join(refusals))
        if context.secrets.output:
            with contextlib.suppress(NodestageError):  # the checks say what is wrong with `output`
                found = replace(found, undelivered=self._may_have_undelivered())
        return found

    def _undelivered_folder(self, output: Output) -> Path:
        return self._context.cache.scratch.undelivered / undelivered.job_key(output)

    def _may_have_undelivered(self) -> bool:
        folder = self._undelivered_folder(self._context.open_output())
        return any(folder.glob("*")) or self._context.cache.scratch.has_dead_outbox(folder.name)

    def _deliver(self, replicas: bool) -> Delivery:
        scratch, scrubber = self._context.cache.scratch, self._context.journal.scrubber
        self._dead_runs += scratch.remove_dead_runs()
        output = self._context.open_output()
        folder = self._undelivered_folder(output)
        kept = lease_copies(scratch, folder.name, output)
        try:
            copies = LocalCopies(kept.path)
            return undelivered.deliver(folder, output, scrubber, copies, replicas=replicas)
        finally:
            kept.release()

    def clean(self, drop: bool) -> None:
        """Remove this run's files and leases. With `drop`, also data that is not to be kept."""
        context = self._context
        with self._cleaning:
            self.attempts.close()
            self._packages.close()
            if not self.cleaned and context.touched_scratch:
                context.let_go_of_run_folder()
                self._datasets.release(drop=drop)
                context.cache.scratch.remove_dead_runs()
            self.cleaned = True
