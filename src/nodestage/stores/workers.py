"""Threads for a transfer's requests: as many as the store wants at the moment."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from nodestage.stores.concurrency import Concurrency

T = TypeVar("T")
Job = Callable[[], object]


class Workers:
    """Runs jobs in the order given, and starts no more after one has failed.

    Jobs are drawn from their iterators only as threads come free, so there may be millions.
    """

    def __init__(self, concurrency: Concurrency, most: int = 4096) -> None:
        self.failures: list[BaseException] = []
        self._concurrency = concurrency
        self._most = most
        self._queues: collections.deque[Iterator[Job]] = collections.deque()
        self._threads = 0
        self._closed = False
        self._changed = threading.Condition()
        self._drawing = threading.Lock()  # an iterator may be slow, and must hold up no caller

    @classmethod
    def fixed(cls, count: int) -> Workers:
        """Make so many threads at most, for jobs that are no single requests."""
        return cls(Concurrency(count, adapts=False))

    @property
    def busy(self) -> bool:
        return self._threads > 0

    def add(self, jobs: Iterable[Job]) -> None:
        self._queues.append(iter(jobs))
        self.grow()

    def grow(self) -> None:
        """Start a thread if one is wanted. Each that finds a job starts the next."""
        if self._threads >= self._wanted():  # as after most jobs, and it spares them the lock
            return
        with self._changed:
            if not (self._has_work() and self._threads < self._wanted()):
                return
            self._count(1)
        threading.Thread(target=self._work, daemon=True, name="transfer").start()

    def finish(self) -> None:
        """Wait for all jobs, and raise the first failure."""
        try:
            while not self._wait(0.1):
                self.grow()
        finally:
            self._closed = True
        for error in self.failures:
            raise error

    def close(self, wait: bool = True) -> None:
        """Start no more jobs."""
        self._closed = True
        self._wait(None if wait else 0)

    def _wait(self, limit_s: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._threads, limit_s)

    def _has_work(self) -> bool:
        return bool(self._queues) and not self.failures and not self._closed

    def _wanted(self) -> int:
        return min(self._concurrency.share, self._most)

    def _count(self, change: int) -> None:
        if 0 in (self._threads, self._threads + change):
            self._concurrency.add_user(change)
        self._threads += change

    def _work(self) -> None:
        while self._stays():
            try:
                if job := self._draw():
                    self.grow()
                    job()
            except BaseException as error:
                self.failures.append(error)

    def _stays(self) -> bool:
        with self._changed:
            if self._has_work() and self._threads <= self._wanted():
                return True
            self._count(-1)
            self._changed.notify_all()
            return False

    def _draw(self) -> Job | None:
        with self._drawing:
            job = next(self._queues[0], None) if self._queues else None
            if self._queues and not job:
                self._queues.popleft()
            return job


def run_all(concurrency: Concurrency, jobs: Iterable[Job]) -> None:
    """Run the jobs. After a failure, those under way are finished before it is raised."""
    workers = Workers(concurrency)
    workers.add(jobs)
    workers.finish()


class Gathering(list[T]):
    """The results of several jobs, which are handed to `done` once the last has come."""

    def __init__(self, results: Sequence[T], awaited: int, done: Callable[[list[T]], None]) -> None:
        super().__init__(results)
        self._awaited = awaited
        self._done = done
        self._lock = threading.Lock()

    def setter(self, index: int) -> Callable[[T], None]:
        return functools.partial(self._set, index)

    def _set(self, index: int, result: T) -> None:
        with self._lock:
            self[index] = result
            self._awaited -= 1
            is_last = not self._awaited
        if is_last:
            self._done(self)
