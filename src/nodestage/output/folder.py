"""Reading and writing `output`, a job's durable folder, for the nodes and the flow alike.

checkpoints/ATTEMPT-NUMBER/NAME   a checkpoint's plain files
checkpoints/ATTEMPT-NUMBER.json   its commit record, written last and removed first
files/PATH                        the script's logs, configs, results and final files
records/ATTEMPT.claim.json        created exclusively: the right to write here
records/ATTEMPT.alive.json        rewritten while the attempt lives
records/ATTEMPT.result.json       how it ended
logs/ATTEMPT/rank-N.log
metrics.jsonl
earlier/before-ATTEMPT/           what a fresh start set aside
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeVar, cast

from nodestage.errors import NodestageError, NotFound
from nodestage.output import catalog
from nodestage.output.records import Claim, HeartbeatRecord, Rewind
from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.checkpoints import Commit
from nodestage.protocol.codec import decode, encode, require_version
from nodestage.protocol.job import Location
from nodestage.protocol.timing import Timing
from nodestage.stores import FileInfo, WritableStore, open_store, segments
from nodestage.stores.local import SCRAP
from nodestage.stores.retries import retrying
from nodestage.system.parallel import in_parallel, within

T = TypeVar("T")

FORMAT = 1
COMMIT_FORMAT = 2
METRICS = "metrics.jsonl"
FILES = "files"
_LAST_RECORDS = 8  # the commit records that a resume reads first
# An upload gets `upload_s`, and as long again for each so many bytes: 250 kB/s by default.
_BYTES_PER_UPLOAD_LIMIT = 15_000_000
_CHECKPOINT = re.compile(r"((\d{4,})-\d{6,})(\.json)?")
_CLAIM = re.compile(r"(\d{4,})\.claim\.json")
_RANK_LOG = re.compile(r"rank-(\d+)\.log")
_DEFAULT_TIMING = Timing()


class Damaged(NodestageError):
    """A record cannot be read."""


def checkpoint_id(attempt: int, number: int) -> str:
    return f"{attempt:04d}-{number:06d}"


def snapshot_key(commit_id: str, revision: int, deferrals: int) -> str:
    """Return the name of a snapshot on a node. It begins with its commit's id."""
    return f"{commit_id}.{revision}.{deferrals}" if revision or deferrals else commit_id


def checkpoint_path(commit_id: str, path: str) -> str:
    return f"checkpoints/{commit_id}/{path}"


def logs_path(attempt: int) -> str:
    return f"logs/{attempt:04d}"


def rank_log_name(rank: int) -> str:
    return f"rank-{rank}.log"


def earlier_path(first_attempt: int) -> str:
    """Return the folder to which the fresh start at this attempt moved all before it."""
    return f"earlier/before-{first_attempt:04d}"


def _record_path(attempt: int, kind: str) -> str:
    return f"records/{attempt:04d}.{kind}.json"


