"""One attempt's writes of commit records, and its pruning, at a cost that old ones do not raise."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from nodestage.errors import NodestageError
from nodestage.node.checkpoints.claim import Claimed
from nodestage.output import catalog
from nodestage.output.folder import Output
from nodestage.protocol.checkpoints import Commit, Priority, Trust


class Commits:
    """Only one thread writes through it. Any may read `known`."""

    def __init__(self, output: Output, claimed: Claimed, keep: int | None) -> None:
        self.superseded: NodestageError | None = None
        self.is_deleted: Callable[[str], bool] = lambda _: False  # by the script, of a name
        self._output = output
        self._attempt, self._first_attempt = claimed.attempt, claimed.first_attempt
        self._rewinds = claimed.rewinds
        self._keep = keep
        self._commits = {commit.id: commit for commit in claimed.commits}
        self._found = set(self._commits)
        self._has_all = False
        self._by_name = {name: commit for commit in claimed.commits for name in commit.names}
        self._revisions: dict[str, float] = {}  # the last that was written; infinite once pruned

    @property
    def known(self) -> list[Commit]:
        """Those that a resume may need. With `keep`, all that are not pruned yet."""
        return list(self._commits.values())

    def commit(self, commit: Commit) -> bool:
        """Write a record, and return whether that makes a new checkpoint of the job durable.

        A revision that a later one has overtaken, or whose checkpoint is pruned, is not written.
        """
        if commit.revision <= self._revisions.get(commit.id, -1):
            return False
        self.raise_if_superseded()
        is_new = commit.id not in self._revisions and commit.id not in self._found
        self._write(commit)
        newest = catalog.resume_point(self.known)
        return is_new and bool(newest and commit.priority >= min(newest.priority, Priority.EXTRA))

    def url_of(self, commit: Commit | None) -> str | None:
        return self._output.url_of(commit) if commit else None

    def url_of_step(self, step: int | None) -> str | None:
        """Return the URL of the checkpoint for the `best_step` in the ranks' summary."""
        names = () if step is None else (f"best-{step:08d}", f"step-{step:08d}")
        found = filter(None, map(self._by_name.get, names))
        kept = [commit for commit in found if self._revisions.get(commit.id) != math.inf]
        return self.url_of(catalog.last_checkpoint(kept))

    def forget(self, damaged: Commit) -> None:
        """Stop naming or pruning a damaged checkpoint. It stays, for whoever can mend it."""
        self._commits = self._commits | {damaged.id: replace(damaged, trust=Trust.REJECTED)}

    def _write(self, commit: Commit) -> None:
        """Write the record, with the ids of all the others that a resume may need."""
        needed = filter(None, map(self._by_name.get, commit.needs))
        kept = {each.id: each for each in needed if self._revisions.get(each.id) != math.inf}
        commits = kept | self._commits | {commit.id: commit}
        names = (name for each in catalog.related(commits.values()) for name in each.names)
        commits[commit.id] = replace(
            commit, deleted=sorted({n for n in names if self.is_deleted(n)})
        )
        related = {each.id: each for each in catalog.related(commits.values())}
        commits[commit.id] = commit = replace(commits[commit.id], related=sorted(related))
        self._output.commit(commit)
        self._revisions[commit.id] = commit.revision
        self._commits = commits if self._keep else related | {commit.id: commit}
        for name in commit.names:
            if name not in self._by_name or self._by_name[name].age_order <= commit.age_order:
                self._by_name[name] = commit

    def prune(self) -> None:
        if self._keep and not self._has_all:
            stored = self._output.commits(self._first_attempt, self._rewinds, every=True)
            self._commits = {commit.id: commit for commit in stored} | self._commits
            self._has_all = True
        for commit in catalog.surplus(self.known, self._keep):
            self.raise_if_superseded()  # a newer attempt may be resuming from it
            self._revisions[commit.id] = math.inf
            self._output.remove_checkpoint(commit.id)
            self._commits = {id_: each for id_, each in self._commits.items() if id_ != commit.id}

    def raise_if_superseded(self) -> None:
        if self._output.is_superseded(self._attempt):
            self.superseded = NodestageError(
                f"A newer attempt has taken over {self._output.store.url}, so this one stopped."
            )
            raise self.superseded
