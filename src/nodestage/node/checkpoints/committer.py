"""The coordinator's writes to `output`, in a thread so that a slow store delays no decision."""

from __future__ import annotations

import enum
import functools
import threading
import time
from collections.abc import Callable

from nodestage.errors import NodestageError, TransientError, explain
from nodestage.node.checkpoints.claim import Claimed
from nodestage.node.checkpoints.commits import Commits
from nodestage.node.journal import Journal
from nodestage.output import catalog
from nodestage.output.folder import Output
from nodestage.output.records import RAREST_HEARTBEAT_S, HeartbeatRecord
from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.checkpoints import Commit, UploadError
from nodestage.protocol.events import CheckpointCommitted
from nodestage.system.deadline import Interval

_TICK_S, _RETRY_PAUSE_S = 0.05, 1.0
_HEARTBEATS_PER_SILENCE = 6


class _Write(enum.Enum):
    HEARTBEAT = enum.auto()
    COMMIT = enum.auto()
    PRUNE = enum.auto()


class Committer:
    """Commits, prunes and writes heartbeats, until it is closed or a newer attempt takes over."""

    def __init__(
        self, output: Output, claimed: Claimed, keep: int | None, journal: Journal
    ) -> None:
        self.attempt = claimed.attempt
        self.committed: tuple[str, Commit] | None = None  # the last, with its snapshots' key
        self.commits = Commits(output, claimed, keep)
        self.to_restore = self._ids_to_restore()
        self._output = output
        self._journal = journal
        self._requested: tuple[str, Commit] | None = None
        self._errors: dict[_Write, NodestageError] = {}  # each until such a write succeeds
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True, name="committer")
        self._thread.start()

    @property
    def error(self) -> UploadError | None:
        """What holds up commits. A failure to prune does not."""
        errors = self._errors
        error = self.commits.superseded or errors.get(_Write.COMMIT) or errors.get(_Write.HEARTBEAT)
        return UploadError(str(error), isinstance(error, TransientError)) if error else None

    def request(self, key: str, commit: Commit) -> None:
        """Have an uploaded checkpoint committed. It then appears in `committed`."""
        self._requested = key, commit

    def close(self) -> None:
        self._closed.set()
        self._thread.join(self._output.timing.call_s)

    def record(self, result: AttemptResult) -> None:
        self._output.write_result(self.attempt, result)

    def _work(self) -> None:
        period_s = self._output.timing.peer_silence_s / _HEARTBEATS_PER_SILENCE
        heartbeat = Interval(min(period_s, RAREST_HEARTBEAT_S))
        while not self._closed.wait(_TICK_S) and not self.commits.superseded:
            request = self._requested
            if heartbeat.due():
                self._try(_Write.HEARTBEAT, self._write_heartbeat)
            if request and not (self.committed and self.committed[0] == request[0]):
                if self._try(_Write.COMMIT, functools.partial(self._commit, *request)):
                    self._errors.pop(_Write.HEARTBEAT, None)
                    self._try(_Write.PRUNE, self.commits.prune)
                else:
                    self._closed.wait(_RETRY_PAUSE_S)

    def _try(self, kind: _Write, write: Callable[[], None]) -> bool:
        try:
            write()
        except Exception as caught:
            error = explain(caught, f"Cannot write to {self._output.store.url}")
            if kind not in self._errors:
                self._journal.notice(str(error), warning=True)
            self._errors[kind] = error
            return False
        self._errors.pop(kind, None)
        return True

    def _write_heartbeat(self) -> None:
        self.commits.raise_if_superseded()
        self._output.write_heartbeat(self.attempt, HeartbeatRecord(time.time()))

    def _commit(self, key: str, commit: Commit) -> None:
        if self.commits.commit(commit):
            self._journal.emit(CheckpointCommitted(commit.label, self._output.url_of(commit)))
        self.to_restore = self._ids_to_restore()
        self.committed = key, commit

    def _ids_to_restore(self) -> list[str]:
        return restore.ids if (restore := catalog.plan_restore(self.commits.known)) else []
