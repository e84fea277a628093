"""What agents answer to `nodestage cache` and `nodestage sweep`."""

from __future__ import annotations

import enum
from dataclasses import dataclass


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
