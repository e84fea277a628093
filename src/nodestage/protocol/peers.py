"""What agents ask each other while they connect and stage, and what they answer.

Nodes are known by their index in the job. A `key` names a cache entry, and a `fingerprint` a
version of a source's listing.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from nodestage.protocol.codec import Json, encode
from nodestage.protocol.endings import ErrorRecord
from nodestage.protocol.requests import Request

# A unit's number in the manifest and, if it is an archive, where in it the part starts.
PartId = tuple[int, int | None]
ListedFile = tuple[str, int | None, str]  # as the stores' FileInfo


@dataclass(frozen=True)
class ListingDetails:
    """What a listing found beside its files, which every node needs in order to read them."""

    commit: str = ""  # of a repository on the Hub
    file_name: str = ""  # that the server gives to a source of one file, if its URL has none
    is_pattern: bool = False  # a source that might also have been a name
    members: dict[str, int] = field(default_factory=dict)  # each file's place in a list of URLs
    parts: dict[str, list[ListedFile]] = field(default_factory=dict)  # of each joined file
    checksums: dict[str, str] = field(default_factory=dict)  # as published, such as `md5:…`
    dates: dict[str, str] = field(default_factory=dict)  # by which a web server's mirrors agree
    lacks_ranges: bool = False  # a read from an offset has to pass over the bytes before it

    def take_in(self, other: ListingDetails, folder: str) -> None:
        """Add what is known of another listing's files, which lie at or in `folder` here."""
        for own, theirs in ((self.checksums, other.checksums), (self.dates, other.dates)):
            own.update({f"{folder}/{path}".strip("/"): value for path, value in theirs.items()})

    def to_stored(self) -> Json:
        """Return those that are set. Most sources have none."""
        return {name: value for name, value in encode(self).items() if value}


@dataclass(frozen=True)
class Share:
    """One node's part of a partitioned dataset."""

    weights: list[float]  # of all nodes
    ranks: list[int]  # of all nodes
    index: int
    owners_digest: str = ""  # empty unless samples were left on the nodes that had them

    @property
    def weight(self) -> float:
        return self.weights[self.index]

    def to_stored(self) -> Json:
        """Return it as `entry.json` has it. An entry's key is a digest of this, so it is fixed."""
        stored: Json = {"weights": self.weights, "ranks": self.ranks, "index": self.index}
        return stored | {"deal": self.owners_digest} if self.owners_digest else stored

    @classmethod
    def from_stored(cls, stored: Json) -> Share:
        return cls(stored["weights"], stored["ranks"], stored["index"], stored.get("deal", ""))


# Replies


@dataclass(frozen=True)
class NotYet:
    """The work goes on. Ask again."""

    kind: Literal["not yet"] = "not yet"


@dataclass(frozen=True)
class PeerError:
    """The work failed, with an error that the asker should raise as its own."""

    error: ErrorRecord
    kind: Literal["error"] = "error"


@dataclass(frozen=True)
class PeerRefusal:
    """This node will not serve the dataset. Go on without it."""

    why: str
    kind: Literal["refusal"] = "refusal"


@dataclass(frozen=True)
class StagingPlan:
    """What the nodes agree on before staging: the version, and who has it or reads it."""

    fingerprint: str
    listed_at: float
    seeds: list[int] = field(default_factory=list)  # they hold their copy already
    readers: list[int] = field(default_factory=list)  # they read the source
    absent: list[int] = field(default_factory=list)  # they did not answer
    weights: list[float] = field(default_factory=list)  # each node's share, if it is partitioned
    owners: str = ""  # from `repartition`, unless the nodes hold their shares already
    owners_digest: str = ""  # as in `Share`
    last_seen_at: float | None = None  # set for a job's version that the source has left behind
    read_early: int = 0  # how many units, from the first on, the first node read as it listed
    streams: bool = False  # the files are brought in while the ranks run
    rooms: list[int] = field(default_factory=list)  # each node's bytes, if a stream does not fit
    kind: Literal["plan"] = "plan"

    def share(self, ranks: list[int], node: int) -> Share | None:
        return Share(self.weights, ranks, node, self.owners_digest) if self.weights else None


@dataclass(frozen=True)
class Holdings:
    """What one node has of a dataset, and what it could do to get it."""

    has_version: bool
    share: Share | None  # of its copy of that version
    has_any_version: bool
    # The key's fingerprint of its newest share that was made for this index and these ranks.
    earlier_share: str | None
    sees_source: bool
    available_bytes: float
    kind: Literal["holdings"] = "holdings"


@dataclass(frozen=True)
class Sample:
    """A file for each node to try, since a path may be another folder on another node."""

    file: ListedFile
    details: ListingDetails


@dataclass(frozen=True)
class PartsHead:
    """The bytes of the parts' ranges follow as the body."""

    lines: list[str]  # of the ledger
    executables: list[str]  # among those files


@dataclass(frozen=True)
class ManifestHead:
    """The manifest itself follows as the body."""

    size_bytes: int
    crc32: int


@dataclass(frozen=True)
class PartOffer:
    """The parts that a node has newly finished, and whether more are to be expected."""

    ids: list[PartId]
    complete: bool
    progress_marker: int
    preparing: bool  # it is busy with work that shows no progress
    kind: Literal["offer"] = "offer"


@dataclass(frozen=True)
class ChunkHead:
    """The chunk itself follows as the body."""

    crc32: int
    kind: Literal["chunk"] = "chunk"


# Requests


@dataclass(frozen=True)
class GetIndex(Request[int], name="index"):
    """Ask which of the job's nodes this is."""


@dataclass(frozen=True)
class GetPlan(Request[StagingPlan | NotYet | PeerError], name="plan"):
    """Ask the first node, which lists the source once for all."""

    dataset: str
    outdated: float | None  # the `listed_at` of a plan whose source has changed since


@dataclass(frozen=True)
class GetHoldings(Request[Holdings | NotYet | PeerError], name="holdings"):
    dataset: str
    fingerprint: str
    sample: Sample | None


@dataclass(frozen=True)
class HasAnyCopy(Request[bool], name="any copy"):
    """Ask whether a node has, or has begun, a copy of any version."""

    dataset: str


@dataclass(frozen=True)
class GetManifest(Request[ManifestHead | None], name="manifest"):
    dataset: str
    fingerprint: str


@dataclass(frozen=True)
class GetOffer(Request[PartOffer | PeerRefusal], name="offer"):
    dataset: str
    key: str
    known: int  # how many parts the asker has been offered so far
    wait: bool  # a moment, if there is no new one


@dataclass(frozen=True)
class GetParts(Request[PartsHead | None], name="parts"):
    dataset: str
    key: str
    wanted: list[tuple[PartId, list[int] | None]]  # each with the ranges to send, or None for all


@dataclass(frozen=True)
class GetChunk(Request[ChunkHead | NotYet | PeerRefusal], name="chunk"):
    """Ask the relay for some of the archives' own bytes."""

    dataset: str
    fingerprint: str
    number: int
    asker: int


StagingRequest = GetPlan | GetHoldings | HasAnyCopy | GetManifest | GetOffer | GetParts | GetChunk
