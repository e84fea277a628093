"""The types of what the remote helper returns. It builds them as JSON, as it imports nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nodestage.clusters.base import parse_exit_record
from nodestage.protocol.mailbox import ExitRecord
from nodestage.protocol.timing import Timing

NO_SUCH_COMMAND = 127  # a shell's exit code
_KILLED = 137


@dataclass(frozen=True)
class RemoteError:
    """An exception that a method raised."""

    message: str
    errno: int | None
    timed_out: bool

    def to_exception(self) -> OSError:
        if self.timed_out:
            return TimeoutError(self.message)
        error = OSError(self.message)
        error.errno = self.errno
        return error


@dataclass(frozen=True)
class Answer:
    """The helper's answer to one request."""

    id: int
    value: Any = None
    error: RemoteError | None = None


@dataclass(frozen=True)
class CommandResult:
    code: int
    out: str
    err: str


@dataclass(frozen=True)
class LaunchRecord:
    """`launch.json` in a run's folder. For a process that it starts, the helper adds its id."""

    job: str | None = None  # the Slurm job that the agents run in
    borrowed: bool = False  # that job is the user's own, and is never cancelled
    cluster: str | None = None  # the job's, if `--clusters` chose one
    upkeep: bool = False  # the job does not train
    preferred: list[str] = field(default_factory=list)  # hosts that it holds out for
    replacing: bool = False  # the job is being cancelled, to be submitted without those


@dataclass(frozen=True)
class AgentFiles:
    """What a mailbox shows of its agent."""

    journal_bytes: int | None  # None until the agent has started
    still_s: float  # how long the journal has not grown
    exit_code: int | None = None  # written by the start script
    exit_file: str | None = None  # written by an agent that ends of its own accord
    log: str = ""  # the end of its output; read only before it has started and after it has ended
    has_image: bool = False  # the node has come as far as fetching a container's image

    @property
    def has_started(self) -> bool:
        return self.journal_bytes is not None

    @property
    def has_exited(self) -> bool:
        return self.exit_code is not None

    def is_late(self, waited_s: float, start_timeout_s: float, timing: Timing) -> bool:
        """Whether it should have started by now. An image gets time of its own."""
        limit_s = start_timeout_s + (timing.image_pull_s if self.has_image else 0)
        return not self.has_started and waited_s > limit_s

    @property
    def start_note(self) -> str:
        return "starting the container" if self.has_image else "starting the agent"

    def is_alive(self, timing: Timing) -> bool:
        """Whether its heartbeats are still reaching the journal."""
        growing = bool(self.journal_bytes) and self.still_s < timing.journal_stall_s
        return growing and not self.has_exited

    def exit_message(self) -> str:
        """Say why an agent that has exited did so."""
        code, said = self.exit_code, self.log.strip()
        if code == _KILLED and not said:
            return "its agent was killed"
        if code == 0 and said:  # srun exits 0 when its node dies
            return said
        remedy = ". Check `cluster.python` and `cluster.setup`" if code == NO_SUCH_COMMAND else ""
        return f"its agent ended with code {code}{': ' if said else ''}{said}{remedy}"


@dataclass(frozen=True)
class RunFolder:
    """What a run's folder shows of its launch and of its agents."""

    agents: dict[str, AgentFiles]  # by node
    launch: LaunchRecord | None
    launcher_alive: bool  # the process that the helper started, if it started one
    log: str | None  # the end of the start script's output; None until it runs
    age_s: float
    hosts: dict[str, str] = field(default_factory=dict)  # by node, once a batch script has begun
    any_ended: bool = False  # a batch script's sign that the mailboxes are worth a look

    def is_being_submitted(self, timing: Timing) -> bool:
        """Whether its run may yet launch it. After `submit_s`, that run counts as killed."""
        return self.launch is None and self.age_s < timing.submit_s


def exit_records(agents: Mapping[str, AgentFiles]) -> dict[str, ExitRecord]:
    """Return, by node, the records of the agents that left one."""
    found = {node: parse_exit_record(agent.exit_file) for node, agent in agents.items()}
    return {node: record for node, record in found.items() if record}
