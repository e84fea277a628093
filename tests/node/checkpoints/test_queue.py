"""Which candidates are queued as checkpoints, and which checkpoints are pruned."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from nodestage.node.checkpoints.queue import UNFINISHED_FACTOR, CheckpointQueue, series_of, surplus
from support.records import candidate


def wanted(queue, candidates, exited=False):
    before = len(queue.pending)
    queue.consider(candidates, exited=exited)
    return [each.name for each in queue.pending[before:]]


def test_a_candidate_is_wanted_once_it_has_settled_on_every_node():
    queue = CheckpointQueue(1, 2.0, None)
    assert wanted(queue, {"a": {"c": candidate(9)}, "b": {"c": candidate(1)}}) == []
    assert wanted(queue, {"a": {"c": candidate(9)}, "b": {"c": candidate(None)}}, exited=True) == []
    assert wanted(queue, {"a": {"c": candidate(9)}, "b": {"c": candidate(2)}}) == ["c"]
    assert wanted(queue, {"a": {"c": candidate(9)}, "b": {"c": candidate(9)}}) == []


def test_a_candidate_with_less_than_the_one_before_gets_more_time():
    queue = CheckpointQueue(1, 2.0, None)
    whole = candidate(2, files=2)
    assert wanted(queue, {"a": {"step-2": whole}, "b": {"step-2": whole}}) == ["step-2"]
    assert wanted(queue, {"a": {"step-3": whole}, "b": {}}) == []
    assert wanted(queue, {"a": {"step-3": candidate(2)}, "b": {"step-3": candidate(2)}}) == []
    assert wanted(queue, {"a": {"step-3": candidate(2 * UNFINISHED_FACTOR)}}) == ["step-3"]


def test_a_temporary_name_waits_for_the_script_s_exit():
    queue = CheckpointQueue(1, 2.0, None)
    candidates = {"a": {"tmp-checkpoint-5": candidate(99), "x.pt.tmp": candidate(99)}}
    assert wanted(queue, candidates) == []
    assert len(wanted(queue, candidates, exited=True)) == 2


@given(st.lists(st.sampled_from(["best.pt", "step-1", "step-20", "e=1-l=0.5"])), st.integers(1, 3))
def test_pruning_leaves_the_newest_of_each_series(names, keep):
    items = [SimpleNamespace(name=name, age=age) for age, name in enumerate(names)]
    kept = [item for item in items if item not in surplus(items, keep)]
    for series in set(map(series_of, names)):
        of_series = [item for item in items if series_of(item.name) == series]
        assert [item for item in kept if item in of_series] == of_series[-keep:]
    assert surplus(items, None) == []


def test_a_node_s_having_no_part_is_believed_only_from_a_later_look():
    queue, candidates = CheckpointQueue(1, 2.0, None), {"a": {"c": candidate(9)}, "b": {}}
    for scans in ({"a": 5, "b": 1}, {"a": 50, "b": 2}):
        queue.consider(candidates, exited=False, scans=scans)
        assert queue.pending == []
    queue.consider(candidates, exited=False, scans={"a": 51, "b": 3})
    assert [each.name for each in queue.pending] == ["c"]
