"""An agent's mailbox: the folder through which a flow reaches it, on any back end.

The flow puts a `Message` for each step in the inbox, and reads events from the journal.
"""

from __future__ import annotations

import enum
import uuid
from dataclasses import dataclass, field

from nodestage.protocol.codec import Json

JOB_FILE = "job.json"
CODE_FILE = "code.tar"
INBOX = "inbox"
JOURNAL = "journal.jsonl"
SECRETS_FILE = "secrets.json"  # only until the agent has read it
HOST_GPUS_FILE = "host-gpus"  # `nvidia-smi -L`, run outside the agent's container
EXIT_FILE = "exit.json"  # an `ExitRecord`; in a pod, it is also the termination message

SECRETS_VARIABLE = "NODESTAGE_SECRETS"
ECHO_VARIABLE = "NODESTAGE_ECHO"
# Given to an agent for its address when it must find one by testing.
ANY_ADDRESS = "auto"
# The sender of messages that only look, and keep no agent from ending.
MONITOR = "onlooker"
# A mailbox may lie on a shared file system, so it is used less once a step has taken this long.
QUIET_AFTER_S = 3.0


@dataclass(frozen=True)
class Message:
    """A step on its way to an agent. Sending one twice does no harm."""

    from_: str
    step: str
    args: Json  # the step, encoded
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class ExitReason(str, enum.Enum):
    IDLE = "idle"  # it had no work, and no flow spoke to it
    STUCK = "stuck"  # its watchdog ended it


@dataclass(frozen=True)
class ExitRecord:
    """Why an agent ended of its own accord."""

    reason: ExitReason
    text: str
