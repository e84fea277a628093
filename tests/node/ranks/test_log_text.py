import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodestage.node.ranks import log_text
from nodestage.node.ranks.log_text import LogText
from nodestage.system.redaction import Scrubber, secrets_among
from nodestage.system.terminal import inert

SECRET, LONGER = "hunter-2é", "Key=hunter-2é;Signature=0123456789"
KEY = "{\n  pin 1\n  a-line-that-is-long-enough\n}"


def logged(data, step):
    text = LogText(Scrubber([SECRET, LONGER, KEY, "ring\athe-bell"]))
    pieces = [data[at : at + step] for at in range(0, len(data), step)]
    printed = [text.take(piece) for piece in (*pieces, b"")]
    return "".join(p.text for p in printed), [line for p in printed for line in p.lines]


@pytest.mark.parametrize(
    ("printed", "kept"),
    [
        (f"{SECRET}€", "***€"),
        (f"{LONGER}😀ring\athe-bell", "***😀***"),
        ("hun\x1b[1;31mter-2é\x1b]52;c;cm0=\x07", "***"),
    ],
)
def test_a_long_line_is_masked_and_whole_wherever_it_is_cut(printed, kept):
    count = 300_000 // len(printed)
    for step in range(65_500, 65_512):
        text, lines = logged(f"{printed * count}\nnext".encode(), step)
        is_whole = text == f"{kept * count}\nnext\n"
        assert is_whole and len(lines) == 2 and lines[0].startswith(kept * 100)


PIECES = [KEY, KEY.replace("\n", "\r\n"), "{\n", "  pin 1\n", "}", "\n", "x ", SECRET]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=8), st.integers(1, 60))
def test_a_secret_of_several_lines_is_masked_however_it_arrives(pieces, step):
    printed = "".join(pieces)
    expected = printed.replace("\r", "").replace(KEY, "***").replace(SECRET, "***")
    ending = "\n" if expected and not expected.endswith("\n") else ""
    assert logged(printed.encode(), step)[0] == expected + ending


def test_a_line_waits_only_while_it_may_begin_a_secret():
    text = LogText(Scrubber([KEY, "from-a-file\n"]))
    assert text.take(b"from-a-file\nconfig {\n").lines == ["***"]
    assert text.take(b"  lr 1\n").lines == ["config {", "  lr 1"]


def test_a_line_that_never_ends_is_not_held():
    text = LogText(Scrubber(["a" * 8]))
    kept = sum(len(text.take(b"a" * 50_000).text) for _ in range(40))
    assert kept / 3 * 8 > 2_000_000 - 2 * log_text._MOST_HELD


@pytest.mark.parametrize("step", [1, 2, 100])
def test_any_line_ending_ends_one_line(step):
    lines = ["a", "", "10%", "é\tb", "\ufffdc"]
    data = b"a\r\n\n10%\r\xc3\xa9\tb\r\n\xffc"
    assert logged(data, step) == ("".join(f"{line}\n" for line in lines), lines)


def test_terminal_controls_go_and_the_text_stays():
    links = "\x1b]8;;file:///x\x1b\\a\x1b]8;;\x1b\\"
    assert (
        inert(f"\x1b[2J\x1b[?1049h{links}\x1b]0;title\x07b\x1bP$q\x1b\\\x1b(0\x1bcc\b\0") == "abc"
    )


@settings(max_examples=50)
@given(st.text("\x1b[]\\P0;m\x07\x9b\r\x7fa"))
def test_no_control_is_left_of_any_text(text):
    assert inert(text).isprintable()


def test_a_variable_s_secret_may_begin_like_a_path(tmp_path):
    variables = {"AWS_SECRET_ACCESS_KEY": "/Jalr/K7MDENG", "API_TOKEN": str(tmp_path)}
    assert secrets_among(variables) == ["/Jalr/K7MDENG"]
