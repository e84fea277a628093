"""512 nodes, with the real choice of readers and upstreams, on a network that moves in rounds.

In a round a node sends at most 4 parts and takes one from each upstream, and the origin gives 8.
"""

import random

import pytest

from nodestage.node.transfer.roles import Roles, choose_readers, upstreams

NODES, UNITS, SENDS, ORIGIN = 512, 1024, 4, 8


@pytest.mark.parametrize("case", ["cold", "four readers dead", "one warm node"])
def test_512_nodes(figures, case):
    rng, everything = random.Random(0), 2**UNITS - 1
    seeds = [0] if case == "one warm node" else []
    roles = Roles(NODES, seeds, choose_readers(range(NODES), UNITS, None))
    dead = set(roles.readers[1:5]) if "dead" in case else set()
    held = [everything if node in seeds else 0 for node in range(NODES)]
    to_read = [(unit, roles.source_of(unit, dead)) for unit in range(UNITS) if not seeds]
    links = [(n, up) for n in range(NODES) for up in upstreams(n, NODES) if not {n, up} & dead]
    sent, read, rounds = [0] * NODES, 0, 0
    while any(held[node] != everything for node in range(NODES) if node not in dead):
        rounds, offered, busy = rounds + 1, held.copy(), [0] * NODES
        for unit, reader in to_read[read : read + ORIGIN]:
            held[reader], read = held[reader] | 1 << unit, read + 1
        rng.shuffle(links)
        for node, peer in links:
            if busy[peer] < SENDS and (wanted := offered[peer] & ~held[node]):
                later = wanted >> (shift := rng.randrange(UNITS)) << shift or wanted
                held[node] |= later & -later
                busy[peer], sent[peer] = busy[peer] + 1, sent[peer] + 1
    figures.note("origin copies", read / UNITS)
    figures.note("busiest peer copies", max(sent) / UNITS)
    figures.note("time over one link's", rounds / (UNITS / SENDS))
