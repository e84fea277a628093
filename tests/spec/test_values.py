import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage.protocol.launch import fill_in
from nodestage.spec.values import parse_nodes
from nodestage.system.redaction import Scrubber, public_url, url_secrets
from nodestage.system.units import format_size, parse_seconds, parse_size


@given(st.integers(1, 2**55))
def test_a_formatted_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


def test_durations():
    found = map(parse_seconds, ["90", "1.5 min", "1:30:00", "250ms", "2h"])
    assert list(found) == [90, 90, 5400, 0.25, 7200]


@given(
    st.dictionaries(
        st.from_regex(r"[a-z0-9][a-z0-9.-]{0,8}", fullmatch=True), st.integers(1, 64), min_size=1
    ),
    st.sampled_from([",", ", ", " ", "\n", ";"]),
)
def test_nodes_keep_their_order_however_they_are_separated(nodes, separator):
    parsed = parse_nodes(separator.join(f"{name}:{ranks}" for name, ranks in nodes.items()))
    assert list(parsed.items()) == list(nodes.items())


@given(st.text())
def test_only_known_names_are_filled_in_and_only_once(value):
    (filled,) = fill_in(['{a}|{b}|{"k": 1}|{}|${HOME}'], {"a": value + "{b}", "b": ""})
    assert filled == value + '{b}||{"k": 1}|{}|${HOME}'


def test_a_url_is_shown_without_its_secrets():
    url = "https://me:p%40ssword@host/x.tar?id=7&X-Amz-Signature=abcdef"
    assert public_url(url) == "https://host/x.tar?id=7"
    assert Scrubber(url_secrets(url)).text(f"{url} p@ssword") == (
        "https://me:***@host/x.tar?id=7&*** ***"
    )
