"""The contract that every back end meets. `tests/support/contract.py` holds it as tests."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from nodestage import wire
from nodestage.bundle import Bundle
from nodestage.usercode import Code


@dataclass(frozen=True)
class Layout:
    """The job's `cluster` block with this back end's defaults filled in."""

    nodes: list[wire.Node]
    python: str
    gpus: bool
    create_scratch: bool


@dataclass(frozen=True)
class Request:
    """Everything that an allocation is made from."""

    name: str
    job: wire.Job
    secrets: wire.Secrets = field(repr=False)
    bundle: Bundle = field(repr=False)
    code: Code | None = field(repr=False)

    @property
    def wants_gpus(self) -> bool:
        return self.job.training is not None and self.job.training.device == "cuda"


@dataclass(frozen=True)
class Handle:
    """One allocation. Its name can be used again after it; its run id cannot."""

    name: str
    run: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Status:
    # By node, why its agent is gone. A node that is not here runs, or may yet.
    gone: dict[str, str]


class Cluster(ABC):
    layout: Layout
    # Within one place, an allocation's name is held by at most one live allocation.
    place: str

    @abstractmethod
    def render(self, request: Request) -> str:
        """What `submit` would start, with secrets masked. Changes nothing."""

    @abstractmethod
    def submit(self, request: Request) -> Handle:
        """Start an agent on each node, or return the allocation that holds this name.

        The agents must outlive the caller.
        """

    @abstractmethod
    def status(self, handle: Handle) -> Status:
        """Raises TransientError when it cannot tell: unreachable never means absent."""

    @abstractmethod
    def send(self, handle: Handle, node: str, message: wire.Json) -> None:
        """Deliver in order. A message for an agent that is gone is dropped."""

    @abstractmethod
    def read(self, handle: Handle, node: str, cursor: int) -> tuple[list[wire.Json], int]:
        """The whole events from `cursor` on (0 at first), and the cursor for the next call."""

    @abstractmethod
    def release(self, handle: Handle) -> None:
        """End the agents and all that they started, and remove every trace. Safe to repeat."""

    @abstractmethod
    def list(self) -> list[Handle]:
        """This user's allocations here, live or dead."""
