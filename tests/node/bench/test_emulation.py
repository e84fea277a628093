"""The emulated accelerators, against disks whose speed is known."""

import threading
import time

import pytest

from nodestage.errors import NodestageError, Stopped
from nodestage.node.bench import lockstep, spans
from nodestage.node.bench.feed import EmulatedFeed
from nodestage.protocol.bench import BatchesReady, Span
from nodestage.stores import FileInfo
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_parallel


class SteadyDisk:
    """Has a batch ready every `period_s`, however busy this machine is."""

    def __init__(self, period_s):
        self.period_s, self.began = period_s, time.monotonic()

    def wait_for(self, count, timeout_s):
        time.sleep(min(max(self.began + count * self.period_s - time.monotonic(), 0), timeout_s))
        return int((time.monotonic() - self.began) / self.period_s)

    def take(self):
        pass


def emulate(periods_s, step_s=0.05, stop=None, first_batch_s=60):
    barrier = lockstep.StepBarrier(len(periods_s))

    def run(node):
        def meet(ready, need):
            return barrier.answer(BatchesReady(node, ready, need, seconds=1.0))

        disk = SteadyDisk(periods_s[node])
        return lockstep.run_steps(
            disk, meet, step_s, stop or threading.Event(), Deadline(first_batch_s)
        )

    return in_parallel(run, range(len(periods_s)))


def test_disks_that_keep_up_leave_no_accelerator_idle():
    assert all(node.utilisation > 0.9 for node in emulate([0.01, 0.02]))


def test_one_slow_disk_holds_back_every_node_and_is_the_one_blamed():
    fast, slow = emulate([0.01, 0.125])
    assert [fast.utilisation, slow.utilisation] == pytest.approx([0.4, 0.4], abs=0.06)
    assert fast.disk_wait < 0.1 and slow.disk_wait > 0.4


def test_a_disk_that_never_answers_is_given_up_on_request():
    stop = threading.Event()
    threading.Timer(0.1, stop.set).start()
    with pytest.raises(Stopped):
        emulate([0.01, 1e6], stop=stop)


def test_a_disk_that_never_gives_a_first_batch_fails_every_node():
    with pytest.raises(NodestageError, match="not every node had a first batch"):
        emulate([0.01, 1e6], first_batch_s=0.1)


def test_readers_stay_a_bounded_way_ahead_and_pass_on_failures(tmp_path):
    (path := tmp_path / "f").write_bytes(bytes(1000))
    with EmulatedFeed(
        [path], ranks=3, threads=1, batch_bytes=2000, direct=False, close_s=10
    ) as feed:
        assert (feed.wait_for(2, 30), feed.wait_for(3, 0.1)) == (2, 2)
        feed.take()
        assert feed.wait_for(3, 30) == 3 and feed.read_bytes == [6000] * 3
        path.unlink()
        feed.take()
        with pytest.raises(FileNotFoundError):
            feed.wait_for(4, 30)


def test_a_sample_cuts_up_large_files_and_draws_from_the_whole_listing():
    size = (40 << 20) + 1
    cut = spans.sample([FileInfo("", size, "")], True, 10)
    assert sorted((span.start, span.end) for span in cut) == [
        (0, 1 << 24),
        (1 << 24, 1 << 25),
        (1 << 25, size),
    ]
    assert spans.sample([FileInfo("", size, "")], False, 10) == [Span("", size, 0, size)]
    drawn = spans.sample((FileInfo(str(n), 1, "") for n in range(10_000)), True, 200)
    assert len(set(drawn)) == 200 and 70 < sum(int(span.path) < 5000 for span in drawn) < 130
