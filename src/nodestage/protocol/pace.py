"""How often the nodes of an attempt and their coordinator speak."""

from __future__ import annotations

_CALM_S, _HURRIED_S = 0.1, 0.01
_PER_NODE_S = 0.002  # so that the coordinator hears at most 500 states a second
_LONGEST_S = 2.0


def exchange_pause_s(nodes: int, *, hurried: bool) -> float:
    """Return a node's pause between two states. It hurries for a moment after each change."""
    return min(max(_HURRIED_S if hurried else _CALM_S, nodes * _PER_NODE_S), _LONGEST_S)


def shortest_tick_s(nodes: int) -> float:
    """Return the least pause between two of the coordinator's decisions, which look at all."""
    return nodes * _PER_NODE_S / 4
