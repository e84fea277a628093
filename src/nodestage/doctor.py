"""`nodestage doctor`: on the job's own nodes, find all that would go wrong."""

from __future__ import annotations

from nodestage import wire
from nodestage.allocation import Allocation
from nodestage.errors import NodestageError
from nodestage.parallel import in_parallel
from nodestage.rendezvous import connect_nodes


def examine_nodes(agents: Allocation) -> list[wire.Json]:
    """Per node, its `name` and its `checks`."""
    checks = in_parallel(lambda node: agents.call(node, "examine"), agents.nodes)
    if len(agents.nodes) > 1:
        try:
            peers = connect_nodes(agents)
            network = [(True, f"{peer['address']} on {peer['interface']}") for peer in peers]
        except NodestageError as error:
            network = [(False, str(error))]
        for found, (ok, detail) in zip(checks, network, strict=False):
            found.append({"check": "network", "ok": ok, "detail": detail})
    return [{"name": n, "checks": found} for n, found in zip(agents.nodes, checks, strict=True)]
