"""Deciding which nodes hold copies of a checkpoint's files. It does no IO."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from nodestage.protocol.checkpoints import CommitFile, Writer
from nodestage.protocol.copies import partners_of
from nodestage.protocol.job import ResolvedJob

# With `checkpoint_restore: own`, files up to this size still go to every node, and so does the
# index of torch's distributed checkpoint.
SMALL_BYTES = 4 << 20
_INDEX = ".metadata"

FilesByNode = Mapping[str, list[CommitFile]]


class Tiers:
    def __init__(self, job: ResolvedJob) -> None:
        assert job.training
        names, extra = [node.name for node in job.nodes], job.training.extra_copies
        self.upload_every_s = job.training.upload_every_s
        self.copies = min(extra + 1, len(names))
        self._partners = {
            name: [names[each] for each in partners_of(index, len(names), extra)]
            for index, name in enumerate(names)
        }
        ends = list(itertools.accumulate(node.ranks for node in job.nodes))
        self._writers = {
            node.name: Writer(end - node.ranks, end, ends[-1])
            for node, end in zip(job.nodes, ends, strict=True)
            if job.training.restores_own
        }

    def partners(self, writers: Iterable[str]) -> list[str]:
        return [partner for node in writers for partner in self._partners[node]]

    def with_writers(self, owners: FilesByNode, held: FilesByNode) -> dict[str, list[CommitFile]]:
        """Record who wrote each large file that only one node has, if restores go by that."""
        if not self._writers:
            return dict(owners)
        others = {f.path for n in held for f in set(held[n]) - set(owners[n])}

        def is_shard(file: CommitFile) -> bool:
            is_index = file.path.rpartition("/")[2] == _INDEX
            return file.size > SMALL_BYTES and file.path not in others and not is_index

        return {
            node: [replace(f, writer=self._writers[node]) if is_shard(f) else f for f in files]
            for node, files in owners.items()
        }

    def replicas(
        self, owners: FilesByNode, held: FilesByNode
    ) -> dict[str, dict[str, list[CommitFile]]]:
        """Return what each node is to copy, by the node that has it."""
        found: dict[str, dict[str, list[CommitFile]]] = defaultdict(dict)
        for node, files in owners.items():
            for partner in self._partners[node] if files else ():
                has = {(file.path, file.crc32) for file in held.get(partner, ())}
                if lacking := [file for file in files if (file.path, file.crc32) not in has]:
                    found[partner][node] = lacking
        return found
