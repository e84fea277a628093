"""The job as the agents get it: resolved, versioned, and with its secrets apart."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from nodestage.protocol.codec import Json, decode, digest, encode, require_version
from nodestage.protocol.timing import Timing
from nodestage.system.redaction import named_secrets

JOB_FORMAT = 1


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


@dataclass(frozen=True)
class Training:
    """`recipe` is set for the built-in trainer, and `command` for a user's script."""

    command: list[str] | None
    recipe: Json | None
    launcher: str
    device: str  # cuda | cpu
    hide_gpus: bool
    keep_checkpoints: int | None
    settle_s: float
    stop_grace_s: float
    hang_timeout_s: float | None = None  # 0 for never; None leaves it to the nodes


@dataclass(frozen=True)
class NetworkChoice:
    """What the job says of it. All else is found by testing."""

    interfaces: list[str]
    address: str | None
    port: int | None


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

    @property
    def digest(self) -> str:
        """The same for two runs that may share one allocation."""
        record = dataclasses.replace(self, code_digest=None, fresh_token=None).to_json()
        # How patient a live job is must not keep a run from adopting it.
        del record["scratch_lasts"], record["timing"]
        if self.training:
            del record["training"]["hang_timeout_s"]
        return digest(record)

    def to_json(self) -> Json:
        return {"version": JOB_FORMAT, **encode(self)}

    @classmethod
    def from_json(cls, record: Json) -> ResolvedJob:
        require_version(record["version"], JOB_FORMAT, "The job sent to this node")
        return decode(cls, record)

    def placed_on(self, hosts: list[str]) -> ResolvedJob:
        """The job with its nodes named for the hosts that a scheduler chose."""
        nodes = [dataclasses.replace(n, name=h) for n, h in zip(self.nodes, hosts, strict=True)]
        return dataclasses.replace(self, nodes=nodes)

    def node(self, name: str) -> Node:
        return next(node for node in self.nodes if node.name == name)


@dataclass(frozen=True)
class Location:
    """A URL and what it takes to open it. Either may hold a secret."""

    url: str = field(repr=False)
    options: Json = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Secrets:
    """Handed straight to a started agent: never in a manifest, an argument or an event."""

    token: str = field(repr=False)
    sources: dict[str, Location]
    output: Location | None
    store_env: dict[str, str] = field(repr=False)
    train_env: dict[str, str] = field(repr=False)
    masked: list[str] = field(default_factory=list, repr=False)  # whatever their names

    def dumps(self) -> str:
        fields = encode(self)
        if not self.masked:  # the agents of an earlier release may be waiting in a queue
            del fields["masked"]
        return json.dumps(fields)

    @classmethod
    def loads(cls, text: str) -> Secrets:
        return decode(cls, json.loads(text))

    def values(self) -> list[str]:
        """The strings to mask wherever they turn up."""
        locations = [*self.sources.values(), *filter(None, [self.output])]
        parts: list[Any] = [self.store_env, self.train_env]
        parts += [part for at in locations for part in (at.url, at.options)]
        named = (secret for part in parts for secret in named_secrets(part))
        return [self.token, *self.masked, *named]
