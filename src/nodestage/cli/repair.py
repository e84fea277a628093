"""Repairing the entries that `cache verify` has withdrawn, by staging them again."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass

from nodestage.control.allocation import Allocation
from nodestage.control.network import connect_nodes
from nodestage.errors import NodestageError
from nodestage.protocol.cache import VerifiedEntry
from nodestage.protocol.replies import StagedDataset
from nodestage.protocol.steps import Stage
from nodestage.system.parallel import in_parallel


@dataclass(frozen=True)
class NotRepaired:
    why: str


Repair = StagedDataset | NotRepaired


def repair(
    allocation: Allocation, entries: dict[str, list[VerifiedEntry]]
) -> dict[tuple[str, str], Repair]:
    """Repair each node's damaged entries, and return the outcomes by node and entry key.

    Only the damaged files are fetched, from a peer if one has them, or else from the source.
    """
    outcomes: dict[tuple[str, str], Repair] = {}
    wanted: dict[str, dict[str, list[str]]] = {}  # the entries' keys, by dataset and node
    for node, entry in ((n, e) for n, found in entries.items() for e in found if e.damaged):
        if why := _obstacle(allocation, entry):
            outcomes[node, entry.key] = NotRepaired(why)
        elif entry.dataset:
            wanted.setdefault(entry.dataset, {}).setdefault(node, []).append(entry.key)
    if wanted:
        with contextlib.suppress(NodestageError):  # each node then reads the source itself
            connect_nodes(allocation, strict=False)
    for dataset, keys in wanted.items():
        staged = in_parallel(functools.partial(_stage, allocation, dataset), keys)
        for node, outcome in zip(keys, staged, strict=True):
            outcomes |= {(node, key): outcome for key in keys[node]}
    return outcomes


def _obstacle(allocation: Allocation, entry: VerifiedEntry) -> str | None:
    """Say why this job cannot stage the entry again, if it cannot."""
    ranks = [node.ranks for node in allocation.plan.request.job.nodes]
    if entry.path:
        return "A run is using it. Verify again once it is idle."
    if not entry.dataset:
        return "It is not this job's. It is withdrawn, and its own job's next staging mends it."
    if entry.share and entry.share["ranks"] != ranks:
        return "It is a share for other nodes. It is withdrawn, and their next staging mends it."
    return None


def _stage(allocation: Allocation, dataset: str, node: str) -> Repair:
    try:
        staged = allocation.ask(node, Stage(dataset))
    except NodestageError as error:
        return NotRepaired(f"It is withdrawn, and could not be staged again: {error}")
    assert staged
    return staged
