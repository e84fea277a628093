"""Holding each batch's files of a stream, from before it is read until it has been."""

from __future__ import annotations

import collections
import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nodestage.streaming.connection import Connection
from nodestage.streaming.files import DatasetFiles
from nodestage.trainer.data.index import SampleIndex
from nodestage.trainer.order import Batch

_READY = 2  # batches whose files are held, beyond those that are being read
_ANNOUNCED = 64  # batches, of which the agent brings in as many as its window allows


class HeldBatch(NamedTuple):
    batch: Batch
    files: list[int]


class Arrivals(Iterator[Batch]):
    """Makes batches in a thread, which waits for their files.

    DALI reads ahead, so after the last batch it gives `blank` for ever, which counts no sample.
    """

    def __init__(
        self, files: DatasetFiles, make: Callable[[Connection], Iterator[HeldBatch]]
    ) -> None:
        self._connection = files.connect()
        self._ready = queue.Queue[HeldBatch | Exception | None](_READY)
        self._being_read = collections.deque[HeldBatch]()
        self._read: set[int] = set()  # the ids of those among them that have been
        self._releasing = threading.Lock()
        self.blank: Batch | None = None
        self._is_over = False
        threading.Thread(target=self._fill, args=(make,), daemon=True, name="arrivals").start()

    def _fill(self, make: Callable[[Connection], Iterator[HeldBatch]]) -> None:
        try:
            for held in make(self._connection):
                self._ready.put(held)
                if self._is_over:
                    return
            self._ready.put(None)
        except Exception as error:
            if not self._is_over:
                self._ready.put(error)

    def __next__(self) -> Batch:
        held = None if self._is_over else self._ready.get()
        if isinstance(held, Exception):
            self._ready.put(held)  # for whoever asks next
            raise held
        if held is None:
            assert self.blank
            self._is_over = True
            return self.blank
        self._being_read.append(held)
        self.blank = Batch(held.batch.epoch, held.batch.samples[:1], 0, 0)
        return held.batch

    def note_read(self, batch: Batch) -> None:
        """Release files in the batches' order, as a shard's last batch holds it for the others."""
        with self._releasing:
            self._read.add(id(batch))
            while self._being_read and (first := id(self._being_read[0].batch)) in self._read:
                self._read.remove(first)
                self._connection.release(self._being_read.popleft().files)

    def close(self) -> None:
        self._is_over = True
        self._connection.close()
        with contextlib.suppress(queue.Empty):
            while True:
                self._ready.get_nowait()


def of_files(files: DatasetFiles, index: SampleIndex, batches: Iterator[Batch]) -> Arrivals:
    """For samples that are files of their own."""

    def make(connection: Connection) -> Iterator[HeldBatch]:
        ahead = collections.deque[HeldBatch]()
        while connection.is_needed:
            more = itertools.islice(batches, _ANNOUNCED - len(ahead))
            new = [HeldBatch(batch, index.files(batch.samples)) for batch in more]
            ahead += new
            if not ahead:
                return
            upcoming = [file for each in new if each is not ahead[0] for file in each.files]
            connection.hold(ahead[0].files, upcoming)
            index.move_to(files.folder_for(connection))
            yield ahead.popleft()
        yield from ahead
        yield from (HeldBatch(batch, []) for batch in batches)

    return Arrivals(files, make)
