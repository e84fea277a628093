"""Stage datasets onto every node's local disk, train, checkpoint and clean up.

The public API is `nodestage.flows`, and the names here. All other modules are internal.
"""

from typing import TYPE_CHECKING, Any

from nodestage.errors import JobError, NodestageError

if TYPE_CHECKING:
    from nodestage.streaming.shards import shards

__version__ = "0.1.0"
__all__ = ["JobError", "NodestageError", "shards"]


def __getattr__(name: str) -> Any:
    """Import `shards` when it is first used, as every process of ours imports this module."""
    if name != "shards":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nodestage.streaming.shards import shards

    return shards
