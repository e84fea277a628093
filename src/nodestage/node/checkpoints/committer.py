"""The lead's writes to `output`, off its own thread so that a slow store delays no decision."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable

from nodestage.errors import NodestageError, explain
from nodestage.node.checkpoints.claim import BEAT_S
from nodestage.node.checkpoints.queue import PendingCheckpoint, series_of, surplus
from nodestage.node.journal import Journal
from nodestage.output.folder import ANSWER_S, Output
from nodestage.output.logs import is_only_logs
from nodestage.protocol.checkpoints import Commit
from nodestage.protocol.codec import Json, encode
from nodestage.protocol.endings import ErrorRecord
from nodestage.protocol.events import CheckpointCommitted


class Committer:
    def __init__(
        self,
        output: Output,
        attempt: int,
        commits: list[Commit],
        facts: Json,
        keep: int | None,
        journal: Journal,
    ) -> None:
        """`facts` go into the result; their `identity` goes into every commit."""
        self.attempt = attempt
        self.identity: Json = facts["identity"]
        self.superseded: NodestageError | None = None
        self._output = output
        self._commits = list(commits)
        self._facts = facts
        self._keep = keep
        self._journal = journal
        self._asked: PendingCheckpoint | None = None
        self._troubles: dict[str, NodestageError] = {}  # by errand, until that errand succeeds
        self._committed: set[str] = set()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True, name="scribe")
        self._thread.start()

    @property
    def newest(self) -> Commit | None:
        return max(self._commits, key=lambda c: (not is_only_logs(c), c.age_order), default=None)

    @property
    def trouble(self) -> NodestageError | None:
        """What holds up commits. A failure to prune does not."""
        return self.superseded or self._troubles.get("commit") or self._troubles.get("beat")

    @property
    def newest_url(self) -> str | None:
        return self._output.url_of(newest) if (newest := self.newest) else None

    def pass_over(self, damaged: Commit) -> Commit | None:
        """The one to resume from instead. The damaged one stays, for whoever can mend it."""
        self._commits.remove(damaged)
        series = series_of(damaged.name)
        others = (commit for commit in self._commits if not is_only_logs(commit))
        return max(others, key=lambda c: (series_of(c.name) == series, c.age_order), default=None)

    def commit(self, wanted: PendingCheckpoint) -> bool:
        """Ask for an uploaded checkpoint to be committed. True once it has been."""
        self._asked = wanted
        return wanted.id in self._committed

    def finish(self, status: str, error: Json | None, summary: Json | None) -> Json:
        """Record how the attempt ended. An end that could not be recorded is no success."""
        self._finished.set()
        self._thread.join(ANSWER_S)
        if error:
            error = {**error, "message": self._journal.scrubber.text(error["message"])}
        if summary and "best_step" in summary:
            summary = {**summary, "best_checkpoint": self._url_of_step(summary["best_step"])}
        result = {
            **self._facts,
            "status": status,
            "error": error,
            "attempt": self.attempt,
            "training": summary,
            "checkpoint": self.newest_url,
            "ended_at": time.time(),
        }
        try:
            self._output.write_record(self.attempt, "result", result)
        except NodestageError as failure:
            failure = type(failure)(self._journal.scrubber.text(str(failure)))
            return {**result, "status": "failed", "error": error or encode(ErrorRecord.of(failure))}
        return result

    def _url_of_step(self, step: int | None) -> str | None:
        names = () if step is None else (f"best-{step:08d}", f"step-{step:08d}")
        found = sorted((c for c in self._commits if c.name in names), key=lambda c: c.age_order)
        return self._output.url_of(found[-1]) if found else None

    def _work(self) -> None:
        next_beat = 0.0
        while not self._finished.wait(0.05) and not self.superseded:
            wanted = self._asked
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + BEAT_S
                self._try("beat", self._beat)
            if wanted and wanted.id not in self._committed:
                if self._try("commit", functools.partial(self._commit, wanted)):
                    self._troubles.pop("beat", None)
                    self._try("prune", self._prune)
                else:
                    self._finished.wait(1)

    def _try(self, errand: str, work: Callable[[], None]) -> bool:
        try:
            work()
        except Exception as caught:
            error = explain(caught, f"Cannot write to {self._output.store.url}")
            if errand not in self._troubles:
                self._journal.notice(str(error), warning=True)
            self._troubles[errand] = error
            return False
        self._troubles.pop(errand, None)
        return True

    def _beat(self) -> None:
        self._check_fence()
        self._output.write_record(self.attempt, "alive", {"at": time.time()})

    def _check_fence(self) -> None:
        if self._output.is_superseded(self.attempt):
            self.superseded = NodestageError(
                f"A newer attempt has taken over {self._output.store.url}, so this one stopped."
            )
            raise self.superseded

    def _commit(self, wanted: PendingCheckpoint) -> None:
        self._check_fence()
        commit = wanted.as_commit(self.identity)
        self._output.commit(commit)
        self._commits.append(commit)
        self._committed.add(commit.id)
        url = self._output.url_of(commit)
        self._journal.emit(CheckpointCommitted(commit.name, url))

    def _prune(self) -> None:
        for commit in surplus(sorted(self._commits, key=lambda c: c.age_order), self._keep):
            self._check_fence()  # a newer attempt may be resuming from it
            self._output.remove_checkpoint(commit.id)
            self._commits.remove(commit)
