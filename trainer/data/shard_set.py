"""A split of streamed shards as an index of samples. It covers only the recently opened shards."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import numpy as np

from nodestage.errors import NodestageError
from nodestage.streaming.connection import Connection
from nodestage.trainer.data.classes import ClassMap
from nodestage.trainer.data.index import Ints
from nodestage.trainer.data.shard_tables import ShardTable
from nodestage.trainer.data.sharded import ShardedDataset

_KEPT_OPENINGS = 64  # for which a shard's table outlasts its use, as its batches are under way


class ShardSet:
    """A sample's number is its shard's place in the split, and below that 32 bits for its row."""

    def __init__(self, dataset: ShardedDataset, role: str, classes: ClassMap) -> None:
        self.files, self.ranks, self.classes = dataset.reader.files, dataset.ranks, classes
        self._reader, self._shards = dataset.reader, dataset.shards[role]
        self.sizes = [shard.size_bytes for shard in self._shards]
        self._folder = self.files.folder
        self._tables: dict[int, tuple[ShardTable, Ints]] = {}  # each with its labels' classes
        self._openings = collections.deque[list[int]]()

    def open(self, connection: Connection, shards: list[int], upcoming: Iterable[int]) -> list[int]:
        """Hold these shards and read their tables. Returns the files to release afterwards."""
        files = [self._shards[shard].number for shard in shards]
        connection.hold(files, [self._shards[shard].number for shard in upcoming])
        if connection.published:
            self._folder = self.files.folder_for(connection)
        for shard in shards:
            if shard not in self._tables:
                table = self._reader.table(self._shards[shard], connection)
                self._tables[shard] = table, self._classes_of(shard, table)
        self._openings.append(shards)
        if len(self._openings) > 2 * _KEPT_OPENINGS:
            old = {s for _ in range(_KEPT_OPENINGS) for s in self._openings.popleft()}
            for shard in old.difference(*self._openings):
                del self._tables[shard]
        return files

    def _classes_of(self, shard: int, table: ShardTable) -> Ints:
        known, names = self.classes.classes_of(table.labels, numbered=True), self.classes.names
        if unknown := [label for label in table.labels if label not in known]:
            raise NodestageError(
                f"{self.path(shard)} has the label {unknown[0]}, and the {len(names):,} classes "
                f"are {names[0]} to {names[-1]}. Correct `train.num_classes` or "
                "`train.label_offset`, and start over with --fresh."
            )
        return np.array([known[label] for label in table.labels], np.int64)

    def path(self, shard: int) -> str:
        return self._shards[shard].path

    def count(self, shard: int) -> int:
        return len(self._tables[shard][0])

    def density(self, shard: int) -> float:
        return self.count(shard) / self.sizes[shard]

    def classes_in(self, shard: int) -> set[int]:
        return set(self._tables[shard][1].tolist())

    def _rows(self, samples: Ints) -> Iterable[tuple[int, Ints, Ints]]:
        """For each shard among the samples: their places in the batch, and their rows in it."""
        shards = samples >> 32
        for shard in np.unique(shards).tolist():
            (places,) = np.nonzero(shards == shard)
            yield shard, places, samples[places] & 0xFFFFFFFF

    def labels(self, samples: Ints) -> Ints:
        labels = np.empty(len(samples), np.int64)
        for shard, places, rows in self._rows(samples):
            table, classes = self._tables[shard]
            labels[places] = classes[table.codes[rows]]
        return labels

    def name(self, sample: int) -> str:
        return self.path(sample >> 32) + self._tables[sample >> 32][0].name(sample & 0xFFFFFFFF)

    def locate(self, samples: Ints) -> tuple[list[str], list[int], list[int]]:
        """Each one's file, offset and length."""
        files = np.empty(len(samples), object)
        offsets, lengths = np.empty((2, len(samples)), np.int64)
        for shard, places, rows in self._rows(samples):
            table, files[places] = self._tables[shard][0], f"{self._folder}/{self.path(shard)}"
            offsets[places], lengths[places] = table.offsets[rows], table.lengths[rows]
        return files.tolist(), offsets.tolist(), lengths.tolist()
