"""What agents answer to `nodestage cache` and `nodestage sweep`."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from nodestage.protocol.codec import Json


class EntryState(str, enum.Enum):
    READY = "ready"
    PARTIAL = "partial"


@dataclass(frozen=True)
class CacheEntry:
    """One version of one dataset in a node's cache."""

    key: str
    source: str
    state: EntryState
    path: str | None  # once it is published
    files: int
    bytes: int
    disk_bytes: int
    in_use: bool
    last_used: float

    @property
    def source_id(self) -> str:
        return self.key.partition("-")[0]


@dataclass(frozen=True)
class Swept:
    dead_runs: list[str]  # those whose files were removed
    evicted: list[CacheEntry]
    undelivered: list[str]  # paths that are kept, since each may be a checkpoint's only copy

    @property
    def freed_bytes(self) -> int:
        return sum(entry.disk_bytes for entry in self.evicted)


@dataclass(frozen=True)
class ListedEntry(CacheEntry):
    pinned: bool


@dataclass(frozen=True)
class CacheListing:
    entries: list[ListedEntry]
    undelivered: list[str]  # as in `Swept`
    kept: list[CacheEntry] = field(default_factory=list)  # checkpoints' copies, and `{node.cache}`


@dataclass(frozen=True)
class VerifiedEntry(CacheEntry):
    """An entry as it is after its check. A damaged one is withdrawn, unless a run is using it."""

    damaged: list[str]  # the files' paths
    # These say how to stage a damaged entry again.
    dataset: str | None = None  # its name in the job that asked, if it is that job's
    share: Json | None = None  # as `entry.json` stores it, if the dataset is partitioned


@dataclass(frozen=True)
class Verification:
    entries: list[VerifiedEntry]


@dataclass(frozen=True)
class Eviction:
    evicted: list[CacheEntry]
    in_use: list[CacheEntry]  # and so not evicted
