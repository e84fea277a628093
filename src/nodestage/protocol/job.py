"""The job as the agents get it: resolved, versioned, and with its secrets apart."""

from __future__ import annotations

import dataclasses
import enum
import json
from dataclasses import dataclass, field
from typing import Any

from nodestage.protocol.checkpoints import Identity
from nodestage.protocol.codec import Json, decode, digest, encode, require_version
from nodestage.protocol.command import Command
from nodestage.protocol.timing import Timing
from nodestage.system.redaction import named_secrets

JOB_FORMAT = 1
# Unset, these are no part of a job's digest, which therefore stays what it was in that release.
_TRAINING_KEYS_SINCE_0_1 = (
    *("checkpoint_pattern", "checkpoint_marker", "params", "requirements"),
    *("extra_copies", "upload_every_s", "restores_own", "unbound"),
)
_DATASET_KEYS_SINCE_0_1 = ("checksum", "writable", "stream")


@dataclass(frozen=True)
class Node:
    name: str
    ranks: int
    scratch: str
    # Ranks that compete for this machine's CPUs: more than `ranks` when nodes share a machine.
    machine_ranks: int


@dataclass(frozen=True)
class ResolvedDataset:
    source: str  # for display; the URL to open is in Secrets
    unpack: str
    keep: bool
    immutable: bool
    include: list[str]
    exclude: list[str]
    partition: bool
    everywhere: list[str]  # patterns for the files that every share has
    checksum: str | None = None  # of a source that is one file
    writable: bool = False
    stream: bool = False

    @property
    def is_trusted(self) -> bool:
        """Whether a cached copy is used with no listing of the source, and no count of its own."""
        return self.immutable and not self.partition


class Launcher(str, enum.Enum):
    """How the ranks are started: `train.launcher`."""

    TORCHRUN = "torchrun"  # each by its node's agent, with torchrun's variables
    NONE = "none"  # one command on each node
    HEAD = "head"  # one command on the first node, which starts the rest
    MPI = "mpi"  # the same, with mpirun as that command

    @property
    def starts_from_head(self) -> bool:
        return self in (Launcher.HEAD, Launcher.MPI)


class Device(str, enum.Enum):
    CUDA = "cuda"
    CPU = "cpu"


@dataclass(frozen=True)
class PreCheck:
    """A module of the bundle that looks at a staged dataset before an attempt is claimed."""

    module: str  # its argument is the dataset's folder
    dataset: str
    refusal_code: int  # the exit code with which it refuses the dataset; any other lets it pass
    problem: str  # the error is this, what the module printed, and the remedy
    remedy: str


@dataclass(frozen=True)
class Requirements:
    """Python modules that the ranks need, for the probe to look for."""

    needed_by: str
    modules: dict[str, str]  # each with the name that people know it by
    remedy: str


@dataclass(frozen=True)
class Program:
    """What the plan declares of the program that the ranks run. The defaults fit any script."""

    bundle_entry: str | None = None  # run with the recipe file, in place of the job's command
    checkpoints_appear_whole: bool = False  # by a rename, so even a killed rank's are complete
    checkpoints_may_move: bool = False  # it never looks at one again
    takes_sigterm: bool = True  # if not, a stop goes from the save flag straight to SIGKILL
    hang_timeout_s: float = 0.0  # unless the job sets one; 0 for never
    fatal_exit_code: int | None = None  # says that a restart would not help
    identity: Identity = field(default_factory=dict)  # all but the data, which the nodes add
    identity_dataset: str | None = None  # the only one that its checkpoints depend on
    epochs: int | None = None  # a finished job goes on if this is raised
    requirements: Requirements | None = None
    pre_check: PreCheck | None = None


@dataclass(frozen=True)
class Training:
    """What the ranks run, and how they are started, watched and stopped."""

    command: Command | None
    recipe: Json | None  # settings that are handed to the ranks in a file
    launcher: Launcher
    device: Device
    hide_gpus: bool
    keep_checkpoints: int | None
    settle_s: float
    stop_grace_s: float
    hang_timeout_s: float | None = None  # 0 for never; None leaves it to `program`
    program: Program = field(default_factory=Program)
    checkpoint_pattern: str | None = None  # a glob from `{checkpoints}`, with no empty part or `.`
    checkpoint_marker: str | None = None  # a glob for a file's name
    params: dict[str, str] = field(default_factory=dict)
    requirements: str | None = None  # their digest
    extra_copies: int = 0  # of each of a checkpoint's files, on other nodes
    upload_every_s: float = 0.0
    restores_own: bool = False
    unbound: bool = False  # ranks are not bound to the CPUs near their GPUs
    cpus_per_rank: int | None = None  # what the scheduler was asked for
    stages_apart: bool = False  # these nodes only stage; the ranks get another allocation


