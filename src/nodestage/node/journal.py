"""The file of numbered events through which an agent speaks to the flow.

A full file becomes NAME.1, in place of the one before. The next begins with a heartbeat whose
`base` counts the bytes before it, so that a reader's cursor stays good. A reader that has missed
events sees a gap in their numbers.
"""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

from nodestage.protocol.codec import Json, encode
from nodestage.protocol.events import (
    PROTOCOL,
    Event,
    Heartbeat,
    Notice,
    PeerLost,
    Progress,
    RankOutput,
    Reply,
)
from nodestage.protocol.relay import HeldEvents
from nodestage.system.redaction import Scrubber
from nodestage.system.terminal import inert

FILE_BYTES = 4 << 20
_MOST_WAITING = 10_000


class Journal:
    """The agent's log of events. A thread writes it, so a full or dead disk holds up no rank."""

    def __init__(self, path: Path, scrubber: Scrubber, echo: bool = False) -> None:
        """With `echo`, what is meant for people also goes to stdout, for `kubectl logs`."""
        self.scrubber = scrubber
        self.progress: Progress | None = None  # the latest
        self.hold_s = 0.0  # how long events are gathered for one write, unless one is awaited
        self._is_awaited = False
        self._path = path
        self._echo = echo
        self._changed = threading.Condition()
        self._waiting: collections.deque[bytes] = collections.deque(maxlen=_MOST_WAITING)
        self._writing: list[bytes] = []
        self._written_at = -math.inf
        self._count = self._handled = self._base = self._size_bytes = 0
        threading.Thread(target=self._write, daemon=True, name="journal").start()

    def emit(self, event: Event | HeldEvents) -> None:
        """Queue the event for the file. An error that it carries has its secrets masked."""
        if isinstance(event, Reply) and (error := event.error):
            event = replace(event, error=error.scrubbed(self.scrubber))
        record = encode(event)
        with self._changed:
            self.progress = event if isinstance(event, Progress) else self.progress
            self._waiting.append(json.dumps({"n": self._count, **record}).encode() + b"\n")
            self._count += 1
            self._is_awaited |= isinstance(event, Reply | PeerLost)
            self._changed.notify_all()
        if self._echo and isinstance(event, Notice):
            _print([event.text])
        elif self._echo and isinstance(event, RankOutput):
            _print([f"[rank {event.rank}] {line}" for line in event.lines])

    def notice(self, text: str, *, warning: bool = False) -> None:
        self.emit(Notice(self.scrubber.text(text), warning))

    def lost(self, node: str, silent_s: float) -> None:
        self.notice(
            f"{node} has not answered for {silent_s:.0f} s, and counts as lost", warning=True
        )
        self.emit(PeerLost(node))

    def flush(self, limit_s: float = 5.0) -> None:
        with self._changed:
            self._is_awaited = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._handled == self._count, limit_s)

    def held(self, since: int) -> tuple[int, list[Json]]:
        """Return the first unwritten event's number, and the unwritten events from `since` on."""
        with self._changed:
            lines, written = [*self._writing, *self._waiting], self._handled
            lines = lines[max(len(lines) - (self._count - since), 0) :]
        return written, [json.loads(line) for line in lines]

    @property
    def unwritten_s(self) -> float:
        """How long ago a write last succeeded."""
        return time.monotonic() - self._written_at

    def _write(self) -> None:
        while True:
            with self._changed:
                began = time.monotonic()
                # `hold_s` may be shortened meanwhile, so it is read again after each event.
                while (left_s := began + self.hold_s - time.monotonic()) > 0 and self._can_hold():
                    self._changed.wait(left_s)
                self._changed.wait_for(lambda: self._waiting)
                self._is_awaited = False
                self._writing, count = list(self._waiting), self._count
                self._waiting.clear()
            with contextlib.suppress(OSError):
                self._append(b"".join(self._writing))
                self._written_at = time.monotonic()
                if self._size_bytes > FILE_BYTES:
                    self._turn_over()
            with self._changed:
                self._handled, self._writing = count, []
                self._changed.notify_all()

    def _can_hold(self) -> bool:
        return not self._is_awaited and len(self._waiting) <= _MOST_WAITING / 10

    def _append(self, lines: bytes) -> None:
        # Closed each time, which is what makes NFS show it to other hosts.
        with self._path.open("ab", buffering=0) as file:
            written = file.write(lines)
            self._size_bytes += lines.rfind(b"\n", 0, written) + 1
            if written < len(lines):
                file.truncate(self._size_bytes)

    def _turn_over(self) -> None:
        """The name is never missing, since that would look like an agent that has not started."""
        aside, base = self._path.with_suffix(".new"), self._base + self._size_bytes
        shutil.copyfile(self._path, aside)
        aside.replace(f"{self._path}.1")
        first = json.dumps({"base": base, **encode(Heartbeat(PROTOCOL))}) + "\n"
        aside.write_text(first)
        aside.replace(self._path)
        self._base, self._size_bytes = base, len(first)


def _print(lines: list[str]) -> None:
    with contextlib.suppress(OSError):
        os.write(1, "".join(f"{inert(line)}\n" for line in lines).encode(errors="replace"))
