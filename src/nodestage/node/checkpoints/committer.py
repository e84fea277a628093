"""The coordinator's writes to `output`, in a thread so that a slow store delays no decision."""

from __future__ import annotations

import enum
import functools
import threading
import time
from collections.abc import Callable

from nodestage.errors import NodestageError, TransientError, explain
from nodestage.node.checkpoints.queue import surplus
from nodestage.node.journal import Journal
from nodestage.output.folder import Output
from nodestage.output.logs import newest_checkpoint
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
        self,
        output: Output,
        attempt: int,
        commits: list[Commit],
        keep: int | None,
        journal: Journal,
    ) -> None:
        self.attempt = attempt
        self.commits = list(commits)
        self.committed: set[str] = set()  # the ids of this attempt's, even if pruned since
        self.superseded: NodestageError | None = None
        self._output = output
        self._keep = keep
        self._journal = journal
        self._requested: Commit | None = None
        self._errors: dict[_Write, NodestageError] = {}  # each until such a write succeeds
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True, name="committer")
        self._thread.start()

    @property
    def newest(self) -> Commit | None:
        return newest_checkpoint(self.commits)

    @property
    def newest_url(self) -> str | None:
        return self._output.url_of(newest) if (newest := self.newest) else None

    @property
    def error(self) -> UploadError | None:
        """What holds up commits. A failure to prune does not."""
        errors = self._errors
        error = self.superseded or errors.get(_Write.COMMIT) or errors.get(_Write.HEARTBEAT)
        return UploadError(str(error), isinstance(error, TransientError)) if error else None

    def url_of_step(self, step: int | None) -> str | None:
        """Return the URL of the checkpoint for the `best_step` in the ranks' summary."""
        names = () if step is None else (f"best-{step:08d}", f"step-{step:08d}")
        newest = newest_checkpoint(commit for commit in self.commits if commit.name in names)
        return self._output.url_of(newest) if newest else None

    def forget(self, damaged: Commit) -> None:
        """Stop naming or pruning a damaged checkpoint. It stays, for whoever can mend it."""
        self.commits.remove(damaged)

    def request(self, commit: Commit) -> None:
        """Have an uploaded checkpoint committed. Its id then appears in `committed`."""
        self._requested = commit

    def close(self) -> None:
        self._closed.set()
        self._thread.join(self._output.timing.call_s)

    def record(self, result: AttemptResult) -> None:
        self._output.write_result(self.attempt, result)

    def _work(self) -> None:
        period_s = self._output.timing.peer_silence_s / _HEARTBEATS_PER_SILENCE
        heartbeat = Interval(min(period_s, RAREST_HEARTBEAT_S))
        while not self._closed.wait(_TICK_S) and not self.superseded:
            commit = self._requested
            if heartbeat.due():
                self._try(_Write.HEARTBEAT, self._write_heartbeat)
            if commit and commit.id not in self.committed:
                if self._try(_Write.COMMIT, functools.partial(self._commit, commit)):
                    self._errors.pop(_Write.HEARTBEAT, None)
                    self._try(_Write.PRUNE, self._prune)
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
        self._raise_if_superseded()
        self._output.write_heartbeat(self.attempt, HeartbeatRecord(time.time()))

    def _raise_if_superseded(self) -> None:
        if self._output.is_superseded(self.attempt):
            self.superseded = NodestageError(
                f"A newer attempt has taken over {self._output.store.url}, so this one stopped."
            )
            raise self.superseded

    def _commit(self, commit: Commit) -> None:
        self._raise_if_superseded()
        self._output.commit(commit)
        self.commits.append(commit)
        self.committed.add(commit.id)
        self._journal.emit(CheckpointCommitted(commit.name, self._output.url_of(commit)))

    def _prune(self) -> None:
        for commit in surplus(sorted(self.commits, key=lambda each: each.age_order), self._keep):
            self._raise_if_superseded()  # a newer attempt may be resuming from it
            self._output.remove_checkpoint(commit.id)
            self.commits.remove(commit)
