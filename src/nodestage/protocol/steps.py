"""Every step that a flow can ask of an agent. Each class names the type of its reply."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar, get_args

from nodestage.protocol.attempt import (
    AlreadyFinished,
    AttemptResult,
    NodeResult,
    RanksEnded,
    Rendezvous,
    StopKind,
)
from nodestage.protocol.bench import Emulation, SourceSample, Span, StagedRead, Transfer
from nodestage.protocol.cache import CacheListing, Eviction, Swept, Verification
from nodestage.protocol.checks import AllReduceFigures, Check, NodeProbe
from nodestage.protocol.codec import Json, encode
from nodestage.protocol.data_summary import NodeFindings, NodeSummary
from nodestage.protocol.history import OutputHistory
from nodestage.protocol.job import Credential
from nodestage.protocol.mailbox import Message
from nodestage.protocol.packages import NodePython
from nodestage.protocol.peers import ListingDetails
from nodestage.protocol.replies import (
    AgentStatus,
    Delivery,
    Interface,
    Listening,
    Peer,
    StagedDataset,
)
from nodestage.protocol.restarts import Restarts
from nodestage.protocol.setup import Setup
from nodestage.protocol.stack_report import StackRecord

R = TypeVar("R")

STEPS: dict[str, type[Step[Any]]] = {}


class Step(Generic[R]):
    """A request to an agent, which answers with an `R` or an error.

    A step that is declared `once` is done once in an agent's life. Whoever asks for it while it
    runs, or after it has succeeded, gets the same reply. That is how a new flow adopts a live job.
    Any other step is done anew for each message.
    """

    name: ClassVar[str]
    once: ClassVar[bool]
    reply_type: ClassVar[Any]

    def __init_subclass__(cls, name: str, once: bool = False) -> None:
        cls.name, cls.once = name, once
        (cls.reply_type,) = get_args(cls.__dict__["__orig_bases__"][0])
        STEPS[name] = cls

    @property
    def subject(self) -> object:
        """What a step that is done once is done once for. By default, its fields do not count."""
        return None

    def message(self, sender: str) -> Message:
        return Message(sender, self.name, encode(self))


# These are handled at once, in the agent's main loop. The last four get no reply.


@dataclass(frozen=True)
class GetStatus(Step[AgentStatus], name="status"):
    following: bool = False  # whether the asker wants to count as a flow that follows the job


@dataclass(frozen=True)
class Configure(Step[AgentStatus], name="configure"):
    """Tell the agent what the scheduler granted. Only the first flow's message is used."""

    hosts: list[str]
    usable_s: float | None  # until it must save, ahead of the allocation's time limit
    left_s: float | None = None  # until that limit
    grace_s: float | None = None  # from the scheduler's SIGTERM to its SIGKILL, if that is known


@dataclass(frozen=True)
class KeepAlive(Step[None], name="keep_alive"):
    """The flow's heartbeat."""

    following: bool


@dataclass(frozen=True)
class Renew(Step[None], name="renew"):
    """Hand over the credentials that the flow has got for the nodes, or say why it has none."""

    credentials: dict[str, Credential]
    problems: list[str]


@dataclass(frozen=True)
class Stop(Step[None], name="stop"):
    how: StopKind
    lost: list[str] = field(default_factory=list)  # nodes that are not worth waiting for


@dataclass(frozen=True)
class Leave(Step[None], name="leave"):
    """Cancel what is running, clean up and exit."""


# Connecting the nodes


@dataclass(frozen=True)
class Listen(Step[Listening], name="listen", once=True):
    pass


@dataclass(frozen=True)
class Reach(Step[list[Interface | None]], name="reach"):
    """Call each target. For those that answer, the reply has this node's end of the connection."""

    targets: list[Peer]


@dataclass(frozen=True)
class SetPeers(Step[None], name="set_peers"):
    peers: list[Peer]


# A run, in order


@dataclass(frozen=True)
class Probe(Step[NodeProbe], name="probe", once=True):
    pass


@dataclass(frozen=True)
class Deliver(Step[Delivery], name="deliver"):
    """Upload the checkpoints and logs that earlier attempts had to leave on this node."""

    replicas: bool = False  # also its copies of other nodes' files, which those have not delivered


@dataclass(frozen=True)
class InspectOutput(Step[AttemptResult | None], name="inspect_output", once=True):
    """Refuse a changed job before any copying, or return the result of a finished one."""


@dataclass(frozen=True)
class DescribePython(Step[NodePython], name="describe_python"):
    with_extras: bool


@dataclass(frozen=True)
class FindPackages(Step[str | None], name="find_packages"):
    """Reply with the path of the archive of packages that `output` has for this key, if any."""

    key: str


@dataclass(frozen=True)
class StorePackages(Step[None], name="store_packages"):
    """Take a piece of an archive of packages. With the last, store it in `output`."""

    path: str
    size_bytes: int
    offset: int
    base64: str


@dataclass(frozen=True)
class CheckPackages(Step[None], name="check_packages"):
    """Evict the cached copy of an archive of packages, if a purge of the disk has damaged it."""

    path: str


@dataclass(frozen=True)
class Stage(Step[StagedDataset | None], name="stage", once=True):
    dataset: str  # or the path of an archive of packages
    cached_only: bool = False  # copy nothing; the reply is None if the cache lacks it

    @property
    def subject(self) -> object:
        return self


@dataclass(frozen=True)
class StageAll(Step[dict[str, StagedDataset]], name="stage_all", once=True):
    """Stage the job's datasets side by side."""

    cached_only: bool = False  # as in `Stage`; the reply leaves out what the cache lacks

    @property
    def subject(self) -> object:
        return self


