"""This user's folder on a host: the bundles, and each allocation's record and mailboxes.

bundles/DIGEST/
SCOPE/NAME/allocation.json    created exclusively: it holds the name
          RUN/nodes/NODE/     a mailbox; `exit` appears there when its agent has ended
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from nodestage.clusters.base import AllocationRequest, Handle, known_handles
from nodestage.clusters.bundle import Bundle
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.answers import RunFolder
from nodestage.clusters.transport.channel import Channel
from nodestage.protocol.codec import decode, encode
from nodestage.protocol.mailbox import CODE_FILE, Message
from nodestage.protocol.steps import Leave
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline

# The path from a run's folder to the bundles.
BUNDLES_FROM_RUN = "../../../bundles"


class HostState:
    """Reads and changes that folder through a channel."""

    def __init__(self, channel: Channel, parent: str | None, scope: str, timing: Timing) -> None:
        self.channel = channel
        self._parent = parent
        self._scope = scope
        self._timing = timing

    @functools.cached_property
    def root(self) -> str:
        return self.channel.call(remote_helper.own_folder, self._parent)

    @functools.cached_property
    def identity(self) -> str:
        """An id that tells this folder from one of the same path on another cluster."""
        return self.channel.call(remote_helper.identity, self.root)

    @property
    def _names(self) -> str:
        return f"{self.root}/{self._scope}"

    def folder(self, handle: Handle) -> str:
        return f"{self._names}/{handle.name}/{handle.run}"

    def mailbox(self, handle: Handle, node: str) -> tuple[Channel, str]:
        return self.channel, f"{self.folder(handle)}/nodes/{node}"

    def timing(self, handle: Handle) -> Timing:
        return self._timing

    def post(self, handle: Handle, node: str, message: Message) -> None:
        self.channel.call(remote_helper.post, self.mailbox(handle, node)[1], encode(message))

    def handles(self) -> list[Handle]:
        return known_handles(self.channel.call(remote_helper.records, parent=self._names))

    def install(self, bundle: Bundle) -> None:
        path = f"{self.root}/bundles/{bundle.digest}"
        if not self.channel.call(remote_helper.has_bundle, path=path):
            self.channel.call(remote_helper.put_bundle, path, bundle.packed)

    def take_name(self, handle: Handle) -> Handle:
        """Take the allocation's name if it is free. Returns the allocation that now holds it."""
        record = self.channel.call(
            remote_helper.take_name, parent=self._names, record=handle.to_json()
        )
        return Handle.from_json(record)

    def give_up_name(self, handle: Handle) -> None:
        self.channel.call(remote_helper.give_up_name, self._names, handle.name, handle.run)

    def create_mailboxes(
        self, handle: Handle, request: AllocationRequest, nodes: Sequence[str]
    ) -> None:
        code = None
        if request.code:
            code = f"{self.folder(handle)}/{CODE_FILE}"
            self.channel.call(remote_helper.put, code, request.code.packed)
        boxes = [self.mailbox(handle, node)[1] for node in nodes]
        self.channel.call(
            remote_helper.make_mailboxes, boxes=boxes, job=request.job.to_json(), code=code
        )

    def inspect(self, handle: Handle, nodes: Sequence[str]) -> RunFolder | None:
        """Return what the run's folder shows of these nodes, or None if it is gone."""
        found = self.channel.call(remote_helper.inspect_run, self.folder(handle), list(nodes))
        return None if found is None else decode(RunFolder, found)

    def end_agents(self, handle: Handle, nodes: Sequence[str]) -> None:
        """Tell the agents to leave, and wait while they are alive to save and clean up."""
        timing = self.timing(handle)

        def all_ended() -> bool:
            run = self.inspect(handle, nodes)
            return not run or not any(agent.is_alive(timing) for agent in run.agents.values())

        for node in nodes:
            self.post(handle, node, Leave().message("release"))
        Deadline(timing.exit_s).wait_for(all_ended, max(0.2, timing.quiet_s / 3))
