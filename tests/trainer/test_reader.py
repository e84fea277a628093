"""Reading batches through worker processes."""

import gc
import itertools
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest

from nodestage.errors import NodestageError, TransientError
from nodestage.trainer import ImageLoader
from nodestage.trainer.order import Batch
from nodestage.trainer.reader import Reader
from support import wait_for
from support.data import write_pictures


class Ranges:
    """An index of (file, offset, length)."""

    def __init__(self, ranges):
        self.ranges = ranges

    def locate(self, samples):
        return map(list, zip(*(self.ranges[sample] for sample in samples), strict=True))


def reader_of(ranges, *batches):
    endless = itertools.cycle(Batch(0, np.array(each), len(each), len(each)) for each in batches)
    return Reader(Ranges([(str(file), *rest) for file, *rest in ranges]), endless)


def children():
    lists = Path(f"/proc/self/task/{os.getpid()}/children")
    return set(map(int, lists.read_text().split()))


def test_a_batch_stays_as_it_was_read_until_it_is_recycled(tmp_path):
    rng = random.Random(0)
    contents = {tmp_path / str(n): rng.randbytes(40_000) for n in range(70)}
    for file, content in contents.items():
        file.write_bytes(content)
    ranges = [(file, rng.randrange(9999), rng.randrange(30_000)) for file in [*contents] * 3]
    # They grow, so that buffers are outgrown.
    reader = reader_of(ranges, *(rng.sample(range(210), size) for size in range(1, 200, 9)))
    held = [reader.take() for _ in range(2)]
    for _ in range(40):
        held.append(reader.take())
        oldest = held.pop(0)
        wanted = [ranges[sample] for sample in oldest.batch.samples]
        assert list(map(bytes, oldest.images)) == [contents[f][at : at + n] for f, at, n in wanted]
        reader.recycle(oldest)


@pytest.mark.parametrize(("name", "said"), [("short", "it is shorter"), ("gone", "No such file")])
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, said):
    (tmp_path / "short").write_bytes(b"123")
    reader = reader_of([(tmp_path / name, 0, 4), (tmp_path / "short", 0, 3)], [0, 1])
    with pytest.raises(NodestageError, match=f"{name} cannot be read: {said}"):
        reader.take()


def test_workers_outlast_a_warning_signal_and_end_with_their_reader():
    before = children()
    reader = reader_of([(__file__, 0, 3)], [0])
    workers = children() - before
    for _ in range(10):
        reader.take()
    for pid in workers:
        os.kill(pid, signal.SIGTERM)
    assert workers and {bytes(reader.take().images[0]) for _ in range(10)} == {b'"""'}
    del reader
    wait_for(lambda: not workers & children(), 20, "the workers to end")


def test_a_loader_that_is_dropped_ends_its_workers_with_no_garbage_collection(tmp_path, request):
    loader = ImageLoader(write_pictures(tmp_path, 8, 1), batch_size=2, image_size=8, device="cpu")
    before = children()
    gc.disable()
    request.addfinalizer(gc.enable)
    next(iter(loader))
    workers = children() - before
    del loader
    assert workers and not workers & children()


def test_a_killed_worker_is_an_error_that_a_restart_may_mend():
    before = children()
    reader = reader_of([(__file__, 0, 3)], [0])
    os.kill(min(children() - before), signal.SIGKILL)
    with pytest.raises(TransientError, match="ended with status -9"):
        for _ in range(10):
            reader.take()
