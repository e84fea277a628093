"""A job's durable folder.

checkpoints/ATTEMPT-NUMBER/NAME   a checkpoint's plain files
checkpoints/ATTEMPT-NUMBER.json   its commit record, written last and removed first
records/ATTEMPT.claim.json        created exclusively: the right to write here
records/ATTEMPT.alive.json        rewritten while the attempt lives
records/ATTEMPT.result.json       how it ended
logs/ATTEMPT/rank-N.log
metrics.jsonl
earlier/before-ATTEMPT/           what a fresh start set aside
"""

from __future__ import annotations

import dataclasses
import functools
import json
import re
import zlib
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nodestage.errors import NodestageError, NotFound
from nodestage.protocol.codec import Json, require_version
from nodestage.protocol.job import Location
from nodestage.stores import WritableStore, open_store
from nodestage.stores.base import CHUNK_BYTES, retrying
from nodestage.stores.local import SCRAP
from nodestage.system.parallel import within

T = TypeVar("T")

FORMAT = 1
METRICS = "metrics.jsonl"
# A small read or write that takes longer than this is not slow, but stuck.
ANSWER_S = 45.0
_SLOWEST_BYTES_PER_S = 250_000
_REMOVAL_S = 300.0
_CHECKPOINT = re.compile(r"((\d{4,})-\d{6,})(\.json)?")
_LOG = re.compile(r".*\.(log|csv|jsonl)|(.*[/_-])?log\.txt|.*\.tfevents\..*")
_CLAIM = re.compile(r"(\d{4,})\.claim\.json")


@dataclass(frozen=True)
class Commit:
    id: str
    name: str
    files: list[Json]  # path (starting with the name), size, crc32
    nodes: list[str]  # those that wrote a part of it
    written_ns: int
    identity: Json  # what must stay the same for it to be resumed from

    @property
    def attempt(self) -> int:
        return int(self.id.partition("-")[0])

    @property
    def age_order(self) -> tuple[int, int, str]:
        return self.attempt, self.written_ns, self.id

    @property
    def is_only_logs(self) -> bool:
        """Scripts keep those beside their checkpoints, and write to them last."""
        return all(_LOG.fullmatch(file["path"]) for file in self.files)


class Damaged(NodestageError):
    """A record cannot be read."""


def checkpoint_id(attempt: int, number: int) -> str:
    return f"{attempt:04d}-{number:06d}"


def checkpoint_path(commit_id: str, path: str) -> str:
    return f"checkpoints/{commit_id}/{path}"


def upload_limit_s(size_bytes: int) -> float:
    """A store does not say how far an upload has come. One that takes longer is taken for stuck."""
    return 60 + size_bytes / _SLOWEST_BYTES_PER_S


def crc32_of(path: Path) -> int:
    crc32 = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            crc32 = zlib.crc32(chunk, crc32)
    return crc32