@dataclass(frozen=True)
class NetworkChoice:
    """What the job file says of the network. All else is found by testing."""

    interfaces: list[str]
    address: str | None
    port: int | None
    encrypt_data: bool = False


@dataclass(frozen=True)
class Continuation:
    """How one run asks to go on from `output`, if not in the usual way."""

    token: str  # names the run, so that its restarts and retries do not ask anew
    resume_from: str | None = None  # a checkpoint's name or id
    accept_changes: bool = False


@dataclass(frozen=True)
class ResolvedJob:
    name: str
    nodes: list[Node]
    datasets: dict[str, ResolvedDataset]
    create_scratch: bool
    expand_scratch: bool
    network: NetworkChoice
    allow_filesystems: list[str]
    require_nvme: bool
    cache_limit_bytes: int | None
    origin_bytes_per_s: float | None
    origin_requests: int | None
    training: Training | None = None
    output: str | None = None  # for display; the URL to open is in Secrets
    code_digest: str | None = None
    fresh_token: str | None = None  # names one request to start over
    scratch_lasts: bool = True  # it outlives the allocation
    timing: Timing = field(default_factory=Timing)
    continuation: Continuation | None = None

    @property
    def digest(self) -> str:
        """A name that is the same for two runs that may share one allocation, in any release."""
        record = dataclasses.replace(self, code_digest=None, fresh_token=None).to_json()
        del record["continuation"]  # like a fresh start, it belongs to one run and not to the job
        # How patient a live job is must not keep a run from adopting it.
        del record["scratch_lasts"], record["timing"]
        if not self.network.encrypt_data:
            del record["network"]["encrypt_data"]
        for dataset in record["datasets"].values():
            for key in _DATASET_KEYS_SINCE_0_1:
                if not dataset[key]:
                    del dataset[key]
        if self.training:
            del record["training"]["hang_timeout_s"]
            del record["training"]["program"]  # it follows from the rest
            for only_checked in ("cpus_per_rank", "stages_apart"):
                del record["training"][only_checked]
            for key in _TRAINING_KEYS_SINCE_0_1:
                if not record["training"][key]:
                    del record["training"][key]
        return digest(record)

    def to_json(self) -> Json:
        return {"version": JOB_FORMAT, **encode(self)}

    @classmethod
    def from_json(cls, record: Json) -> ResolvedJob:
        require_version(record["version"], JOB_FORMAT, "The job sent to this node")
        return decode(cls, record)

    def placed_on(self, hosts: list[str]) -> ResolvedJob:
        """Return the job with its nodes named for the hosts that a scheduler chose."""
        nodes = [dataclasses.replace(n, name=h) for n, h in zip(self.nodes, hosts, strict=True)]
        return dataclasses.replace(self, nodes=nodes)

    def node(self, name: str) -> Node:
        return next(node for node in self.nodes if node.name == name)


@dataclass(frozen=True)
class Location:
    """A URL and what it takes to open it. Either may hold a secret."""

    url: str = field(repr=False)
    options: Json = field(default_factory=dict, repr=False)
    more: list[str] = field(default_factory=list, repr=False)  # the rest of a list of URLs

    @property
    def urls(self) -> list[str]:
        return [self.url, *self.more]


@dataclass(frozen=True)
class Credential:
    """What a store's SDK has given out: keys or a token, by the driver's names."""

    values: dict[str, str] = field(repr=False)
    expires_at: float | None = None


@dataclass(frozen=True)
class Secrets:
    """What is handed straight to a started agent, and never put in a manifest or an event."""

    # The run's TLS key and certificate, each in base64, joined by a dot. An earlier release's
    # agents, which may be waiting in a queue, take the same text as a shared password.
    token: str = field(repr=False)
    sources: dict[str, Location]
    output: Location | None
    store_env: dict[str, str] = field(repr=False)
    train_env: dict[str, str] = field(repr=False)
    masked: list[str] = field(default_factory=list, repr=False)  # whatever their names

    @property
    def locations(self) -> list[Location]:
        return [*self.sources.values(), *filter(None, [self.output])]

    def dumps(self) -> str:
        fields = encode(self)
        # The agents of an earlier release may be waiting in a queue.
        if not self.masked:
            del fields["masked"]
        for location in filter(None, [*fields["sources"].values(), fields["output"]]):
            if not location["more"]:
                del location["more"]
        return json.dumps(fields)

    @classmethod
    def loads(cls, text: str) -> Secrets:
        return decode(cls, json.loads(text))

    def values(self) -> list[str]:
        """Return the strings to mask wherever they turn up."""
        parts: list[Any] = [self.store_env, self.train_env]
        parts += [part for at in self.locations for part in (*at.urls, at.options)]
        named = (secret for part in parts for secret in named_secrets(part))
        return [*self.token.split("."), *self.masked, *named]
