"""Moving bytes between a store and a disk at the link's speed. Staging, upload and restore use it.

Work is cut into requests. Each is tried again by itself, and the store's `Concurrency` says how
many are under way.
"""

from __future__ import annotations

import collections
import functools
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from nodestage.stores.base import FileInfo, Store, WritableStore
from nodestage.stores.retries import read_span, retrying
from nodestage.stores.workers import Gathering, Job
from nodestage.system.checksums import crc32, joined_crc32

Chunks = Generator[bytes, None, None]
CopySpan = Callable[[int, int], int]  # takes a start and an end, and returns the bytes' CRC-32

LONGEST_SPAN_BYTES = 32 << 20
_LONGEST_STEP_BYTES = 8 << 20  # of a file that is read in order
_MOST_AHEAD_BYTES = 512 << 20  # held in memory, for all such files together


def read(
    store: Store, file: FileInfo, start: int, end: int | None, stop: threading.Event
) -> Chunks:
    """Make one request, when the store has room for it."""
    concurrency, left_bytes = store.concurrency, -1 if end is None else end - start
    with concurrency.slots():
        since = time.monotonic()
        for chunk in read_span(store, file, start, end, stop):
            yield chunk
            now, left_bytes = time.monotonic(), left_bytes - len(chunk)
            concurrency.moved(len(chunk), now - since, requests=not left_bytes)
            since = now


def span_bytes(store: Store, total_bytes: int) -> int:
    """Return how much to ask for at a time, so that this much keeps every connection busy."""
    if not store.ranges or store.concurrency.throttled:
        return LONGEST_SPAN_BYTES
    even = 1 << (total_bytes // (4 * store.concurrency.most)).bit_length()
    return min(max(even, store.shortest_span_bytes), LONGEST_SPAN_BYTES)


def span_jobs(
    start: int, end: int, step: int, copy: CopySpan, done: Callable[[int], None]
) -> Iterator[Job]:
    """Yield a job for each step from `start` to `end`. `done` gets the CRC-32 of them all."""
    if end - start <= step:
        yield lambda: done(copy(start, end))
        return
    starts = range(start, end, step)
    spans = Gathering([(0, 0)] * len(starts), len(starts), lambda all_: done(joined_crc32(all_)))

    def job(number: int) -> None:
        length = min(step, end - starts[number])
        spans.setter(number)((length, copy(starts[number], starts[number] + length)))

    yield from (functools.partial(job, number) for number in range(len(starts)))


def read_ahead(
    store: Store, read_part: Callable[[int, int], Chunks], start: int, end: int, *, eager: bool
) -> Chunks:
    """Yield the bytes in order, with later ones already on their way.

    Unless it is `eager`, it reads further ahead only by degrees, for a reader that may soon jump.
    """
    concurrency = store.concurrency
    step = min(span_bytes(store, end - start), _LONGEST_STEP_BYTES)
    if store.is_local or not store.ranges or end - start <= 4 * step or concurrency.most == 1:
        yield from read_part(start, end)
        return

    def window() -> int:
        # What is read ahead reaches the peers last of all, so it is kept to an eighth if it can be.
        wanted = max((end - start) // (8 * step), concurrency.for_latency, 2)
        most = min(wanted, _MOST_AHEAD_BYTES // step)
        return max(1, min(concurrency.limit, most) * concurrency.share // concurrency.limit)

    ahead: collections.deque[Future[list[bytes]]] = collections.deque()
    pool = ThreadPoolExecutor(concurrency.most, thread_name_prefix="range")
    at, taken = start, 0
    concurrency.add_user(1)
    try:
        while ahead or (at < end and not concurrency.throttled):
            depth = 0 if concurrency.throttled else window() if eager else min(window(), taken + 1)
            while at < end and len(ahead) < depth:
                ahead.append(pool.submit(list, read_part(at, min(at + step, end))))
                at += step
            yield from ahead.popleft().result() if ahead else ()
            taken += 1
    finally:
        concurrency.add_user(-1)
        pool.shutdown(wait=False, cancel_futures=True)
    if at < end:  # a server that counts requests gets one more
        yield from read_part(at, end)


def download(
    store: Store, file: FileInfo, target: Path, start: int, end: int | None, stop: threading.Event
) -> int:
    """Copy a span of a file to the same place in `target`, and return the span's CRC-32."""
    found = 0
    with open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as local:
        local.seek(start)
        for chunk in read(store, file, start, end, stop):
            local.write(chunk)
            found = crc32(chunk, found)
    return found


def upload(store: WritableStore, path: str, local: Path) -> None:
    """Store a file, when the store has room for its requests."""
    size_bytes = local.stat().st_size
    count = store.connections_for(size_bytes)
    with store.concurrency.slots(count):
        since = time.monotonic()
        retrying(lambda: store.put(path, local))
        store.concurrency.moved(size_bytes, (time.monotonic() - since) * count, requests=1)
