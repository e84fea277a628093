"""This node's addresses, and its side of the test of which of them the other nodes reach."""

from __future__ import annotations

import contextlib
import fcntl
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nodestage.node.net import rpc
from nodestage.node.net.server import Server
from nodestage.protocol.mailbox import ANY_ADDRESS
from nodestage.protocol.peers import GetIndex
from nodestage.protocol.replies import Interface, Listening, Peer
from nodestage.protocol.requests import R, Request
from nodestage.protocol.timing import Timing

_SIOCGIFADDR = 0x8915
_ARPHRD_INFINIBAND = 32
_LOOPBACK = Interface("lo", "127.0.0.1")


def interfaces() -> list[Interface]:
    """List each interface that has an IPv4 address."""
    found = []
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                address = socket.inet_ntoa(reply[20:24])
                infiniband = _read_number(name, "type") == _ARPHRD_INFINIBAND
                found.append(
                    Interface(name, address, infiniband, max(_read_number(name, "speed"), 0))
                )
    return found


def _read_number(interface: str, name: str) -> int:
    try:
        return int(Path("/sys/class/net", interface, name).read_text())
    except (OSError, ValueError):
        return 0


class Network:
    """This agent's server, and its connections to the other nodes."""

    def __init__(
        self, address: str, index: int, token: str, timing: Timing, encrypt_data: bool
    ) -> None:
        self.peers: list[Peer] = []  # by node
        self._bind = "" if address == ANY_ADDRESS else address
        self._index = index
        self._token = token
        self._timing = timing
        self._encrypt_data = encrypt_data
        self._server: Server | None = None
        self._services = rpc.Services()
        self.serve = self._services.add
        self.serve(GetIndex, lambda request: index)

    @property
    def address(self) -> str:
        return self.address_of(self._index)

    def address_of(self, node: int) -> str:
        return (self.peers[node] if self.peers else _LOOPBACK).address

    @property
    def interface(self) -> str:
        return (self.peers[self._index] if self.peers else _LOOPBACK).interface

    def listen(self) -> Listening:
        usable = [each for each in interfaces() if self._bind in ("", each.address)]
        return Listening(self._open_port(self._bind), usable)

    def own_port(self) -> int:
        """Return this agent's port. A node that has met no others opens it for itself alone."""
        return self._open_port(self.address)

    def _open_port(self, address: str) -> int:
        self._server = self._server or Server(
            address, self._token, self._services, self._timing, self._encrypt_data
        )
        return self._server.port

    def ask_self(self, request: Request[R]) -> R:
        """Answer a request that has no body, with no connection: this node may not be listening."""
        reply: R = self._services.call(request)
        return reply

    def dial(self, node: int) -> rpc.Client:
        peer = self.peers[node]
        return self.dial_at(peer.address, peer.port)

    def dial_at(self, address: str, port: int) -> rpc.Client:
        return rpc.Client(address, port, self._token, self._timing.quick_call_s)

    def reach(self, targets: list[Peer]) -> list[Interface | None]:
        """Call each target. For one that answers as itself, return this node's own end."""
        names = {each.address: each.interface for each in interfaces()}

        def try_one(target: Peer) -> Interface | None:
            # A wrong address is soon given up. A right one may be busy with all nodes' handshakes.
            limits_s = self._timing.quick_call_s, self._timing.reach_s
            client = rpc.Client(target.address, target.port, self._token, *limits_s)
            with contextlib.closing(client):
                # A bridge such as docker0 has the same address on every host.
                if client.ask(GetIndex()) != target.index:
                    return None
            return Interface(names.get(client.own_address, ""), client.own_address)

        with ThreadPoolExecutor(64) as pool:
            return list(pool.map(try_one, targets))
