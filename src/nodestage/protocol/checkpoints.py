"""What the nodes say about checkpoints, from a file in `{checkpoints}` to a commit in `output`."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from nodestage.protocol.codec import EncodedOnce

# What must stay the same for a checkpoint to be resumed from. The job's program chooses the keys,
# which are the words that an error uses for them, such as "model" or "training split".
Identity = dict[str, Any]
# What changes when a file is written or replaced: its size, its time in nanoseconds and its inode.
Stamp = tuple[int, int, int]


class Trust(str, enum.Enum):
    """How well it is known that a checkpoint is whole."""

    WHOLE = "whole"  # there is evidence. Only such a checkpoint lets older ones be pruned
    PROVISIONAL = "provisional"  # its files have only stopped changing
    REJECTED = "rejected"  # it was provisional, and the script failed to resume from it


class Priority(enum.IntEnum):
    """Which checkpoints are resumed from: the newest of the highest priority."""

    NEVER = 0
    TEXT = 1  # a small script may keep its state in any text file
    EXTRA = 2  # the best so far, or something written only once, such as an exported model
    REGULAR = 3


@dataclass(frozen=True)
class Shape:
    """What one save wrote, with the numbers in its paths left out, to compare it with the next."""

    slots: dict[str, tuple[int, int]]  # for each such path, how many files and how many bytes
    writers: int  # nodes
    gang: tuple[int, int] | None = None  # the job's nodes and ranks


@dataclass(frozen=True)
class Pointer:
    """A link, or a small file such as `latest` that names a checkpoint."""

    text: str  # the link's target, or the file's content
    is_link: bool = False


@dataclass(frozen=True)
class Writer:
    """The ranks of the one node that wrote a file, and how many the job had."""

    first_rank: int
    end_rank: int
    world: int


@dataclass(frozen=True)
class CommitFile:
    path: str  # within `{checkpoints}`
    size: int
    crc32: int
    writer: Writer | None = None  # of a shard, under `checkpoint_restore: own`


@dataclass(frozen=True)
class Commit(EncodedOnce):
    """The record that makes uploaded files a checkpoint. It is stored in `output`.

    Format 1 ends with `identity`.
    """

    id: str
    name: str  # what `{resume}` names
    files: list[CommitFile]
    nodes: list[str]  # those that wrote some of it
    written_ns: int
    identity: Identity
    names: list[str] = field(default_factory=list)  # the files or folders that make it up
    trust: Trust = Trust.WHOLE
    priority: Priority = Priority.REGULAR
    shape: Shape | None = None
    pointers: dict[str, Pointer] = field(default_factory=dict)  # by path
    needs: list[str] = field(default_factory=list)  # other checkpoints that it names
    revision: int = 0  # rises when the record is written again, with more files or more trust
    rejected_for: str = ""  # the signature of the failure that had it rejected, now or once
    # These two let a resume read a few records and not all. See `output/catalog.py`.
    related: list[str] | None = None  # the ids of the commits that a resume may need
    deleted: list[str] = field(default_factory=list)  # names that the script has since deleted

    @property
    def label(self) -> str:
        """What people know it by. For a checkpoint within a folder, that is more than `name`."""
        return self.name if self.name in self.names else min(self.names)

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
class Restore:
    """What `{checkpoints}` is to hold when the ranks start."""

    commit: Commit  # the one to resume from
    beside: list[Commit] = field(default_factory=list)  # each cut down to the names that are wanted

    @property
    def ids(self) -> list[str]:
        return [commit.id for commit in (self.commit, *self.beside)]


@dataclass(frozen=True)
class RestoreFigures:
    """Where the bytes of one node's restored checkpoints came from."""

    bytes: int
    local_bytes: int
    peer_bytes: int
    origin_bytes: int
    seconds: float


@dataclass(frozen=True)
class FileChange:
    """A file under `{checkpoints}` was written, closed or deleted."""

    path: str
    stamp: Stamp | None  # None once it is deleted
    is_open: bool = False  # for writing
    anew: bool = False  # this is a new write, and not more of the last one
    pointer: Pointer | None = None  # if it may be one


