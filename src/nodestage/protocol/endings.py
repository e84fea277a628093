"""How an attempt or a step ends, in a form that can be sent and stored."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from nodestage import errors
from nodestage.errors import AttemptFailed, Interrupted, NodestageError, Stopped
from nodestage.system.redaction import Scrubber

_ERROR_TYPES = {
    kind.__name__: kind
    for kind in (
        *(errors.JobError, errors.TransientError, errors.SourceChanged, errors.NotFound),
        *(errors.ResumeFailed, errors.Throttled),
        *(AttemptFailed, Interrupted, Stopped),
    )
}


@dataclass(frozen=True)
class ErrorRecord:
    """One of our errors, on its way to another process or to `output`."""

    type: str
    message: str
    signature: str = ""  # as in `AttemptFailed`

    @classmethod
    def of(cls, error: NodestageError) -> ErrorRecord:
        signature = error.signature if isinstance(error, AttemptFailed) else ""
        return cls(type(error).__name__, str(error), "" if signature == str(error) else signature)

    def scrubbed(self, scrubber: Scrubber) -> ErrorRecord:
        return ErrorRecord(self.type, scrubber.text(self.message), scrubber.text(self.signature))

    def to_error(self, prefix: str = "", suffix: str = "") -> NodestageError:
        kind: type[NodestageError] = _ERROR_TYPES.get(self.type, NodestageError)
        message = prefix + self.message + suffix
        return kind(message, self.signature) if issubclass(kind, AttemptFailed) else kind(message)


class AttemptStatus(str, enum.Enum):
    """What `output`, the commands' JSON and the report call an ending."""

    COMPLETED = "completed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


class Ending(enum.Enum):
    """Every way in which an attempt ends, with its status and whether another may follow."""

    COMPLETED = AttemptStatus.COMPLETED, False
    CANCELLED = AttemptStatus.CANCELLED, False
    INTERRUPTED = AttemptStatus.INTERRUPTED, True  # the scheduler took the nodes back
    FAILED = AttemptStatus.FAILED, True  # a rank crashed or hung, or a node was lost
    FATAL = AttemptStatus.FAILED, False  # a new attempt would meet the same error

    def __init__(self, status: AttemptStatus, may_restart: bool) -> None:
        self.status = status
        self.may_restart = may_restart

    @classmethod
    def of(cls, error: BaseException | None) -> Ending:
        """The ending that an exception stands for. Ctrl-C and SIGTERM are cancels."""
        if error is None:
            return cls.COMPLETED
        if isinstance(error, Stopped) or not isinstance(error, Exception):
            return cls.CANCELLED
        if isinstance(error, Interrupted):
            return cls.INTERRUPTED
        return cls.FAILED if isinstance(error, AttemptFailed) else cls.FATAL
