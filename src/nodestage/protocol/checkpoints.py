"""What the nodes say about checkpoints, from a name in `{checkpoints}` to a commit in `output`."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

# What must stay the same for a checkpoint to be resumed from. The job's program chooses the keys,
# which are the words that an error uses for them, such as "model" or "training split".
Identity = dict[str, Any]


@dataclass(frozen=True)
class CommitFile:
    path: str  # starts with the checkpoint's name
    size: int
    crc32: int


@dataclass(frozen=True)
class Commit:
    """The record that makes uploaded files a checkpoint. It is stored in `output`."""

    id: str
    name: str
    files: list[CommitFile]
    nodes: list[str]  # those that wrote some of it
    written_ns: int
    identity: Identity

    @property
    def attempt(self) -> int:
        return int(self.id.partition("-")[0])

    @property
    def age_order(self) -> tuple[int, int, str]:
        return self.attempt, self.written_ns, self.id

    @property
    def size_bytes(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Candidate:
    """A file or folder directly under `{checkpoints}`, as one node last saw it."""

    signature: str  # changes whenever one of its files does
    files: int
    written_ns: int
    still_s: float | None  # for how long it has been unchanged and closed; None while it is open
    unchanged_s: float = 0.0  # the same, open or not


class SnapshotStatus(str, enum.Enum):
    STALE = "stale"  # the candidate changed before it was copied
    TAKEN = "taken"
    NOTED = "noted"  # its note is on the disk too, so it can be delivered without a coordinator
    UPLOADED = "uploaded"


@dataclass(frozen=True)
class SnapshotFile(CommitFile):
    restored: bool  # the script has not touched it since it came from `output`


@dataclass(frozen=True)
class Snapshot:
    """A node's private copy of its files of one checkpoint."""

    status: SnapshotStatus
    files: list[SnapshotFile] = field(default_factory=list)  # listed only while it is TAKEN

    @property
    def is_noted(self) -> bool:
        return self.status in (SnapshotStatus.NOTED, SnapshotStatus.UPLOADED)


@dataclass(frozen=True)
class UndeliveredNote:
    """What it takes to deliver a snapshot after its attempt is over. It is stored beside it."""

    commit: Commit
    own: list[str]  # the files that this node uploads
    keep: int | None  # `train.keep_checkpoints`


@dataclass(frozen=True)
class CheckpointOrder:
    """Tells a node to hold a snapshot of a candidate, and whether to upload it now."""

    id: str
    name: str
    signature: str
    upload: bool = False
    note: UndeliveredNote | None = None  # sent until the node has written it


@dataclass(frozen=True)
class UploadError:
    """Why a snapshot, an upload or a commit keeps failing."""

    message: str
    transient: bool
