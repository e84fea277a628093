"""The numbered events through which an agent speaks."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from pathlib import Path
from typing import Any

from nodestage.redact import Scrubber


class Journal:
    def __init__(self, path: Path, scrubber: Scrubber, echo: bool = False) -> None:
        """With `echo`, what is meant for people also goes to stdout, for `kubectl logs`."""
        self.scrubber = scrubber
        self._path = path
        self._echo = echo
        self._lock = threading.Lock()
        self._count = 0

    def emit(self, kind: str, **fields: Any) -> None:
        """Append an event. On a full disk the event is lost, and training goes on."""
        with self._lock:
            line = json.dumps({"n": self._count, "kind": kind, **fields}).encode() + b"\n"
            # Closed after each event, which is what makes NFS show it to other hosts.
            with contextlib.suppress(OSError), self._path.open("ab", buffering=0) as file:
                if (written := file.write(line)) < len(line):
                    file.truncate(os.fstat(file.fileno()).st_size - written)
                else:
                    self._count += 1
            if self._echo and kind in ("log", "notice"):
                said = [f"[rank {fields['rank']}] {each}" for each in fields.get("lines", [])]
                with contextlib.suppress(OSError):
                    os.write(
                        1, "\n".join([*(said or [fields["text"]]), ""]).encode(errors="replace")
                    )

    def notice(self, text: str, *, warning: bool = False) -> None:
        self.emit("notice", text=self.scrubber.text(text), warning=warning)
