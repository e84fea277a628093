"""What a launcher's `ssh` and the agent that runs its command say to each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from nodestage.protocol.requests import Request


@dataclass(frozen=True)
class ShellOutput:
    fd: int  # 1 or 2
    data: str  # the bytes, one character for each
    kind: Literal["output"] = "output"


@dataclass(frozen=True)
class ShellExit:
    code: int
    kind: Literal["exit"] = "exit"


@dataclass(frozen=True)
class ShellAnswer:
    """What the command has done after the events that the asker has."""

    events: list[ShellOutput | ShellExit]


@dataclass(frozen=True)
class RunCommand(Request[ShellAnswer], name="shell"):
    """Start the command, unless an earlier request with this id has, and ask for its news."""

    id: str
    command: str
    attempt: int
    received: int = 0  # how many events the asker has. The agent keeps the rest until it has them.


@dataclass(frozen=True)
class ShellHost:
    address: str
    port: int


@dataclass(frozen=True)
class ShellConfig:
    """What `ssh` needs to reach the agents. It is read from a private file."""

    token: str = field(repr=False)
    attempt: int
    hosts: dict[str, ShellHost]  # by node
    call_s: float  # for one answer
    silence_s: float  # with no answer, before it gives up
