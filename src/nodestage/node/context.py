"""What every step of one agent shares."""

from __future__ import annotations

import dataclasses
import os
import threading
from pathlib import Path

from nodestage.errors import NodestageError, Stopped
from nodestage.node.cache.cache import Cache
from nodestage.node.cache.scratch import Scratch
from nodestage.node.journal import Journal
from nodestage.node.net.network import Network
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.job import Node, ResolvedJob, Secrets
from nodestage.protocol.mailbox import ECHO_VARIABLE, JOURNAL
from nodestage.system.files import Lock
from nodestage.system.redaction import Scrubber, secrets_among


class Context:
    def __init__(
        self, mailbox: Path, job: ResolvedJob, node: str, address: str, run: str, secrets: Secrets
    ) -> None:
        self.mailbox = mailbox
        self.job = job
        self.index = job.nodes.index(job.node(node))
        self.network = Network(address, self.index, secrets.token, job.timing)
        self.run = run
        self.secrets = secrets
        echo = bool(os.environ.pop(ECHO_VARIABLE, ""))
        scrubber = Scrubber([*secrets.values(), *secrets_among(os.environ)])  # ranks inherit those
        self.journal = Journal(mailbox / JOURNAL, scrubber, echo)
        self.stop = threading.Event()
        self.stop_request: StopKind | None = None
        self.interruption = ""  # why the scheduler wants the node back
        self.staging: str | None = None  # the dataset that is being staged
        self.lost_nodes: set[str] = set()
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

    def request_stop(self, how: StopKind) -> None:
        if self.stop_request is None or (self.stop_request, how) == (
            StopKind.INTERRUPT,
            StopKind.CANCEL,
        ):
            self.stop_request = how
        self.stop.set()

    def interrupt(self, why: str) -> None:
        self.interruption = self.interruption or why
        self.request_stop(StopKind.INTERRUPT)

    def refuse_if_stopping(self) -> None:
        if self.stop.is_set():
            raise Stopped("Stopped on request.")

    @property
    def touched_scratch(self) -> bool:
        return self._cache is not None

    @property
    def cache(self) -> Cache:
        """Made on first use, so that a disk that the probe refuses is never written to."""
        if self._cache is None:
            self._cache = Cache(
                Scratch(self.node.scratch, self.job.allow_filesystems, self.job.timing.lock_s),
                self.job.cache_limit_bytes,
            )
        return self._cache

    def run_folder(self) -> Path:
        """A launcher on the head hands its own paths to every node, so there they must agree."""
        names = [self.run]
        if self.job.training and self.job.training.launcher == "head":
            names.insert(0, self.run.rpartition("-")[0])
        folder, self._run_lock = self.cache.scratch.open_run(names)
        return folder

    def let_go_of_run_folder(self) -> None:
        if self._run_lock:
            self._run_lock.close()
