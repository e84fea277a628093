"""This user's folder on a host: the bundles, and each allocation's record and mailboxes.

bundles/DIGEST/
SCOPE/NAME/allocation.json    created exclusively: it holds the name
          RUN/nodes/NODE/     a mailbox; `exit` appears there when its agent has ended
"""

from __future__ import annotations

import functools
import time
import uuid
from collections.abc import Sequence

from nodestage.clusters.base import Handle, Request, known_handles, parse_exit_record
from nodestage.clusters.bundle import Bundle
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.channel import Channel
from nodestage.protocol.codec import Json
from nodestage.protocol.mailbox import CODE_FILE, ExitRecord
from nodestage.protocol.timing import Timing

# The way from a run's folder to the bundles.
BUNDLES_FROM_RUN = "../../../bundles"
# A submit that has launched nothing after this long was killed.
SUBMITTING_S = 60.0
# An agent that is told to end first asks training for a checkpoint, and drains it.
_EXIT_WAIT_S = 300.0
STALLED_S = Timing().presence_s


class HostState:
    def __init__(self, channel: Channel, parent: str | None, scope: str) -> None:
        self.channel = channel
        self._parent = parent
        self._scope = scope

    @functools.cached_property
    def root(self) -> str:
        return str(self.channel.call(remote_helper.own_folder, parent=self._parent))

    @functools.cached_property
    def identity(self) -> str:
        """Tells this folder from one of the same path on another cluster."""
        return str(self.channel.call(remote_helper.identity, folder=self.root))

    @property
    def _names(self) -> str:
        return f"{self.root}/{self._scope}"

    def folder(self, handle: Handle) -> str:
        return f"{self._names}/{handle.name}/{handle.run}"

    def mailbox(self, handle: Handle, node: str) -> tuple[Channel, str]:
        return self.channel, f"{self.folder(handle)}/nodes/{node}"

    def handles(self) -> list[Handle]:
        return known_handles(self.channel.call(remote_helper.records, parent=self._names))

    def install(self, bundle: Bundle) -> None:
        path = f"{self.root}/bundles/{bundle.digest}"
        if not self.channel.call(remote_helper.has_bundle, path=path):
            self.channel.call(remote_helper.put_bundle, bundle.packed, path=path)

    def take_name(self, handle: Handle) -> Handle:
        """The allocation that now holds the name: this one, unless another did."""
        record = self.channel.call(
            remote_helper.take_name, parent=self._names, record=handle.to_json()
        )
        return Handle.from_json(record)

    def give_up_name(self, handle: Handle) -> None:
        names = self._names
        self.channel.call(
            remote_helper.give_up_name, parent=names, name=handle.name, run=handle.run
        )

    def create_mailboxes(self, handle: Handle, request: Request, nodes: Sequence[str]) -> None:
        code = None
        if request.code:
            code = f"{self.folder(handle)}/{CODE_FILE}"
            self.channel.call(remote_helper.put, request.code.packed, path=code)
        boxes = [self.mailbox(handle, node)[1] for node in nodes]
        self.channel.call(
            remote_helper.make_mailboxes, boxes=boxes, job=request.job.to_json(), code=code
        )

    def look(self, handle: Handle, nodes: Sequence[str]) -> Json | None:
        folder = self.folder(handle)
        seen: Json | None = self.channel.call(remote_helper.look, folder=folder, nodes=list(nodes))
        return seen

    def dismiss(self, handle: Handle, nodes: Sequence[str]) -> None:
        """Ask the agents to end, and wait while their heartbeats show that they are at it."""
        for node in nodes:
            message = {"id": uuid.uuid4().hex, "from": "release", "step": "leave", "args": {}}
            self.channel.call(
                remote_helper.post, box=self.mailbox(handle, node)[1], message=message
            )
        began = time.monotonic()
        while time.monotonic() - began < _EXIT_WAIT_S and (seen := self.look(handle, nodes)):
            if not any(map(is_beating, seen["nodes"].values())):
                return
            time.sleep(0.05)


def is_beating(node: Json) -> bool:
    return node["exit"] is None and bool(node["journal_bytes"]) and node["still_s"] < STALLED_S


def exit_records(nodes: Json) -> dict[str, ExitRecord]:
    found = {name: parse_exit_record(node["exit_record"]) for name, node in nodes.items()}
    return {name: record for name, record in found.items() if record}


def last_words(node: Json) -> str:
    """Why an agent whose exit is on record ended."""
    code, said = node["exit"].strip(), node["log"].strip()
    if code == "137" and not said:
        return "its agent was killed"
    if code == "0" and said:  # srun exits 0 when its node dies
        return str(said)
    remedy = ". Check `cluster.python` and `cluster.setup`" if code == "127" else ""
    return f"its agent ended with code {code}{': ' if said else ''}{said}{remedy}"
