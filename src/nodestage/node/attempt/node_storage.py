"""What all the attempts of one allocation share on a node: its folders, copies and uploader."""

from __future__ import annotations

from nodestage.node.cache.kept import KeptFolder
from nodestage.node.cache.scratch import LEASE, OUTBOX
from nodestage.node.checkpoints import undelivered
from nodestage.node.checkpoints.folder import NodeCheckpoints
from nodestage.node.checkpoints.local_copies import LocalCopies, lease_copies
from nodestage.node.checkpoints.peer_copies import CopyServer
from nodestage.node.checkpoints.replicas import Replicas
from nodestage.node.checkpoints.uploader import Uploader
from nodestage.node.context import Context
from nodestage.node.ranks.workspace import Workspace, outbox_of
from nodestage.system.files import remove_tree

_REPLICAS = "replicas"  # those that are on their way


class NodeStorage:
    def __init__(self, context: Context) -> None:
        self._scratch = scratch = context.cache.scratch
        self.output = output = context.open_output()
        self._job_key = job_key = undelivered.job_key(output)
        self._run, run_lease = context.lease_run_folder()
        self._job_folder, job_lease = context.lease_job_folder(job_key)
        self._locks = [run_lease, job_lease]
        self._cache = KeptFolder(scratch, "node-cache", "{node.cache}")
        self._kept = lease_copies(scratch, job_key, output)
        outbox = outbox_of(self._run, job_key)
        copies = LocalCopies(self._kept.path, outbox)
        replicas = Replicas(context, self._run / _REPLICAS)
        self.checkpoints = NodeCheckpoints(
            output,
            copies,
            CopyServer(context.network, copies, len(context.job.nodes), context.job.timing),
            Uploader(outbox, output, context.journal, copies, replicas),
        )

    def new_workspace(self, attempt: int) -> Workspace:
        for path in self._run.iterdir():
            if path.name not in (LEASE, OUTBOX, _REPLICAS):
                remove_tree(path)  # an earlier attempt's
        return Workspace(self._run, self._job_key, attempt, self._job_folder, self._cache.path)

    def stop_uploading(self, *, completed: bool) -> list[str]:
        """Return where the snapshots that are not committed will lie after the clean-up."""
        left = self.checkpoints.uploader.close()
        folder = self._scratch.undelivered / self._job_key
        if completed:
            remove_tree(folder)  # an earlier attempt's, and this one has gone past it
            self.checkpoints.copies.keep_only(())
        return [str(folder / path.name) for path in left]

    def release(self) -> None:
        for folder in (self._cache, self._kept):
            folder.release()
        for lock in self._locks:
            lock.close()
