import dataclasses
import json
import types
import typing
from typing import Any

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.codec import Malformed, decode, encode
from nodestage.protocol.events import Event, Notice, StagingProgress, TrainingProgress
from nodestage.protocol.mailbox import Message
from nodestage.protocol.replies import AgentStatus
from nodestage.protocol.steps import STEPS

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)
QUICK = settings(max_examples=15, suppress_health_check=list(HealthCheck))


def values_of(kind):
    """Built from the same annotations that the codec reads, but by other code."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return JSON
    if kind is None:
        return st.none()
    if kind is float:
        return st.floats(allow_nan=False, allow_infinity=False)
    if origin in (types.UnionType, typing.Union):
        return st.one_of(*map(values_of, args))
    if origin is dict:
        return st.dictionaries(st.text(max_size=3), values_of(args[1]), max_size=2)
    if origin is tuple and Ellipsis not in args:
        return st.tuples(*map(values_of, args))
    if origin in (list, tuple, set, frozenset):
        return st.lists(values_of(args[0]), max_size=2).map(origin)
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return st.builds(
            kind, **{f.name: values_of(hints[f.name]) for f in dataclasses.fields(kind)}
        )
    return st.from_type(kind)


@QUICK
@given(st.data())
def test_every_step_reply_and_event_survives_json(data):
    for kind in (Event, Message, *STEPS.values(), *(step.reply_type for step in STEPS.values())):
        value = data.draw(values_of(kind))
        assert decode(kind, json.loads(json.dumps(encode(value)))) == value


@given(JSON, st.sampled_from([Event, AgentStatus, AttemptResult, list[Message]]))
def test_any_json_is_a_message_or_is_refused(value, kind):
    try:
        decoded = decode(kind, value)
    except Malformed:
        return
    assert decode(kind, encode(decoded)) == decoded


def test_unknown_keys_are_ignored_and_absent_ones_take_their_defaults():
    assert decode(Event, {"n": 7, "kind": "notice", "text": "t"}) == Notice("t", False)


def test_a_union_s_members_are_told_apart_by_all_of_their_tags():
    record = {"kind": "progress", "dataset": "d", "done": 1, "total": 2}
    assert type(decode(Event, {**record, "phase": "stage"})) is StagingProgress
    assert type(decode(Event, {**record, "phase": "train"})) is TrainingProgress


@pytest.mark.parametrize(
    "record", [{"kind": "other"}, {"kind": "notice"}, {"kind": "notice", "text": ["a secret"]}]
)
def test_a_wrong_shape_is_refused_without_quoting_it(record):
    with pytest.raises(Malformed) as caught:
        decode(Event, record)
    assert "a secret" not in str(caught.value)