@dataclass(frozen=True)
class FinishStreams(Step[dict[str, StagedDataset]], name="finish_streams"):
    """Once training is over, let the streams that fit become whole copies, if that is quick."""


@dataclass(frozen=True)
class Pin(Step[None], name="pin"):
    dataset: str
    pinned: bool


@dataclass(frozen=True)
class ClaimOutput(Step[AlreadyFinished | Rendezvous], name="claim_output"):
    """On the first node: take `output` for a first attempt. The reply is of the present one."""

    place: str
    datasets: dict[str, StagedDataset]
    setup: Setup | None = None
    restarts: Restarts | None = None  # without it, none is made in place


@dataclass(frozen=True)
class RunRanks(Step[RanksEnded], name="train", once=True):
    """Start this node's ranks, and reply when they end. The attempt then finishes by itself."""

    rendezvous: Rendezvous

    @property
    def subject(self) -> object:
        return self.rendezvous.attempt


@dataclass(frozen=True)
class AwaitResult(Step[NodeResult], name="checkpoint", once=True):
    """Reply once the attempt's result is recorded. The last one's uploads come before that."""

    attempt: int | None = None  # by default, the last of the allocation

    @property
    def subject(self) -> object:
        return self.attempt


@dataclass(frozen=True)
class Clean(Step[None], name="clean", once=True):
    """Remove this run's files and leases."""

    drop: bool  # also evict the datasets that are not to be kept


@dataclass(frozen=True)
class GetStacks(Step[list[StackRecord]], name="stacks"):
    pass


# The report


@dataclass(frozen=True)
class ReadHistory(Step[OutputHistory], name="read_history"):
    """Read what the report shows of `output`, up to this attempt."""

    attempt: int


@dataclass(frozen=True)
class WriteReport(Step[str], name="write_report"):
    """Store the page in `output`. The reply is its URL."""

    attempt: int
    html: str


# `nodestage cache` and `nodestage sweep`


@dataclass(frozen=True)
class ListCache(Step[CacheListing], name="cache_ls"):
    pass


@dataclass(frozen=True)
class VerifyCache(Step[Verification], name="cache_verify", once=True):
    pass


@dataclass(frozen=True)
class EvictCache(Step[Eviction], name="cache_evict", once=True):
    datasets: list[str] | None  # None for all that is idle


@dataclass(frozen=True)
class Sweep(Step[Swept], name="sweep", once=True):
    pass


# `nodestage data`


@dataclass(frozen=True)
class IndexData(Step[NodeFindings], name="index_data"):
    """Have the built-in trainer's readers index the staged datasets."""

    recipe: Json


@dataclass(frozen=True)
class SummarizeData(Step[NodeSummary], name="summarize_data"):
    """Decide on classes and splits from all nodes' findings, and check this node's images."""

    recipe: Json
    findings: list[NodeFindings]
    first: bool  # whether this node counts the images that all nodes have


# `nodestage doctor`


@dataclass(frozen=True)
class Examine(Step[list[Check]], name="examine", once=True):
    pass


@dataclass(frozen=True)
class WriteMarker(Step[None], name="write_marker"):
    """Write a file to `output`, for the other nodes to look for."""


@dataclass(frozen=True)
class FindMarker(Step[bool], name="find_marker"):
    pass


@dataclass(frozen=True)
class RemoveMarker(Step[None], name="remove_marker"):
    pass


@dataclass(frozen=True)
class FindFreePort(Step[int], name="free_port", once=True):
    pass


@dataclass(frozen=True)
class AllReduce(Step[AllReduceFigures | None], name="all_reduce", once=True):
    """Have this node's ranks take part in an all-reduce. Only the first node has figures."""

    port: int


@dataclass(frozen=True)
class CheckTransport(Step[Check | None], name="check_transport"):
    """Say what network this node's ranks used in the all-reduce, if NCCL made it."""


# `nodestage bench`. A `size_bytes` of None stands for a default that fits the free space.


@dataclass(frozen=True)
class WriteBenchFiles(Step[None], name="write_bench_files"):
    workload: str
    file_bytes: int
    size_bytes: int | None


@dataclass(frozen=True)
class Emulate(Step[Emulation], name="emulate"):
    """Feed emulated accelerators from the workload's files, in step with the other nodes."""

    workload: str
    threads: int  # for each rank
    direct: bool
    batch_bytes: int
    step_s: float
    seconds: float


@dataclass(frozen=True)
class SampleSource(Step[SourceSample], name="sample_source"):
    """List a source, and choose for each node what to read of it."""

    dataset: str


@dataclass(frozen=True)
class ReadSource(Step[Transfer], name="read_source"):
    dataset: str
    spans: list[Span]
    details: ListingDetails
    threads: int
    seconds: float
    size_bytes: int | None


@dataclass(frozen=True)
class ReadStaged(Step[StagedRead], name="read_staged"):
    """Read the cache's copy of the dataset, or else what `ReadSource` has kept."""

    dataset: str
    threads: int
    seconds: float


@dataclass(frozen=True)
class WriteBenchCheckpoint(Step[Transfer], name="write_bench_checkpoint"):
    rank_bytes: int


@dataclass(frozen=True)
class ReadBenchCheckpoint(Step[Transfer], name="read_bench_checkpoint"):
    direct: bool


BenchStep = (
    WriteBenchFiles
    | Emulate
    | SampleSource
    | ReadSource
    | ReadStaged
    | WriteBenchCheckpoint
    | ReadBenchCheckpoint
)
