"""Prefect Cloud's limits: 500 records a minute on its smallest plan, of 25,000 bytes each."""

import json
import time

from hypothesis import given
from hypothesis import strategies as st

from nodestage.tasks.rank_output import RankOutputLog, round_s


@given(st.lists(st.tuples(st.sampled_from("aé😀"), st.integers(1, 2000), st.integers(1, 300))))
def test_records_are_short_and_every_line_is_sent_or_counted(runs):
    log = RankOutputLog((records := []).append, 60)
    for letter, length, count in runs:
        log.add([letter * length] * count)
    assert len(records) <= 2
    log.flush()
    assert all(len(json.dumps(record)) < 24_000 for record in records)
    lines = [line for record in records for line in record.split("\n")]
    counts = (int(x[1:].split()[0].replace(",", "")) if x[0] == "[" else 1 for x in lines)
    assert sum(counts) == sum(count for *_, count in runs)


def test_held_lines_go_with_the_next_round():
    log, began = RankOutputLog((records := []).append, 0.2), time.monotonic()
    for number in range(50):
        log.add([str(number)])
        time.sleep(0.01)
    while not records[-1].endswith("49"):
        time.sleep(0.05)
    assert "\n".join(records).split() == [str(number) for number in range(50)]
    assert len(records) <= 1 + (time.monotonic() - began) / 0.2


@given(st.integers(1, 512))
def test_all_nodes_together_stay_under_the_rate(nodes):
    assert sum(2 * 60 / round_s(index, nodes) for index in range(nodes)) <= 361
