"""Errors for the operator. Each gives a cause and a remedy, and says whether to try again."""

from __future__ import annotations

import errno
from typing import TypeVar

E = TypeVar("E", bound="NodestageError")


class NodestageError(Exception):
    """A permanent failure, which trying again will not fix."""

    node: str | None = None  # whose failure it is; the message then begins with its name

    def on(self: E, node: str) -> E:
        """Mark the error as this node's, and return it."""
        self.node = node
        return self

    @property
    def detail(self) -> str:
        """The message without the node's name."""
        return super().__str__()

    def __str__(self) -> str:
        return f"{self.node}: {self.detail}" if self.node else self.detail


class JobError(NodestageError):
    """The job file or the command line is wrong. Nothing was started."""


class TransientError(NodestageError):
    """A failure that may pass, such as a time-out or a busy server."""


class SourceChanged(TransientError):
    """A file is no longer the one that was listed. Only a new listing helps."""

    file = "A file of the source"  # its URL, in the process that found it


class Throttled(TransientError):
    """The server wants no request for a while."""

    def __init__(self, message: str, wait_s: float = 0.0) -> None:
        super().__init__(message)
        self.wait_s = wait_s


class NotTheData(NodestageError):
    """What came from the source is something else, so none of it is worth keeping."""


class Refused(NodestageError):
    """The store answered, and does not allow this with these credentials."""


class NotFound(NodestageError):
    """The store answered, and has no such file."""


class AttemptFailed(NodestageError):
    """A rank failed or a node was lost. A new attempt may get further.

    `signature` is the same for one fault met twice, though ranks, times and addresses differ.
    """

    def __init__(self, message: str, signature: str = "") -> None:
        super().__init__(message)
        self._signature = signature

    @property
    def signature(self) -> str:
        return self._signature or str(self)


class ResumeFailed(AttemptFailed):
    """The script failed at once on a doubtful checkpoint, which the next attempt passes over."""


class NodeLost(AttemptFailed):
    """A node's agent died or fell silent."""

    exit_message = ""  # what the back end says of the agent's end, if the error quotes that


class Unreachable(NodeLost):
    """There is no connection to a node, whose agent may well be alive."""


class Interrupted(AttemptFailed):
    """The scheduler took the nodes back: a time limit, a preemption or an eviction."""


class LeftAlone(NodeLost, Interrupted):
    """An idle agent exited because its flow was asleep or out of reach."""


class Stopped(NodestageError):
    """The step was given up because the run is ending."""


_PASSING_ERRNOS = {
    errno.EIO,
    errno.ESTALE,
    errno.EAGAIN,
    errno.EBUSY,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENOTCONN,
}


def explain(error: BaseException, doing: str) -> NodestageError:
    """Turn any exception into one of ours, sorted into permanent and transient."""
    if isinstance(error, NodestageError):
        return error
    if isinstance(error, FileNotFoundError):
        return NotFound(f"{doing}: it does not exist. Check the path.")
    if isinstance(error, NotADirectoryError):
        return NodestageError(f"{doing}: a part of that path is a file. Name a folder instead.")
    if isinstance(error, PermissionError):
        return NodestageError(f"{doing}: {error}. Check this user's access rights.")
    if isinstance(error, TimeoutError | ConnectionError) or (
        isinstance(error, OSError) and error.errno in _PASSING_ERRNOS
    ):
        return TransientError(f"{doing}: {str(error) or type(error).__name__}")
    if isinstance(error, OSError):
        return NodestageError(f"{doing}: {error}")
    return NodestageError(f"{doing}: {type(error).__name__}: {error}")
