"""Keeping `output/files` level with a node's logs, configs and results, open or not."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nodestage.errors import explain
from nodestage.node.journal import Journal
from nodestage.output.folder import FILES, Output, logs_path
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_background

_TICK_S = 0.5
_AT_ONCE, _BATCH = 4, 64
# A file is uploaded whole each time, so a large one that keeps changing is uploaded more rarely.
_LEAST_PAUSE_S, _BYTES_PER_S = 15.0, 250_000


class Mirror:
    def __init__(
        self, folder: Path, output: Output, attempt: int, node: str, journal: Journal
    ) -> None:
        # Until a scan is heard, it is not known whether another node has the same path.
        self.heard_scan: float = 0
        self._folder = folder
        self._output = output
        self._attempt = attempt
        self._node = node
        self._journal = journal
        self._changed: dict[str, int] = {}  # each path with the first scan that found it so
        self._under_way: list[str] = []
        self._given_up = False
        self._not_before: dict[str, float] = {}
        self._set_apart: set[str] = set()
        self._failing = False
        self._lock = threading.Lock()  # around `_changed`
        self._working = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._run, daemon=True, name="mirror").start()

    def note(self, path: str, scan: int = 0) -> None:
        """Have a file uploaded, or removed from `output` if it is no longer there."""
        with self._lock:
            self._changed.setdefault(path, scan)

    def set_apart(self, path: str) -> None:
        """Keep this node's file with the attempt's logs, since its path is another node's."""
        self._set_apart.add(path)

    def finish(self, limit: Deadline, outbox: Path) -> None:
        """Upload what is left until the limit expires, and link the rest into `outbox`."""
        self._closed.set()
        last_uploads = in_background(self._upload_the_rest, "mirror")
        limit.wait_for(last_uploads.done)
        with self._lock:
            left, self._changed = {*self._changed, *self._under_way}, {}
            self._given_up = True
        kept = 0
        for path in left - self._set_apart:
            with contextlib.suppress(OSError):
                (outbox / path).parent.mkdir(parents=True, exist_ok=True)
                os.link(self._folder / path, outbox / path)
                kept += 1
        if kept:
            text = (
                f"{kept:,} logs and results stay on the node, for the next run or sweep to upload"
            )
            self._journal.notice(text, warning=True)

    def _upload_the_rest(self) -> None:
        self.heard_scan = math.inf
        while self._upload_batch(now=math.inf):
            pass

    def _run(self) -> None:
        while not self._closed.wait(_TICK_S):
            while not self._closed.is_set() and self._upload_batch(time.monotonic()):
                pass
            if self._failing:
                self._closed.wait(_LEAST_PAUSE_S)

    def _upload_batch(self, now: float) -> bool:
        """Upload the most recently changed files that are due. Return whether that did any."""
        with self._working:
            with self._lock:
                paths = []
                for path, scan in reversed(self._changed.items()):
                    if scan <= self.heard_scan and self._not_before.get(path, 0) <= now:
                        paths.append(path)
                    if len(paths) == _BATCH:
                        break
                for path in paths:
                    del self._changed[path]
                self._under_way = paths
            uploaded = bool(paths) and self._upload_all(paths)
            self._under_way = []
            return uploaded

    def _upload_all(self, paths: list[str]) -> bool:
        try:
            # All attempts write these under the same names.
            if not self._output.is_superseded(self._attempt):
                with ThreadPoolExecutor(min(_AT_ONCE, self._output.store.concurrency.most)) as pool:
                    list(pool.map(self._upload, paths))
        except Exception as caught:
            if not self._failing:
                error = explain(caught, "Cannot save the script's logs and results")
                self._journal.notice(str(error), warning=True)
            self._failing = True
            for path in paths:
                self.note(path)
            return False
        self._failing = False
        return True

    def _upload(self, path: str) -> None:
        local, remote = self._folder / path, f"{FILES}/{path}"
        if path in self._set_apart:
            remote = f"{logs_path(self._attempt)}/files-{self._node}/{path}"
        try:
            pause_s = max(_LEAST_PAUSE_S, local.stat().st_size / _BYTES_PER_S)
            self._output.upload(remote, local)
            self._not_before[path] = time.monotonic() + pause_s
        except Exception:
            if os.path.lexists(local) or self._given_up:  # then the folder itself may be gone
                raise
            self._output.ask(functools.partial(self._output.store.remove, remote))
