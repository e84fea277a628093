"""The base of the back ends that reach their agents' mailboxes through a remote helper."""

from __future__ import annotations

import builtins
import threading
from abc import abstractmethod

from nodestage.clusters.base import AllocationRequest, Backend, Handle
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.channel import Channel, Pipe
from nodestage.protocol.codec import Json, encode
from nodestage.protocol.mailbox import Message
from nodestage.protocol.timing import Timing

_READ_WAIT_S = 0.5


class RemoteCluster(Backend):
    """Carries messages and events over one channel for each host."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._channels: dict[str, Channel] = {}
        self._channels_lock = threading.Lock()

    @abstractmethod
    def _connect(self, host: str) -> Pipe:
        """Start a Python on the host that runs `channel.BOOTSTRAP`."""

    @abstractmethod
    def _mailbox(self, handle: Handle, node: str) -> tuple[Channel, str]:
        """Return the channel to a node's mailbox, and the mailbox's path at the far end."""

    def _channel(self, host: str) -> Channel:
        with self._channels_lock:
            if host not in self._channels:
                self._channels[host] = Channel(host, lambda: self._connect(host), self._timing)
            return self._channels[host]

    def provision(self, handle: Handle, node: str, request: AllocationRequest) -> None:
        channel, box = self._mailbox(handle, node)
        channel.call(remote_helper.put_secrets, box, request.secrets.dumps().encode())

    def send(self, handle: Handle, node: str, message: Message) -> None:
        channel, box = self._mailbox(handle, node)
        channel.call(remote_helper.post, box, encode(message))

    def read(
        self, handle: Handle, node: str, cursor: int, wait: bool = True
    ) -> tuple[builtins.list[Json], int]:
        channel, box = self._mailbox(handle, node)
        events, cursor = channel.call(remote_helper.read, box, cursor, _READ_WAIT_S if wait else 0)
        return events, cursor

    def close(self) -> None:
        for channel in self._channels.copy().values():
            channel.close()
