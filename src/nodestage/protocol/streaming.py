"""What ranks and peers ask an agent of a streamed dataset. A file is known by its place in the
listing, which is sorted by the bytes of the paths.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from nodestage.protocol.endings import ErrorRecord
from nodestage.protocol.peers import NotYet, PeerRefusal
from nodestage.protocol.requests import Request

# In a stream's folder, which lies with the run's files.
SOCKET = "socket"
NAMES = "names"  # the paths, each ended by a zero byte
SIZES = "sizes"  # in bytes, as 64-bit numbers
FILES = "data"  # a link to each file that has been asked for, and is still here
NOTES = "notes"  # what ranks derive from a file, under its number. It goes when the file does.


@dataclass(frozen=True)
class Placement:
    """What a rank is told of a dataset that is streamed or partitioned."""

    stream: str | None = None  # its folder, unless the dataset was whole when the ranks started
    window_bytes: int | None = None  # the smallest node's, unless the dataset fits on all
    everywhere: list[str] | None = None  # the patterns, if it is partitioned


@dataclass(frozen=True)
class Hold:
    """A reader's message to its agent. The files that it holds are not evicted."""

    files: list[int] = field(default_factory=list)  # to hold, and to wait for
    release: list[int] = field(default_factory=list)
    upcoming: list[int] = field(default_factory=list)  # after those that it has named before
    by_all_nodes: bool = False  # they all ask for `files`, so only one should read the source
    whole: bool = False  # wait until the dataset is published


@dataclass(frozen=True)
class Held:
    ready: bool  # if not, the reader asks again
    published: str | None = None  # the whole copy's folder, once there is one
    error: ErrorRecord | None = None


@dataclass(frozen=True)
class RangesHead:
    """The ranges' bytes follow as the body."""

    checksums: list[int]  # CRC-32s
    executables: list[int]  # among the files
    kind: Literal["ranges"] = "ranges"


@dataclass(frozen=True)
class Fetching:
    """The node is getting the files. Ask again."""

    received_bytes: int  # its own, or two nodes that wait for each other would seem to advance
    kind: Literal["fetching"] = "fetching"


@dataclass(frozen=True)
class GetRanges(Request[RangesHead | Fetching | NotYet | PeerRefusal], name="ranges"):
    """Ask a node for some of its files, which it first reads from the source if need be."""

    dataset: str
    fingerprint: str
    ranges: list[tuple[int, int]]  # each is a file's number, and that of a range within it
