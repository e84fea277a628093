"""Uploading one node's logs and metrics."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from nodestage.errors import explain
from nodestage.node.journal import Journal
from nodestage.node.ranks.rank_log import RankLog
from nodestage.node.ranks.workspace import Workspace
from nodestage.output.folder import METRICS, Output, logs_path
from nodestage.stores import segments
from nodestage.stores.retries import retrying
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import within
from nodestage.system.units import format_size

_UPLOAD_EVERY_S = 60.0


class LogUploader:
    """Uploads what has changed, and removes the ranks' segments that are uploaded."""

    def __init__(
        self,
        workspace: Workspace,
        rank_logs: Sequence[RankLog],
        output: Output,
        attempt: int,
        journal: Journal,
    ) -> None:
        self._workspace = workspace
        self._rank_logs = rank_logs  # it grows as the ranks start
        self._output = output
        self._attempt = attempt
        self._folder = logs_path(attempt)
        self._journal = journal
        self._uploaded: dict[Path, tuple[int, int]] = {}  # each file's size and time, as it was
        self._pause = Deadline(_UPLOAD_EVERY_S)
        self._failing = False
        self._uploading = threading.Lock()

    @property
    def is_due(self) -> bool:
        early = not self._failing and any(log.wants_upload for log in self._rank_logs)
        return early or self._pause.expired

    def upload(self, last: bool = False) -> None:
        """Upload, or warn. After the `last`, nothing is left for a later run to deliver."""
        if last and (left_out_bytes := sum(log.left_out_bytes for log in self._rank_logs)):
            text = f"the logs lack {format_size(left_out_bytes)}, as scratch was short of room"
            self._journal.notice(text, warning=True)
        try:
            with self._uploading:
                self._upload_changes()
            self._failing = False
            if last:
                self._workspace.drop_logs()
        except Exception as caught:
            self._failing = True
            later = " They stay on the node, for the next run or sweep." if last else ""
            self._journal.notice(f"{explain(caught, 'Cannot save logs')}{later}", warning=True)
        self._pause.restart()
        if last and not self._failing:
            for log in self._rank_logs:
                self._join(log)

    def _upload_changes(self) -> None:
        workspace, store = self._workspace, self._output.store
        for log in self._rank_logs:
            for segment in log.segments():
                self._send(segment, functools.partial(segments.put, store, self._folder, segment))
                log.drop(segment)
                self._uploaded.pop(segment, None)
            self._send(log.path, functools.partial(segments.put, store, self._folder, log.path))
        for file in set(workspace.logs.iterdir()) - {log.path for log in self._rank_logs}:
            self._send_whole(file, f"{self._folder}/{file.name}")
        # All attempts write their metrics under one name.
        if (workspace.reports / METRICS).exists() and not self._output.is_superseded(self._attempt):
            self._send_whole(workspace.reports / METRICS, METRICS)

    def _send_whole(self, file: Path, path: str) -> None:
        self._send(file, lambda: retrying(lambda: self._output.store.put(path, file)))

    def _send(self, file: Path, put: Callable[[], None]) -> None:
        found = file.stat()
        if self._uploaded.get(file) != (stamp := (found.st_size, found.st_mtime_ns)):
            within(self._output.transfer_limit_s(found.st_size), put, self._output.store.url)
            self._uploaded[file] = stamp

    def _join(self, log: RankLog) -> None:
        if log.path.name == log.name:
            return
        output, path = self._output, f"{self._folder}/{log.name}"
        join = functools.partial(segments.join, output.store, path, self._workspace.temporary)
        try:
            if within(output.transfer_limit_s(2 * log.size_bytes), join, output.store.url):
                return
            why = "Scratch has no room to join them."
        except Exception as caught:
            why = str(explain(caught, "They cannot be joined"))
        self._journal.notice(
            f"{output.store.url_of(path)} goes on in the files {log.name}.from-* beside it. {why} "
            "`nodestage logs` shows it whole.",
            warning=True,
        )
