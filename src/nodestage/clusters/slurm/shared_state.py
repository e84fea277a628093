"""This user's folder on a disk that all nodes share, where a large job also has a relay."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from nodestage.clusters.base import AllocationRequest, Handle
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.answers import RunFolder
from nodestage.clusters.transport.host_state import HostState
from nodestage.protocol.codec import Json
from nodestage.protocol.mailbox import Message
from nodestage.protocol.relay import RELAY
from nodestage.protocol.steps import KeepAlive
from nodestage.protocol.timing import Timing


class SharedState(HostState):
    @functools.cached_property
    def _timing_for(self) -> Callable[[int], Timing]:
        return functools.cache(self._timing.sharing_a_disk)

    def timing(self, handle: Handle) -> Timing:
        """Return the limits for the allocation's count of nodes, whatever the job file now says."""
        return self._timing_for(len(handle.nodes))

    def is_relayed(self, handle: Handle, node: str) -> bool:
        return node != handle.nodes[0] and bool(self.timing(handle).resting_s)

    def _relay(self, handle: Handle) -> str:
        return f"{self.mailbox(handle, handle.nodes[0])[1]}/{RELAY}"

    def create_mailboxes(
        self, handle: Handle, request: AllocationRequest, nodes: Sequence[str]
    ) -> None:
        super().create_mailboxes(handle, request, nodes)
        if self.timing(handle).resting_s:
            self.channel.call(remote_helper.make_relay, self._relay(handle))

    def read_relay(self, handle: Handle, cursor: int) -> tuple[list[Json], int]:
        return self.channel.call(remote_helper.read, self._relay(handle), cursor, 0)

    def post(self, handle: Handle, node: str, message: Message) -> None:
        """Put a message in the node's inbox, and have the relay tell the node of it."""
        super().post(handle, node, message)
        if self.is_relayed(handle, node) and message.step != KeepAlive.name:
            index = handle.nodes.index(node)
            self.channel.call(remote_helper.note_message, self._relay(handle), index)

    def inspect(self, handle: Handle, nodes: Sequence[str]) -> RunFolder | None:
        """Return the run's folder, with a relayed node's journal as recent as the first node's.

        That holds only until the node is overdue with its own write, which comes every `resting_s`.
        """
        run, timing = super().inspect(handle, nodes), self.timing(handle)
        first = run.agents.get(handle.nodes[0]) if run else None
        if not (timing.resting_s and run and first and first.has_started):
            return run
        resting = {
            node: replace(agent, still_s=first.still_s)
            for node, agent in run.agents.items()
            if first.still_s < agent.still_s < timing.resting_s + timing.journal_stall_s
        }
        return replace(run, agents=run.agents | resting)
