"""`train.requirements`: the flow packs the packages, and the nodes stage them from `output`."""

from __future__ import annotations

from dataclasses import dataclass, field

FOLDER = "packages"  # in `output`
PYTHON_VARIABLE = "NODESTAGE_PYTHON"  # by which the packages' programs find the node's Python


@dataclass(frozen=True)
class NodePython:
    version: str  # such as 3.11
    machine: str
    glibc: tuple[int, int] | None  # None for another C library
    packages: dict[str, str]  # each one's version
    extras: dict[str, list[str]] = field(default_factory=dict)  # what their extras require


def is_packages(name: str) -> bool:
    """Whether what is staged is an archive of packages. Its path in `output` is its name."""
    return name.startswith(f"{FOLDER}/")
