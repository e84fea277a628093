"""Introducing the nodes to each other."""

from __future__ import annotations

from dataclasses import dataclass

from nodestage.control.network import connect_nodes
from nodestage.tasks.gang import GangNode
from nodestage.tasks.log import say
from nodestage.tasks.policy import io_task


@dataclass(frozen=True)
class Connected:
    """The nodes know each other's addresses."""


@io_task("connect")
def connect(nodes: list[GangNode]) -> Connected:
    """Choose the nodes' network. Training needs one that reaches all; staging only gains by it."""
    first, job = nodes[0], nodes[0].gang.result.job
    launches = job.training and job.training.launcher in ("mpi", "head")
    if len(nodes) > 1 or job.network.interfaces or launches:
        peer = connect_nodes(first.gang.allocation, strict=job.training is not None)[0]
        if peer.interface != "lo":
            say(f"the nodes meet at {peer.address} ({peer.interface} of {first})")
    return Connected()
