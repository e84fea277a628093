"""Stage datasets onto every node's local disk, train, checkpoint and clean up.

The public API is `nodestage.flows` and the two errors here. All other modules are internal.
"""

from nodestage.errors import JobError, NodestageError

__version__ = "0.1.0"
__all__ = ["JobError", "NodestageError"]
