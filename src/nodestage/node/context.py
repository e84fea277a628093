"""What every step of one agent shares."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.node.cache.cache import Cache
from nodestage.node.cache.scratch import Scratch
from nodestage.node.journal import Journal
from nodestage.node.net.network import Network
from nodestage.node.stop_request import StopRequest
from nodestage.output.folder import Output
from nodestage.protocol.job import (
    Launcher,
    Location,
    Node,
    ResolvedDataset,
    ResolvedJob,
    Secrets,
    Training,
)
from nodestage.protocol.mailbox import ECHO_VARIABLE, JOURNAL
from nodestage.protocol.packages import is_packages
from nodestage.system.files import Lock
from nodestage.system.redaction import Scrubber, secrets_among


class Context:
    """The job, the node and the services that last as long as the agent does."""

    def __init__(
        self, mailbox: Path, job: ResolvedJob, node: str, address: str, run: str, secrets: Secrets
    ) -> None:
        self.mailbox = mailbox
        self.job = job
        self.index = job.nodes.index(job.node(node))
        self.network = Network(
            address, self.index, secrets.token, job.timing, job.network.encrypt_data
        )
        self.run = run
        self.secrets = secrets
        echo = bool(os.environ.pop(ECHO_VARIABLE, ""))
        scrubber = Scrubber([*secrets.values(), *secrets_among(os.environ)])  # ranks inherit those
        self.journal = Journal(mailbox / JOURNAL, scrubber, echo)
        self.stop_request = StopRequest()
        self.stop = self.stop_request.event
        self.staging: set[str] = set()  # the datasets that are being staged
        self._cache: Cache | None = None
        self._run_lock: Lock | None = None

    @property
    def node(self) -> Node:
        node = self.job.nodes[self.index]
        if not self.job.expand_scratch:
            return node
        scratch = os.path.expandvars(os.path.expanduser(node.scratch))
        if "$" in scratch or not os.path.isabs(scratch):
            raise NodestageError(
                f"scratch {node.scratch} comes to {scratch!r} here, because a variable in it is "
                "not set. Set it in `cluster.setup`, or correct `cluster.scratch`."
            )
        return dataclasses.replace(node, scratch=scratch)

    @property
    def training(self) -> Training:
        assert self.job.training, "this agent was not started to train"
        return self.job.training

    def dataset(self, name: str) -> ResolvedDataset:
        """Return how to stage one of the job's datasets, or an archive of packages."""
        if not is_packages(name):
            return self.job.datasets[name]
        return ResolvedDataset(
            source=name,
            unpack="auto",
            keep=self.job.scratch_lasts,
            immutable=True,
            include=[],
            exclude=[],
            partition=False,
            everywhere=[],
        )

    def source(self, name: str) -> Location:
        if not is_packages(name):
            return self.secrets.sources[name]
        output = self.secrets.output
        assert output
        return dataclasses.replace(output, url=f"{output.url.rstrip('/')}/{name}")

    def open_output(self) -> Output:
        assert self.secrets.output, "this agent was given no `output`"
        return Output(self.secrets.output, self.job.timing)

    def refuse_if_stopping(self) -> None:
        self.stop_request.raise_if_made()

    @property
    def touched_scratch(self) -> bool:
        return self._cache is not None

    @property
    def cache(self) -> Cache:
        """This node's cache. It is made on first use: a refused disk is never written to."""
        if self._cache is None:
            self._cache = Cache(
                Scratch(self.node.scratch, self.job.allow_filesystems, self.job.timing.lock_s),
                self.job.cache_limit_bytes,
            )
        return self._cache

    def lease_run_folder(self) -> tuple[Path, Lock]:
        """Make a folder on scratch, which counts as a dead run's once the lock is closed."""
        names = [self.run]
        # A launcher on the first node hands its own paths to every node, so they must agree.
        if self.job.training and self.job.training.launcher is Launcher.HEAD:
            names.insert(0, self.run.rpartition("-")[0])
        return self.cache.scratch.open_run(names)

    def lease_job_folder(self, job_key: str) -> tuple[Path, Lock]:
        """Do the same for a folder that has one path in every attempt and run of the job.

        Only a second node on the same disk, or an earlier attempt that still lives, changes it.
        """
        name = f"job-{job_key}"
        return self.cache.scratch.open_run([name, f"{name}-{self.index}", f"{name}-{self.run}"])

    def run_folder(self) -> Path:
        """Make a folder for a check or a benchmark, which lasts until the agent cleans up."""
        folder, self._run_lock = self.lease_run_folder()
        return folder

    def let_go_of_run_folder(self) -> None:
        if self._run_lock:
            self._run_lock.close()
