"""The parts of a transfer that need no server."""

import functools
import random
import threading
import time
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage.errors import NodestageError
from nodestage.node.cache.ledger import FINISHED, cursor_within, place_of
from nodestage.stores import patterns
from nodestage.stores.concurrency import Concurrency
from nodestage.stores.transfers import span_jobs
from nodestage.stores.workers import run_all
from nodestage.system.checksums import joined_crc32


@given(st.lists(st.binary(max_size=300)))
def test_the_checksums_of_spans_join_to_that_of_the_whole(spans):
    assert joined_crc32((len(s), zlib.crc32(s)) for s in spans) == zlib.crc32(b"".join(spans))


@given(st.binary(max_size=200), st.integers(1, 64), st.randoms())
def test_spans_may_end_in_any_order(content, step, rng):
    found = []
    jobs = list(
        span_jobs(0, len(content), step, lambda a, b: zlib.crc32(content[a:b]), found.append)
    )
    for job in rng.sample(jobs, len(jobs)):
        assert not found
        job()
    assert found == [zlib.crc32(content)]


@given(st.integers(0, 1 << 50), st.integers(1, 1 << 20))
def test_a_place_within_a_member_is_told_from_every_other_cursor(cursor, ranges):
    assert cursor_within(cursor, ranges) < FINISHED
    assert place_of(cursor_within(cursor, ranges)) == (cursor, ranges)
    assert place_of(cursor) == (cursor, 0)


def limits_on(link, size_bytes=1 << 20, rounds=40):
    """Play rounds of requests on a link that carries `link(round)` connections at full speed."""
    now, rng, limits = [0.0], random.Random(0), []
    concurrency = Concurrency(256, clock=lambda: now[0])
    for number in range(rounds):
        limits.append(count := concurrency.limit)
        each_s = 0.1 * max(1, count / link(number)) * rng.uniform(0.95, 1.05)
        for _ in range(count):
            now[0] += each_s / count
            concurrency.moved(size_bytes, each_s, requests=1)
    return limits


@pytest.mark.parametrize("size_bytes", [0, 2000, 8 << 20])
@pytest.mark.parametrize("useful", [20, 70, 1000])
def test_it_finds_how_many_connections_the_link_wants(useful, size_bytes):
    limits = limits_on(lambda _: useful, size_bytes)
    assert all(min(useful, 256) <= limit <= 2.3 * useful for limit in limits[6:]), limits


def test_it_follows_a_link_that_gets_slower_and_faster():
    limits = limits_on(lambda number: 10 if 15 <= number < 30 else 100)
    assert limits[14] >= 100 and limits[29] <= 25 and limits[39] >= 100


def test_jobs_are_drawn_as_needed_and_none_is_begun_after_a_failure():
    running, most, done = set(), [0], []

    def job(number):
        running.add(threading.get_ident())
        most[0] = max(most[0], len(running))
        time.sleep(0.01)
        running.discard(threading.get_ident())
        if number == 40:
            raise NodestageError("the fortieth")
        done.append(number)

    jobs = (functools.partial(job, number) for number in range(10**12))
    with pytest.raises(NodestageError, match="fortieth"):
        run_all(Concurrency(5, adapts=False), jobs)
    assert set(range(40)) <= set(done) and not running and most == [5]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a-{08..11}", ["a-08", "a-09", "a-10", "a-11"]),
        ("{9..10}", ["9", "10"]),
        ("{a,b}/{0..1}{x}", ["a/0{x}", "a/1{x}", "b/0{x}", "b/1{x}"]),
        ("x{,.idx}", ["x", "x.idx"]),
    ],
)
def test_braces(text, names):
    assert patterns.expand_braces(text) == names


def test_a_range_past_the_limit_is_refused():
    with pytest.raises(NodestageError, match="100,000"):
        patterns.expand_braces("{0..999999999999}" * 3)


@given(
    st.text("ab*?./[]", max_size=8),
    st.lists(st.text("ab.", min_size=1, max_size=2), min_size=2, max_size=4),
)
def test_a_glob_never_passes_over_a_folder_that_holds_a_match(glob, names):
    if patterns.matches(glob, "/".join(names)):
        assert all(patterns.matches(glob, "/".join(names[:n]) + "/") for n in range(1, len(names)))