@dataclass(frozen=True)
class Scan:
    """The changes that one look at the folder found. A node sends it until it is heard."""

    number: int
    changes: list[FileChange]
    continued: bool = False  # they are too many for one message, and the next has more
    look: int = 0  # the last that was asked for before it began, unless a rank may have crashed
    signalled: bool = False  # the ranks have had SIGTERM
    last: bool = False  # the ranks have ended


class SnapshotStatus(str, enum.Enum):
    STALE = "stale"  # a file changed before it was copied
    TAKEN = "taken"
    NOTED = "noted"  # its note is on the disk too, so it can be delivered without a coordinator
    UPLOADED = "uploaded"


@dataclass(frozen=True)
class Snapshot:
    """A node's private copy of its files of one checkpoint."""

    status: SnapshotStatus
    # These are listed only while it is TAKEN.
    files: list[CommitFile] = field(default_factory=list)
    mentions: list[str] = field(default_factory=list)  # words in them that may name checkpoints
    lacks_replicas: bool = False  # of other nodes' files, which it is to hold

    @property
    def is_noted(self) -> bool:
        return self.status in (SnapshotStatus.NOTED, SnapshotStatus.UPLOADED)


@dataclass(frozen=True)
class SnapshotPlan:
    """What one node is to copy."""

    # By its path in the checkpoint, where each file lies now and its stamp, or None if restored.
    files: dict[str, tuple[str, Stamp | None]]
    extras: list[str] = field(default_factory=list)  # configs and the like, in whatever state
    series: list[str] = field(default_factory=list)  # the names to look for in the files


@dataclass(frozen=True)
class UndeliveredNote:
    """What it takes to deliver a snapshot after its attempt is over. It is stored beside it."""

    commit: Commit
    own: list[str]  # the files that this node uploads
    keep: int | None  # `train.keep_checkpoints`
    claim: tuple[int, float] | None = None  # the attempt and its `started_at`; not in format 1


@dataclass(frozen=True)
class CheckpointOrder:
    """Tells a node to hold a snapshot, and whether to upload it now."""

    key: str  # the commit's id, with its revision if that is not the first
    plan: SnapshotPlan | None = None  # sent until the node has taken the snapshot
    note: UndeliveredNote | None = None  # then this, until the node has written it
    upload: bool = False
    replicas: dict[str, list[CommitFile]] = field(default_factory=dict)  # by node; with the note
    verify: bool = False  # it has lain on the disk for long, so check it before the upload


class FileAction(str, enum.Enum):
    REMOVE = "remove"  # an old checkpoint, from the node's disk
    SET_APART = "set_apart"  # a log that another node wrote first under the same path
    KEEP = "keep"  # a final file, in `output/files`


@dataclass(frozen=True)
class FileOrder:
    number: int
    action: FileAction
    path: str


@dataclass(frozen=True)
class FolderOrder:
    """All that the coordinator wants of one node's `{checkpoints}` just now."""

    heard_scan: int = 0
    look: int = 0  # rises when the coordinator needs a scan that begins after now
    checkpoints: list[CheckpointOrder] = field(default_factory=list)
    files: list[FileOrder] = field(default_factory=list)  # each is sent until it is heard
    more_files: bool = False  # there are too many for one message
    no_more_files: bool = False  # the ranks have ended, and no file order follows these
    completed: bool = False  # they have also finished the job
    kept: list[str] | None = None  # the ids of the commits that a restart would restore


@dataclass(frozen=True)
class UploadError:
    """Why a snapshot, an upload or a commit keeps failing."""

    message: str
    transient: bool


@dataclass(frozen=True)
class FolderState:
    """All that the coordinator needs to know of one node's `{checkpoints}`."""

    scans: list[Scan] = field(default_factory=list)
    snapshots: dict[str, Snapshot] = field(default_factory=dict)  # by key
    upload_error: UploadError | None = None
    heard_file_order: int = 0
    needs_room: bool = False
