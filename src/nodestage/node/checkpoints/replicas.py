"""Getting a snapshot's files from other nodes: their replicas, or this node's own if damaged."""

from __future__ import annotations

import contextlib
import threading
from pathlib import Path

from nodestage.errors import TransientError
from nodestage.node.checkpoints.peer_copies import CopyClient
from nodestage.node.context import Context
from nodestage.node.transfer.tree import inside_path
from nodestage.protocol.checkpoints import CommitFile
from nodestage.protocol.copies import partners_of


class Replicas:
    def __init__(self, context: Context, aside: Path) -> None:
        self._context = context
        self._aside = aside

    def fetch(
        self, commit_id: str, files: dict[str, list[CommitFile]], to: Path, stop: threading.Event
    ) -> None:
        """Add these nodes' files to a snapshot, or raise."""
        names = [node.name for node in self._context.job.nodes]
        with contextlib.closing(CopyClient(self._context.network, stop)) as client:
            for node, owned in files.items():
                for file in owned:
                    target = to / inside_path(file.path)
                    if not self._get(client, [names.index(node)], commit_id, file, target):
                        raise TransientError(f"{node} gives no sound copy of {file.path}.")

    def mend(self, commit_id: str, file: CommitFile, target: Path, stop: threading.Event) -> bool:
        """Replace a damaged file with a partner's replica, and return whether one had it."""
        context = self._context
        nodes = partners_of(context.index, len(context.job.nodes), context.training.extra_copies)
        with contextlib.closing(CopyClient(context.network, stop)) as client:
            return self._get(client, nodes, commit_id, file, target)

    def _get(
        self, client: CopyClient, nodes: list[int], commit_id: str, file: CommitFile, target: Path
    ) -> bool:
        partial = self._aside / str(threading.get_ident())
        partial.unlink(missing_ok=True)
        if is_had := client.get_file(nodes, commit_id, file, partial):
            target.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(target)
        return is_had
