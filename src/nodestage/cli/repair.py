"""Repairing the copies that `cache verify` has withdrawn, by staging them again."""

from __future__ import annotations

import contextlib
import functools

from nodestage.control.allocation import Allocation
from nodestage.control.network import connect_nodes
from nodestage.errors import NodestageError
from nodestage.protocol.codec import Json
from nodestage.system.parallel import in_parallel


def repair(agents: Allocation, nodes: list[Json]) -> None:
    """Only the damaged files are fetched, from a peer if one has them, or else from the source.

    Each damaged entry of `nodes` gets `repaired`, and `why_not` where that is false.
    """
    wanted: dict[str, dict[str, list[Json]]] = {}
    for node in nodes:
        for entry in filter(lambda entry: entry["damaged"], node["entries"]):
            entry["repaired"] = False
            if why_not := _obstacle(agents, entry):
                entry["why_not"] = why_not
            else:
                wanted.setdefault(entry["dataset"], {}).setdefault(node["name"], []).append(entry)
    if wanted:
        with contextlib.suppress(NodestageError):  # each node then reads the source itself
            connect_nodes(agents, strict=False)
    for dataset, entries in wanted.items():
        in_parallel(functools.partial(_stage, agents, dataset, entries), list(entries))


def _obstacle(agents: Allocation, entry: Json) -> str | None:
    ranks = [node.ranks for node in agents.plan.request.job.nodes]
    if entry["path"]:
        return "A run is using it. Verify again once it is idle."
    if not entry["dataset"]:
        return "It is not this job's. It is withdrawn, and its own job's next staging mends it."
    if entry["share"] and entry["share"]["ranks"] != ranks:
        return "It is a share for other nodes. It is withdrawn, and their next staging mends it."
    return None


def _stage(agents: Allocation, name: str, entries: dict[str, list[Json]], node: str) -> None:
    try:
        copy = agents.call(node, "stage", dataset=name, cached_only=False)
        news = {key: copy[key] for key in ("path", "origin_bytes", "peer_bytes")}
        news |= {"repaired": True, "state": "ready"}
    except NodestageError as error:
        news = {"why_not": f"It is withdrawn, and could not be staged again: {error}"}
    for entry in entries[node]:
        entry.update(news)
