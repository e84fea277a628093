"""A few `copier` processes. Threads would spend more on the GIL than on small files."""

from __future__ import annotations

import contextlib
import marshal
import queue
import subprocess
import sys
import threading
import time
from typing import Any

from nodestage.errors import TransientError
from nodestage.node.transfer import copier

# A source this slow for each file is waiting on a network, and wants many readers instead.
_SLOW_FILE_S = 0.001


class CopyPool:
    def __init__(self, count: int) -> None:
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._slow = threading.Event()
        self._returned_at = 0.0
        self._processes: list[Any] = []
        for _ in range(count):
            self._idle.put(None)
        if not count:
            self._slow.set()

    def copy(self, source: str, target: str, files: list[Any]) -> list[int]:
        """As `copier.copy_files`: in a helper, or in this thread once the helpers prove slow."""
        patience_s = max(len(files) * _SLOW_FILE_S, 0.25)
        while not self._slow.is_set():
            returned_at = self._returned_at
            try:
                helper = self._idle.get(timeout=patience_s)
            except queue.Empty:
                if returned_at == self._returned_at:
                    self._slow.set()
                continue
            helper = helper or self._start()
            try:
                return self._ask(helper, marshal.dumps((source, target, files)))
            finally:
                self._returned_at = time.monotonic()
                self._idle.put(helper)
        return copier.copy_files(source, target, files)

    def _start(self) -> Any:
        command = [sys.executable, "-I", "-S", copier.__file__]
        helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._processes.append(helper)
        return helper

    @staticmethod
    def _ask(helper: Any, request: bytes) -> list[int]:
        helper.stdin.write(len(request).to_bytes(8, "big") + request)
        helper.stdin.flush()
        if not (size := int.from_bytes(helper.stdout.read(8), "big")):
            raise TransientError("A copying process was killed.")
        answer = marshal.loads(helper.stdout.read(size))
        if isinstance(answer, tuple):
            raise OSError(*answer)
        return list(answer)

    def close(self) -> None:
        for helper in self._processes:
            helper.kill()
            with contextlib.suppress(OSError), helper:
                pass