class Output:
    """One job's `output`. Each call tries a few times before it raises a transient error."""

    def __init__(self, location: Location, timing: Timing = _DEFAULT_TIMING) -> None:
        store = open_store(location, timing)
        if not isinstance(store, WritableStore):
            raise NodestageError(f"{store.url} cannot be written to. Choose another `output`.")
        self.store = store
        self.timing = timing
        self.damaged: list[Damaged] = []  # commit records that were passed over

    def ask(self, small_call: Callable[[], T]) -> T:
        """Make a small call to the store, with retries and under a time limit."""
        return within(self.timing.call_s, lambda: retrying(small_call), self.store.url)

    def transfer_limit_s(self, size_bytes: int) -> float:
        """Return when a transfer counts as stuck. A store does not say how far one has come."""
        return self.timing.upload_s * (1 + size_bytes / _BYTES_PER_UPLOAD_LIMIT)

    def names(self, folder: str) -> list[str]:
        return self.ask(lambda: self.store.names(folder))

    def _numbers(self, folder: str, pattern: re.Pattern[str]) -> list[int]:
        return sorted(
            int(found[1]) for found in map(pattern.fullmatch, self.names(folder)) if found
        )

    def _read(self, kind: type[T], path: str) -> T | None:
        try:
            record = json.loads(self.ask(lambda: self.store.get(path)))
            if not isinstance(record, dict) or "version" not in record:
                raise self._damaged(path)
            if kind is Commit and record["version"] == FORMAT:
                return cast(T, catalog.upgraded(decode(Commit, record)))
            known = COMMIT_FORMAT if kind is Commit else FORMAT
            require_version(record["version"], known, self.store.url_of(path))
            return decode(kind, record)
        except NotFound:
            return None
        except ValueError:
            raise self._damaged(path) from None

    def _damaged(self, path: str) -> Damaged:
        return Damaged(f"{self.store.url_of(path)} is damaged. Remove it to go on without it.")

    def _write(self, path: str, record: object) -> None:
        self.ask(lambda: self.store.put(path, _dump(record)))

    def upload(self, path: str, content: Path) -> None:
        limit_s = self.transfer_limit_s(content.stat().st_size)
        within(limit_s, lambda: retrying(lambda: self.store.put(path, content)), self.store.url)

    # Attempts

    def attempts(self) -> list[int]:
        return self._numbers("records", _CLAIM)

    def next_attempt(self) -> int:
        """Return the first free number. Checkpoints count too, as they may have been copied in."""
        return max([0, *self.attempts(), *(attempt for attempt, _ in self._checkpoints())]) + 1

    def is_superseded(self, attempt: int) -> bool:
        return max(self.attempts(), default=0) > attempt

    def claim(self, attempt: int) -> Claim | None:
        return self._read(Claim, _record_path(attempt, "claim"))

    def last_claim(self) -> Claim | None:
        last = max(self.attempts(), default=None)
        return self.claim(last) if last else None

    def heartbeat(self, attempt: int) -> HeartbeatRecord | None:
        return self._read(HeartbeatRecord, _record_path(attempt, "alive"))

    def result(self, attempt: int) -> AttemptResult | None:
        return self._read(AttemptResult, _record_path(attempt, "result"))

    def create_claim(self, attempt: int, claim: Claim) -> bool:
        """Store the claim unless the attempt has another, and return whether it is this one."""
        record = encode(claim)
        for key in ("rewinds", "acceptance", "setup"):
            if not record[key]:
                del record[key]
        path, content = _record_path(attempt, "claim"), _dump(record)
        created = self.ask(lambda: self.store.create(path, content))
        # Some S3 servers take the condition, and ignore it.
        if created and self.ask(lambda: self.store.create(path, content)):
            self.store.exclusive = False
        # A create whose answer was lost is refused the second time, though it was ours.
        return created or self.claim(attempt) == claim

    def write_heartbeat(self, attempt: int, heartbeat: HeartbeatRecord) -> None:
        self._write(_record_path(attempt, "alive"), heartbeat)

    def write_result(self, attempt: int, result: AttemptResult) -> None:
        record = encode(result)
        for key in ("signature", "setup", "save_s"):
            if not record[key]:
                del record[key]
        if result.error:
            del record["error"]["signature"]  # `signature` has it, if a later run needs it
        self._write(_record_path(attempt, "result"), record)

    # Checkpoints

    def _checkpoints(self) -> list[tuple[int, str]]:
        matches = map(_CHECKPOINT.fullmatch, self.names("checkpoints"))
        return [(int(match[2]), match[0]) for match in matches if match]

    def commits(
        self, since_attempt: int, rewinds: Sequence[Rewind] = (), *, every: bool = False
    ) -> list[Commit]:
        """Return the sound commit records that a resume needs, or `every` one, oldest first.

        Those that `rewinds` abandoned are left out. Raises if all are damaged.
        """
        earlier = self._commit_ids(since_attempt)
        last, earlier = earlier[-_LAST_RECORDS:], earlier[:-_LAST_RECORDS]
        self.damaged = []
        commits = self._read_commits(last)
        # What a record from before a rewind lists is no guide to what a resume needs now.
        guides = [c for c in commits if not rewinds or c.attempt >= rewinds[-1].attempt]
        if not every and any(commit.related is not None for commit in guides):
            wanted = {id_ for commit in guides for id_ in commit.related or ()}
            earlier = [id_ for id_ in earlier if id_ in wanted]
        commits += self._read_commits(earlier)
        if self.damaged and not commits:
            raise self.damaged[0]
        return sorted(catalog.after_rewinds(commits, rewinds), key=lambda commit: commit.age_order)

    def current_commits(self) -> list[Commit]:
        """Return the commits that the next plain run would choose from."""
        claim = self.last_claim()
        return self.commits(claim.first_attempt, claim.rewinds) if claim else self.commits(1)

    def last_commits(self, since_attempt: int, count: int) -> tuple[list[Commit], int]:
        """Return the sound ones of the last so many records, and how many come before those."""
        ids = self._commit_ids(since_attempt)
        commits = self._read_commits(ids[-count:])
        return sorted(commits, key=lambda commit: commit.age_order), len(ids[:-count])

    def _commit_ids(self, since_attempt: int) -> list[str]:
        found = [(attempt, len(name), name) for attempt, name in self._checkpoints()]
        names = (name for attempt, _, name in sorted(found) if attempt >= since_attempt)
        return [name.removesuffix(".json") for name in names if name.endswith(".json")]

    def _read_commits(self, ids: list[str]) -> list[Commit]:
        at_once = min(self.store.concurrency.most, 32)
        return list(filter(None, in_parallel(self.read_commit, ids, at_once)))

    def read_commit(self, commit_id: str, prefix: str = "") -> Commit | None:
        """Return a commit record, or None if it is absent or damaged."""
        path = f"{prefix}checkpoints/{commit_id}.json"
        try:
            commit = self._read(Commit, path)
            if commit and (commit.id != commit_id or not commit.names):
                raise self._damaged(path)
        except Damaged as damage:
            self.damaged.append(damage)
            return None
        return commit

    def url_of(self, commit: Commit) -> str:
        return self.store.url_of(checkpoint_path(commit.id, commit.name))

    def commit(self, commit: Commit, prefix: str = "") -> None:
        """Write the record, and before it the pointers, by which a framework finds the files."""
        for path, pointer in commit.pointers.items():
            if not pointer.is_link:
                remote = prefix + checkpoint_path(commit.id, path)
                self.ask(functools.partial(self.store.put, remote, pointer.text.encode()))
        self._write(f"{prefix}checkpoints/{commit.id}.json", commit)

    def remove_checkpoint(self, commit_id: str) -> None:
        folder = f"checkpoints/{commit_id}"
        self.ask(lambda: self.store.remove(f"{folder}.json"))
        remove = functools.partial(self.store.remove, folder)
        within(self.timing.stuck_s, lambda: retrying(remove), self.store.url)

    # Logs and results

    def files(self) -> list[FileInfo]:
        """Return what `files` holds, with paths from there."""
        found = within(
            self.timing.stuck_s,
            lambda: retrying(lambda: self.store.files_in(FILES)),
            self.store.url,
        )
        return [file for file in found if not SCRAP.fullmatch(file.path.rpartition("/")[2])]

    def rank_logs(self, attempt: int) -> dict[int, segments.StoredFile]:
        files = within(
            self.timing.call_s,
            lambda: segments.files_in(self.store, logs_path(attempt)),
            self.store.url,
        )
        found = filter(None, map(_RANK_LOG.fullmatch, files))
        return {int(name[1]): files[name[0]] for name in found}

    # Tidying

    def remove_scraps(self, folder: str, spared: Collection[str] = ()) -> None:
        """Remove the temporary files of a writer that was killed."""
        for name in filter(SCRAP.fullmatch, self.names(folder) if self.store.is_local else ()):
            if (path := f"{folder}/{name}") not in spared:
                self.ask(functools.partial(self.store.remove, path))

    def remove_uncommitted(self, spared: Collection[str] = ()) -> None:
        """Remove the uploads that ended attempts never finished."""
        found = self._checkpoints()
        names, claimed = {name for _, name in found}, set(self.attempts())
        for attempt, name in found:
            is_unfinished = not name.endswith(".json") and f"{name}.json" not in names
            if attempt in claimed and is_unfinished and name not in spared:
                self.remove_checkpoint(name)

    def set_aside(self, before_attempt: int) -> None:
        """Move what earlier attempts made out of the way. Safe to repeat."""
        paths = [f"checkpoints/{n}" for a, n in self._checkpoints() if a < before_attempt]
        logs = self.names("logs")
        paths += [f"logs/{n}" for n in logs if n.isdigit() and int(n) < before_attempt]
        place = earlier_path(before_attempt)
        # These carry no attempt, so they go first. A cut-off node may bring the rest at any time.
        has_run_since = any(n.isdigit() and int(n) >= before_attempt for n in logs)
        if paths and not has_run_since and not {"checkpoints", "logs"} & set(self.names(place)):
            paths[:0] = [METRICS, FILES]
        for path in paths:
            retrying(functools.partial(self.store.move, path, f"{place}/{path}"))


def _dump(record: object) -> bytes:
    version = COMMIT_FORMAT if isinstance(record, Commit) else FORMAT
    fields = encode(record)
    if isinstance(record, Commit):
        files = [{k: v for k, v in file.items() if v is not None} for file in fields["files"]]
        fields = fields | {"files": files}
    return json.dumps({"version": version, **fields}, indent=1).encode()
