"""The contract that every back end meets. `tests/support/contract.py` holds it as tests."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nodestage.clusters.bundle import Bundle
from nodestage.clusters.usercode import Code
from nodestage.protocol.codec import Json, decode, require_version
from nodestage.protocol.endings import Ending
from nodestage.protocol.job import JOB_FORMAT, Node, ResolvedJob, Secrets
from nodestage.protocol.mailbox import ExitRecord, Message
from nodestage.protocol.relay import HeldEvents
from nodestage.protocol.timing import Timing

PLANNED = "xxxxxxxx"  # stands for the run id in a dry run


@dataclass(frozen=True)
class ClusterLayout:
    """The job's `cluster` block with this back end's defaults filled in."""

    nodes: list[Node]
    python: str
    gpus: bool
    create_scratch: bool = False
    expand_scratch: bool = False  # the node replaces `$VAR` in it
    scratch_lasts: bool = True  # it outlives the allocation
    stage_apart: bool = False  # staging can have an allocation of its own, on the same disks
    has_choice: bool = False  # `candidates` may name more hosts than the job needs
    renewable: bool = True  # after an interruption, another allocation can be had
    shared_mailboxes: bool = False  # they all lie on one disk, which others use too

    def adjust(self, timing: Timing) -> Timing:
        return timing.sharing_a_disk(len(self.nodes)) if self.shared_mailboxes else timing


@dataclass(frozen=True)
class AllocationRequest:
    """Everything that an allocation is made from."""

    name: str
    job: ResolvedJob
    secrets: Secrets = field(repr=False)
    bundle: Bundle = field(repr=False)
    code: Code | None = field(repr=False)
    runs_ranks: bool = False  # or it only stages or tidies, and needs little
    wants_gpus: bool = False
    prefer: tuple[str, ...] = ()  # hosts from `candidates`, the best first
    warm: tuple[str, ...] = ()  # those of them that have some of the data

    @property
    def slots(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.job.nodes)

    def handle(self, run_id: str | None = None) -> Handle:
        """Make the handle of a new allocation. A dry run gives `PLANNED` as its id."""
        run = f"{self.name}-{run_id or uuid.uuid4().hex[:8]}"
        return Handle(self.name, run, self.slots, self.job.digest)


@dataclass(frozen=True)
class Handle:
    """Identifies one allocation. A later one may have the same name, but never the same run id."""

    name: str
    run: str
    nodes: tuple[str, ...]
    job: str  # the digest of the job that it was made for

    def run_on(self, node: str) -> str:
        """The id that marks one node's processes.

        Nodes may share a machine, and one's clean-up must not end the others' processes.
        """
        return f"{self.run}-{self.nodes.index(node)}"

    @property
    def all_runs(self) -> list[str]:
        return [self.run, *map(self.run_on, self.nodes)]

    def to_json(self) -> Json:
        return {"version": JOB_FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, record: Json) -> Handle:
        require_version(record["version"], JOB_FORMAT, f"The allocation {record['run']}")
        return cls(record["name"], record["run"], tuple(record["nodes"]), record["job"])


def known_handles(records: Iterable[Json]) -> list[Handle]:
    """Decode stored handles, and leave out those of a format that this release does not know."""
    return [Handle.from_json(record) for record in records if record["version"] == JOB_FORMAT]


@dataclass(frozen=True)
class Status:
    """What a back end knows of an allocation. Its texts are for people, and decide nothing."""

    # By node, why its agent is gone. A node that is not here runs, or may yet.
    gone: dict[str, str]
    # By node, what its agent is waiting for. Only a queue may keep it waiting without a bound.
    waiting: dict[str, str] = field(default_factory=dict)
    # By node, where the scheduler put it.
    hosts: dict[str, str] = field(default_factory=dict)
    # Set if the scheduler, or a user through it, ended the allocation; `why` then says how.
    ending: Ending | None = None
    why: str = ""
    # How long the agents may work before they must save.
    usable_s: float | None = None
    # How long it is until the allocation's time limit.
    left_s: float | None = None
    # From the scheduler's SIGTERM to its SIGKILL, if that is known.
    grace_s: float | None = None
    # By node, what an agent that ended of its own accord left on record.
    exits: dict[str, ExitRecord] = field(default_factory=dict)


def parse_exit_record(text: str | None) -> ExitRecord | None:
    """Return the record in an agent's exit message, or None if the text is something else."""
    with contextlib.suppress(ValueError):
        return decode(ExitRecord, json.loads(text or ""))
    return None


class Backend(ABC):
    """One kind of cluster, set up for one job."""

    layout: ClusterLayout

    @property
    @abstractmethod
    def place(self) -> str:
        """A name for this cluster. Within it, no two live allocations have the same name."""

    @abstractmethod
    def render(self, request: AllocationRequest) -> str:
        """Return what `submit` would start, with secrets masked. Changes nothing."""

    @abstractmethod
    def submit(self, request: AllocationRequest) -> Handle:
        """Start an agent on each node, or return the allocation that holds this name.

        The agents must outlive the caller.
        """

    @abstractmethod
    def provision(self, handle: Handle, node: str, request: AllocationRequest) -> None:
        """Give a node that has stopped waiting whatever its agent lacks. Safe to repeat."""

    @abstractmethod
    def status(self, handle: Handle, *, fresh: bool = False) -> Status:
        """Return the allocation's status. Unless `fresh`, it is cheap and may be a little old.

        Raises TransientError when it cannot tell: unreachable never means absent.
        """

    @abstractmethod
    def send(self, handle: Handle, node: str, message: Message) -> None:
        """Put a message in an agent's inbox, in order. It is dropped if the agent is gone."""

    @abstractmethod
    def read(
        self, handle: Handle, node: str, cursor: int, wait: bool = True
    ) -> tuple[list[Json], int]:
        """Return the journal's events from `cursor` on (0 at first), and the next cursor.

        With `wait`, it may wait a moment for one. It and `send` raise TransientError with no
        connection.
        """

    def held(self, handle: Handle, node: str) -> HeldEvents | None:
        """Return what the agent's journal holds back, if the first node is relaying that."""
        return None

    @abstractmethod
    def release(self, handle: Handle) -> None:
        """End the agents and all that they started, and remove every trace. Safe to repeat."""

    def mark_lost(self, handle: Handle, nodes: Iterable[str]) -> None:  # noqa: B027
        """Note that these nodes are lost, so that `release` does not wait for them to save."""

    def note_cached(self, job: ResolvedJob, hosts: Sequence[str]) -> None:  # noqa: B027
        """Note that these hosts now have the job's datasets, if they cannot be asked later."""

    def missing_rights(self) -> list[str]:
        """Name the rights that this account lacks, and that a run would need only after a fault."""
        return []

    def candidates(self) -> list[str]:
        """List the hosts that a count of nodes could be chosen from, where those are known."""
        return []

    def close(self) -> None:  # noqa: B027
        """Drop the connections. They are made again if need be."""

    @abstractmethod
    def list(self) -> list[Handle]:
        """List this user's allocations on the cluster, live or dead."""
