"""The numbered events through which an agent speaks."""

from __future__ import annotations

import json
import os
import threading
from pathlib import Path
from typing import Any

from nodestage.redact import Scrubber


class Journal:
    def __init__(self, path: Path, scrubber: Scrubber) -> None:
        self.scrubber = scrubber
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._lock = threading.Lock()
        self._count = 0

    def emit(self, kind: str, **fields: Any) -> None:
        """Append an event. On a full disk the event is lost, and training goes on."""
        with self._lock:
            line = json.dumps({"n": self._count, "kind": kind, **fields}).encode() + b"\n"
            try:
                written = os.write(self._fd, line)
                if written < len(line):
                    os.ftruncate(self._fd, os.fstat(self._fd).st_size - written)
                    return
            except OSError:
                return
            self._count += 1

    def notice(self, text: str, *, warning: bool = False) -> None:
        self.emit("notice", text=self.scrubber.text(text), warning=warning)
