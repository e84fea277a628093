"""What every step of one agent shares."""

from __future__ import annotations

import threading
from pathlib import Path

from nodestage import wire
from nodestage.files import Lock
from nodestage.node.cache.cache import Cache
from nodestage.node.journal import Journal
from nodestage.node.scratch import Scratch
from nodestage.redact import Scrubber


class Context:
    def __init__(
        self, mailbox: Path, job: wire.Job, node: str, address: str, run: str, secrets: wire.Secrets
    ) -> None:
        self.mailbox = mailbox
        self.job = job
        self.node = job.node(node)
        self.address = address
        self.run = run
        self.secrets = secrets
        self.journal = Journal(mailbox / wire.JOURNAL, Scrubber(secrets.values()))
        self.stop = threading.Event()
        # `cancel` asks training for a checkpoint first; `abort` does not.
        self.stop_request: str | None = None
        self.lost_nodes: set[str] = set()
        self._cache: Cache | None = None
        self._run_lock: Lock | None = None

    def request_stop(self, how: str) -> None:
        self.stop_request = self.stop_request or how
        self.stop.set()

    @property
    def touched_scratch(self) -> bool:
        return self._cache is not None

    @property
    def cache(self) -> Cache:
        """Made on first use, so that a disk that the probe refuses is never written to."""
        if self._cache is None:
            self._cache = Cache(Scratch(self.node.scratch), self.job.cache_limit_bytes)
        return self._cache

    def run_folder(self) -> Path:
        folder, self._run_lock = self.cache.scratch.open_run(self.run)
        return folder

    def let_go_of_run_folder(self) -> None:
        if self._run_lock:
            self._run_lock.close()
