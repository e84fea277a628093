"""Turning the bytes that a rank prints into text that is safe to keep and show. It does no IO."""

from __future__ import annotations

import codecs
from typing import NamedTuple

from nodestage.system.redaction import Scrubber
from nodestage.system.terminal import inert, split_before_escapes

_MOST_HELD = 1 << 16  # of a line that has yet to end


class Printed(NamedTuple):
    text: str  # for the log file. A long line comes in several pieces.
    lines: list[str]  # those that begin in it


class LogText:
    """Removes terminal controls, and then masks secrets, since a colour may lie within one.

    However the bytes are cut up, no character, control sequence or secret is.
    """

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._raw = ""  # the end of the open line
        self._unmasked = ""  # what comes before that, with no controls
        self._after_return = self._within_line = False

    def take(self, data: bytes) -> Printed:
        """Return what is ready. Empty `data` marks the end."""
        text = self._decoder.decode(data, final=not data)
        if text:
            was_after_return, self._after_return = self._after_return, text.endswith("\r")
            text = text.removeprefix("\n") if was_after_return else text
        # Progress bars end their lines with a carriage return.
        text = self._raw + text.replace("\r\n", "\n").replace("\r", "\n")
        whole, newline, self._raw = text.rpartition("\n")
        ready = ""
        if not data:
            ready = self._unmasked + inert(text)
            if not ready.endswith("\n") and (ready or self._within_line):
                ready += "\n"
            self._raw = self._unmasked = ""
        elif newline:
            lines = self._unmasked + inert(whole + newline)
            ready, self._unmasked = self._scrubber.split_lines(lines)
        if len(self._raw) > _MOST_HELD:
            start, self._raw = split_before_escapes(self._raw)
            start, self._unmasked = self._scrubber.split(self._unmasked + inert(start))
            ready += start
        return self._with_lines(self._scrubber.text(ready))

    def _with_lines(self, text: str) -> Printed:
        if not text:
            return Printed("", [])
        lines = text.removesuffix("\n").split("\n")[self._within_line :]
        self._within_line = not text.endswith("\n")
        return Printed(text, lines)
