"""The lead's decisions, and the port on which it takes reports."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from nodestage.node.checkpoints.queue import PATIENCE, CheckpointQueue, series_of, surplus
from nodestage.node.checkpoints.scanner import OPEN
from nodestage.node.net import rpc


def entry(still_s, signature="s", files=1):
    return {"signature": signature, "files": files, "written_ns": 1, "still_s": still_s}


def wanted(drain, entries, exited=False):
    before = len(drain.queue)
    drain.consider(entries, exited=exited)
    return [each.name for each in drain.queue[before:]]


def test_an_entry_is_wanted_once_it_has_settled_on_every_node():
    drain = CheckpointQueue(1, 2.0, None)
    assert wanted(drain, {"a": {"c": entry(9)}, "b": {"c": entry(1)}}) == []
    assert wanted(drain, {"a": {"c": entry(9)}, "b": {"c": entry(OPEN)}}, exited=True) == []
    assert wanted(drain, {"a": {"c": entry(9)}, "b": {"c": entry(2)}}) == ["c"]
    assert wanted(drain, {"a": {"c": entry(9)}, "b": {"c": entry(9)}}) == []


def test_an_entry_with_less_than_the_one_before_gets_more_time():
    drain = CheckpointQueue(1, 2.0, None)
    whole = entry(2, files=2)
    assert wanted(drain, {"a": {"step-2": whole}, "b": {"step-2": whole}}) == ["step-2"]
    assert wanted(drain, {"a": {"step-3": whole}, "b": {}}) == []
    assert wanted(drain, {"a": {"step-3": entry(2)}, "b": {"step-3": entry(2)}}) == []
    assert wanted(drain, {"a": {"step-3": entry(2 * PATIENCE)}}) == ["step-3"]


def test_a_temporary_name_waits_for_the_script_s_exit():
    drain = CheckpointQueue(1, 2.0, None)
    entries = {"a": {"tmp-checkpoint-5": entry(99), "x.pt.tmp": entry(99)}}
    assert wanted(drain, entries) == []
    assert len(wanted(drain, entries, exited=True)) == 2


@given(st.lists(st.sampled_from(["best.pt", "step-1", "step-20", "e=1-l=0.5"])), st.integers(1, 3))
def test_pruning_leaves_the_newest_of_each_series(names, keep):
    items = [SimpleNamespace(name=name, age=age) for age, name in enumerate(names)]
    kept = [item for item in items if item not in surplus(items, keep)]
    for series in set(map(series_of, names)):
        of_series = [item for item in items if series_of(item.name) == series]
        assert [item for item in kept if item in of_series] == of_series[-keep:]
    assert surplus(items, None) == []


def test_the_lead_answers_only_holders_of_the_token():
    heard = []
    server = rpc.serve("127.0.0.1", "right", lambda report: heard.append(report) or {"ok": 1})
    try:
        for token, answer in (("wrong", None), ("right", {"ok": 1})):
            client = rpc.Client("127.0.0.1", server.server_address[1], token)
            assert client.exchange({"from": token}) == answer
            client.close()
    finally:
        server.shutdown()
        server.server_close()
    assert heard == [{"from": "right"}]


def test_a_node_s_having_no_part_is_believed_only_from_a_later_look():
    drain, entries = CheckpointQueue(1, 2.0, None), {"a": {"c": entry(9)}, "b": {}}
    for scans in ({"a": 5, "b": 1}, {"a": 50, "b": 2}):
        drain.consider(entries, exited=False, scans=scans)
        assert drain.queue == []
    drain.consider(entries, exited=False, scans={"a": 51, "b": 3})
    assert [each.name for each in drain.queue] == ["c"]
