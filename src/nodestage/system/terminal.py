"""Keeping text that others wrote from giving orders to a terminal."""

from __future__ import annotations

import re

_LONGEST_SEQUENCE = 4096  # of a longer one, the text is left
# ECMA-48's control sequences, control strings and other escapes; then any control but tab and
# newline. What is left has no control character, whatever the input.
_CONTROL = re.compile(
    r"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|[\]PX^_][^\x07\x1b\n]{0,4000}(?:\x07|\x1b\\)|[ -/]?[0-~])"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)
_ANY_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # ten times as fast to search for


def inert(text: str) -> str:
    """Remove colours, cursor moves, titles, clipboard writes and all other controls."""
    return _CONTROL.sub("", text) if _ANY_CONTROL.search(text) else text


def split_before_escapes(text: str) -> tuple[str, str]:
    """Split off the end of some text if it may hold a sequence that has yet to end."""
    cut = max(len(text) - _LONGEST_SEQUENCE, 0)
    for found in _CONTROL.finditer(text, max(cut - _LONGEST_SEQUENCE, 0)):
        if found.start() < cut < found.end():
            cut = found.end()
    return text[:cut], text[cut:]