class Output:
    """Each call tries a few times before it raises a transient error."""

    def __init__(self, location: Location) -> None:
        store = open_store(location)
        if not isinstance(store, WritableStore):
            raise NodestageError(f"{store.url} cannot be written to. Choose another `output`.")
        self.store = store
        self.damaged: list[Damaged] = []  # commit records that were passed over

    def ask(self, small_call: Callable[[], T]) -> T:
        return within(ANSWER_S, lambda: retrying(small_call), self.store.url)

    def _read(self, path: str) -> Json | None:
        try:
            record: Json = json.loads(self.ask(lambda: self.store.get(path)))
        except NotFound:
            return None
        except ValueError:
            raise self._damaged(path) from None
        if not isinstance(record, dict) or "version" not in record:
            raise self._damaged(path)
        require_version(record.pop("version"), FORMAT, self.store.url_of(path))
        return record

    def _damaged(self, path: str) -> Damaged:
        return Damaged(f"{self.store.url_of(path)} is damaged. Remove it to go on without it.")

    def names(self, folder: str) -> list[str]:
        return self.ask(lambda: self.store.names(folder))

    def attempts(self) -> list[int]:
        return sorted(int(m[1]) for m in map(_CLAIM.fullmatch, self.names("records")) if m)

    def next_attempt(self) -> int:
        """Counts checkpoints too, so that a copied `checkpoints/` is never written over."""
        return max([0, *self.attempts(), *(attempt for attempt, _ in self._checkpoints())]) + 1

    def record(self, attempt: int, kind: str) -> Json | None:
        return self._read(f"records/{attempt:04d}.{kind}.json")

    def write_record(self, attempt: int, kind: str, record: Json) -> None:
        self.ask(lambda: self.store.put(f"records/{attempt:04d}.{kind}.json", _encode(record)))

    def create_claim(self, attempt: int, claim: Json) -> bool:
        path = f"records/{attempt:04d}.claim.json"
        # A create whose answer was lost is refused the second time, though it was ours.
        created = self.ask(lambda: self.store.create(path, _encode(claim)))
        # Some S3 servers take the condition, and ignore it.
        if created and self.ask(lambda: self.store.create(path, _encode(claim))):
            self.store.exclusive = False
        return created or self._read(path) == claim

    def _checkpoints(self) -> list[tuple[int, str]]:
        matches = map(_CHECKPOINT.fullmatch, self.names("checkpoints"))
        return [(int(match[2]), match[0]) for match in matches if match]

    def commits(self, since_attempt: int) -> list[Commit]:
        """Oldest first."""
        paths = [
            f"checkpoints/{name}"
            for attempt, name in self._checkpoints()
            if attempt >= since_attempt and name.endswith(".json")
        ]
        self.damaged = []
        with ThreadPoolExecutor(self.store.readers) as pool:
            commits = list(filter(None, pool.map(self._read_commit, paths)))
        if self.damaged and not commits:
            raise self.damaged[0]
        return sorted(commits, key=lambda commit: commit.age_order)

    def _read_commit(self, path: str) -> Commit | None:
        try:
            if (record := self._read(path)) is None:
                return None
            commit = Commit(**record)
            complete = all(file.keys() >= {"path", "size", "crc32"} for file in commit.files)
            if complete and path == f"checkpoints/{commit.id}.json":
                return commit
        except (Damaged, TypeError):
            pass
        self.damaged.append(self._damaged(path))
        return None

    def commit(self, commit: Commit, place: str = "") -> None:
        content = _encode(dataclasses.asdict(commit))
        self.ask(lambda: self.store.put(f"{place}checkpoints/{commit.id}.json", content))

    def is_superseded(self, attempt: int) -> bool:
        return max(self.attempts(), default=0) > attempt

    def remove_checkpoint(self, commit_id: str) -> None:
        folder = f"checkpoints/{commit_id}"
        self.ask(lambda: self.store.remove(f"{folder}.json"))
        within(_REMOVAL_S, lambda: retrying(lambda: self.store.remove(folder)), self.store.url)

    def remove_scraps(self, folder: str, spared: Collection[str] = ()) -> None:
        """Remove what a writer that was killed had written aside."""
        for name in filter(SCRAP.fullmatch, self.names(folder) if self.store.is_local else ()):
            if (path := f"{folder}/{name}") not in spared:
                self.ask(functools.partial(self.store.remove, path))

    def remove_uncommitted(self) -> None:
        """Remove the uploads that ended attempts never finished."""
        found = self._checkpoints()
        names, claimed = {name for _, name in found}, set(self.attempts())
        for attempt, name in found:
            if attempt in claimed and not name.endswith(".json") and f"{name}.json" not in names:
                self.remove_checkpoint(name)

    def set_aside(self, before_attempt: int) -> None:
        """Move what earlier attempts made out of the way. Safe to repeat."""
        paths = [f"checkpoints/{n}" for a, n in self._checkpoints() if a < before_attempt]
        logs = self.names("logs")
        paths += [f"logs/{n}" for n in logs if n.isdigit() and int(n) < before_attempt]
        place = f"earlier/before-{before_attempt:04d}"
        # Metrics carry no attempt, so they go first. A cut-off node may bring the rest at any time.
        if paths and METRICS not in self.names(place):
            paths.insert(0, METRICS)
        for path in paths:
            retrying(functools.partial(self.store.move, path, f"{place}/{path}"))

    def url_of(self, commit: Commit) -> str:
        return self.store.url_of(checkpoint_path(commit.id, commit.name))


def _encode(record: Json) -> bytes:
    return json.dumps({"version": FORMAT, **record}, indent=1).encode()
