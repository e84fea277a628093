"""Choosing the network on which the nodes meet, by testing which one reaches them all."""

from __future__ import annotations

import re

from nodestage.control.allocation import Allocation
from nodestage.errors import NodestageError
from nodestage.protocol.replies import Interface, Peer
from nodestage.protocol.steps import Listen, Reach, SetPeers

# Every node tests the first node and this many of the next, so the work grows only linearly.
_NEIGHBOURS = 8
_VIRTUAL = ("docker", "br-", "virbr", "veth", "cni", "flannel", "cali", "tun", "tailscale", "wg")


def connect_nodes(allocation: Allocation, strict: bool = True) -> list[Peer]:
    """Tell every agent its peers' addresses, and return those.

    Unless `strict`, the best network will do even if some nodes cannot talk on it.
    """
    peers = _choose_network(allocation, strict)
    allocation.ask_all(lambda _: SetPeers(peers))
    return peers


def _choose_network(allocation: Allocation, strict: bool) -> list[Peer]:
    nodes, wanted = allocation.nodes, allocation.plan.request.job.network.interfaces
    heard = allocation.ask_all(lambda _: Listen())
    offers = [_usable(n, each.interfaces, wanted) for n, each in zip(nodes, heard, strict=True)]

    def target(index: int, end: Interface) -> Peer:
        return Peer(index, end.interface, end.address, heard[index].port)

    heads = [target(0, offer) for offer in offers[0]]
    ends = allocation.ask_all(lambda _: Reach(heads))
    failures, attempts = [], []
    for n in sorted(range(len(heads)), key=lambda n: _rank(offers[0][n], [e[n] for e in ends])):
        missing = [i for i, found in enumerate(ends) if found[n] is None]
        peers = [
            target(i, _own_end(e[n] or offers[i][0], offers[i], wanted)) for i, e in enumerate(ends)
        ]
        peers[0] = heads[n]
        failure = (
            _cannot(nodes, missing[0], heads[n]) if missing else _test_pairs(allocation, peers)
        )
        if failure is None:
            return peers
        failures.append(failure)
        attempts.append((len(missing), peers))
    if not strict:
        return min(attempts, key=lambda attempt: attempt[0])[1]
    raise NodestageError(
        f"The nodes cannot all talk to each other: {'; '.join(failures[:4])}. Open the firewall "
        "or network policy between them, or name another network in `cluster.interface`."
    )


def _usable(node: str, found: list[Interface], wanted: list[str]) -> list[Interface]:
    exact = [each for each in found if each.interface in wanted]
    usable = exact or [each for each in found if _begins_with(each.interface, wanted or [""])]
    if not usable:
        raise NodestageError(
            f"{node}: no interface {' or '.join(wanted)} has an IPv4 address; it has "
            f"{', '.join(each.interface for each in found)}. Correct `cluster.interface`."
        )
    return [each for each in usable if each.interface != "lo"] or usable


def _begins_with(interface: str, prefixes: list[str]) -> bool:
    """A prefix does not cut a number in two: `eth` is one of eth10, and `eth1` is not."""
    return any(re.match(rf"{re.escape(each)}(?!(?<=\d)\d)", interface) for each in prefixes)


def _own_end(routed: Interface, offers: list[Interface], wanted: list[str]) -> Interface:
    """Return the interface that the node's routes chose, unless the job names another."""
    known = any(each.address == routed.address for each in offers)
    return routed if known or (routed.interface and not wanted) else offers[0]


def _rank(offer: Interface, ends: list[Interface | None]) -> tuple[object, ...]:
    """Return a sort key. The best networks are real, InfiniBand, the fastest, and not routed."""
    name = offer.interface
    namesakes = sum(end is not None and end.interface == name for end in ends)
    infiniband = offer.infiniband or name.startswith("ib")
    routed = namesakes < len(ends)
    return name.startswith(_VIRTUAL), routed, not infiniband, -offer.mbit_s, name


def _test_pairs(allocation: Allocation, peers: list[Peer]) -> str | None:
    def targets(index: int) -> list[Peer]:
        others = peers[index + 1 :] + peers[:index]
        return others if index == 0 else others[:_NEIGHBOURS]

    for index, found in enumerate(allocation.ask_all(lambda index: Reach(targets(index)))):
        if None in found:
            return _cannot(allocation.nodes, index, targets(index)[found.index(None)])
    return None


def _cannot(nodes: list[str], index: int, target: Peer) -> str:
    where = f"{target.address} ({target.interface})"
    return f"{nodes[index]} cannot reach {nodes[target.index]} at {where}"
