"""The numbered events through which an agent speaks.

A full file becomes NAME.1, in place of the one before. The next begins with a heartbeat whose
`base` counts the bytes before it, so that a reader's cursor stays good. A reader that has missed
events sees a gap in their numbers.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import threading
from pathlib import Path
from typing import Any

from nodestage.redact import Scrubber

FILE_BYTES = 4 << 20


class Journal:
    def __init__(self, path: Path, scrubber: Scrubber, echo: bool = False) -> None:
        """With `echo`, what is meant for people also goes to stdout, for `kubectl logs`."""
        self.scrubber = scrubber
        self._path = path
        self._echo = echo
        self._lock = threading.Lock()
        self._count = self._base = self._size_bytes = 0
        self.progress: dict[str, Any] | None = None  # the last event of that kind

    def emit(self, kind: str, **fields: Any) -> None:
        """Append an event. On a full disk the event is lost, and training goes on."""
        with self._lock:
            if self._size_bytes > FILE_BYTES:
                with contextlib.suppress(OSError):
                    self._turn_over()
            self.progress = fields if kind == "progress" else self.progress
            line = json.dumps({"n": self._count, "kind": kind, **fields}).encode() + b"\n"
            self._count += 1
            # Closed after each event, which is what makes NFS show it to other hosts.
            with contextlib.suppress(OSError), self._path.open("ab", buffering=0) as file:
                if (written := file.write(line)) < len(line):
                    file.truncate(os.fstat(file.fileno()).st_size - written)
                else:
                    self._size_bytes += written
            if self._echo and kind in ("log", "notice"):
                said = [f"[rank {fields['rank']}] {each}" for each in fields.get("lines", [])]
                with contextlib.suppress(OSError):
                    os.write(
                        1, "\n".join([*(said or [fields["text"]]), ""]).encode(errors="replace")
                    )

    def _turn_over(self) -> None:
        """The name is never missing, since that would look like an agent that has not started."""
        aside, base = self._path.with_suffix(".new"), self._base + self._size_bytes
        shutil.copyfile(self._path, aside)
        aside.replace(f"{self._path}.1")
        first = json.dumps({"base": base, "n": self._count, "kind": "heartbeat"}) + "\n"
        aside.write_text(first)
        aside.replace(self._path)
        self._base, self._size_bytes, self._count = base, len(first), self._count + 1

    def lost(self, node: str, silent_s: float) -> None:
        self.notice(
            f"{node} has not answered for {silent_s:.0f} s, and counts as lost", warning=True
        )
        self.emit("lost", node=node)

    def notice(self, text: str, *, warning: bool = False) -> None:
        self.emit("notice", text=self.scrubber.text(text), warning=warning)
