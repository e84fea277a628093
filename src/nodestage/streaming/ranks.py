"""Finding out which rank and which DataLoader worker this process is, without importing torch."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple


class Place(NamedTuple):
    """A rank's or a worker's number, and how many there are."""

    number: int = 0
    among: int = 1


def ranks_by_node() -> list[int]:
    hosts = os.environ.get("NODESTAGE_HOSTS")
    return [int(host.rpartition(":")[2]) for host in hosts.split(",")] if hosts else []


def own_node() -> int:
    hosts = [host.rpartition(":")[0] for host in os.environ.get("NODESTAGE_HOSTS", "").split(",")]
    return hosts.index(os.environ["NODESTAGE_NODE"]) if "NODESTAGE_NODE" in os.environ else 0


def own_rank() -> Place:
    """Return this process's rank and the world size. With no rank set, each node counts as one."""
    env, dist, nodes = os.environ, sys.modules.get("torch.distributed"), ranks_by_node()
    if dist and dist.is_available() and dist.is_initialized():
        return Place(dist.get_rank(), dist.get_world_size())
    for rank, world in ("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        if rank in env and world in env:
            return Place(int(env[rank]), int(env[world]))
    if nodes and "LOCAL_RANK" in env:
        return Place(sum(nodes[: own_node()]) + int(env["LOCAL_RANK"]), sum(nodes))
    return Place(own_node(), len(nodes) or 1)


def within_node(rank: Place) -> Place | None:
    """The rank's place on its node, if the ranks are laid out as the job file says."""
    nodes, node = ranks_by_node(), own_node()
    if rank.among == sum(nodes) and 0 <= (local := rank.number - sum(nodes[:node])) < nodes[node]:
        return Place(local, nodes[node])
    return Place() if rank.among == len(nodes) else None


def own_worker() -> Place:
    """Return this DataLoader worker's number and the count of workers, or (0, 0) outside one."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return Place(worker.id, worker.num_workers) if worker else Place(0, 0)
