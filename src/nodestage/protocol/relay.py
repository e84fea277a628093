"""The relay: the first node passes on the others' events, so that they use a shared disk less.

In a large job, a node in a long step uses its own mailbox only once in `resting_s`. Meanwhile it
sends the first node the events that its journal holds back, and learns whether to look in its
inbox. The first node has one more mailbox for this, `RELAY`, within its own. A file in its
inbox, named by a node's index, says that the node has a message in its own.

Every event and message still passes through the node's own mailbox. So when the relay falls
silent, each end goes back to that, and nothing is lost.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nodestage.protocol.codec import Json
from nodestage.protocol.mailbox import Message
from nodestage.protocol.requests import Request

RELAY = "relay"


@dataclass(frozen=True)
class RelayNews:
    has_message: bool  # the node should look in its inbox now
    keep_alive: Message | None  # the last that a flow sent to the first node


@dataclass(frozen=True)
class HeldEvents(Request[RelayNews], name="held_events"):
    """What a node sends to the first, which adds it to the relay's journal."""

    node: int
    written: int  # the events numbered below this are in the node's own journal
    events: list[Json]  # later ones, with their numbers
    kind: Literal["held"] = "held"
